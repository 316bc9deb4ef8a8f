"""Lengths of time in the settings: a number of rows, or a duration such as 2h."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

ROW_ORDER = "row"  # as `data.time`, for a table that has no time column
SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": 86_400}
_DURATION = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*({'|'.join(SECONDS)})\s*", re.IGNORECASE)


def parse_duration(duration: str) -> float:
    """The seconds in a duration such as 90min, or 0 if `duration` is not a duration."""
    match = _DURATION.fullmatch(duration)
    return float(match[1]) * SECONDS[match[2].lower()] if match else 0


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 1."""
    unit = max((u for u in SECONDS if SECONDS[u] <= seconds), key=SECONDS.__getitem__, default="s")
    return f"{seconds / SECONDS[unit]:.3g} {unit}"


def _is_span(value: Any, min_rows: int) -> bool:
    if isinstance(value, str):
        return parse_duration(value) > 0
    return isinstance(value, int) and not isinstance(value, bool) and value >= min_rows


def _validate_lags(value: Any) -> Any:
    if value != "auto" and not _is_span(value, min_rows=0):
        raise ValueError("should be auto, a number of rows, or a duration such as 30s, 5min or 2h")
    return value


def _validate_delay(value: Any) -> Any:
    if not _is_span(value, min_rows=1):
        raise ValueError("should be a number of rows from 1, or a duration such as 90min, 8h or 1d")
    return value


Lags = Annotated[int | str, BeforeValidator(_validate_lags)]
Delay = Annotated[int | str, BeforeValidator(_validate_delay)]
