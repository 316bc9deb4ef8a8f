"""An entry of `data.constants` that has bounds, a prior or a value for each group."""

from math import inf
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from hybridml.config.section import Positive, Section


class Constant(Section):
    start: float
    low: float | None = None
    high: float | None = None
    prior_sd: Positive | None = None  # of a normal prior whose mean is `start`
    per_group: bool = False

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf if self.low is None else self.low, inf if self.high is None else self.high


def _get_entry_tag(value: Any) -> str:
    return "(mapping)" if isinstance(value, dict | Constant) else "(number)"


# The tags are not identifiers, so `Section.parse` omits them from the key in its message.
ConstantEntry = Annotated[
    Annotated[float, Tag("(number)")] | Annotated[Constant, Tag("(mapping)")],
    Discriminator(_get_entry_tag),
]


def _require_starts(entries: Any) -> Any:
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        if isinstance(entry, dict) and "start" not in entry:
            raise ValueError(f"data.constants.{name} needs a start value, as in {{start: 1}}")
    return entries


def _check_bounds(entries: dict[str, float | Constant]) -> dict[str, float | Constant]:
    for name, entry in entries.items():
        if isinstance(entry, Constant):
            low, high = entry.bounds
            if low >= high:
                raise ValueError(f"data.constants.{name}: low={low:g} is not below high={high:g}")
            if not low <= entry.start <= high:
                raise ValueError(
                    f"data.constants.{name}: start={entry.start:g} is outside its bounds, "
                    f"{low:g} to {high:g}"
                )
    return entries


Constants = Annotated[
    dict[str, ConstantEntry], BeforeValidator(_require_starts), AfterValidator(_check_bounds)
]


def as_constant(entry: float | Constant) -> Constant:
    return entry if isinstance(entry, Constant) else Constant(start=entry)
