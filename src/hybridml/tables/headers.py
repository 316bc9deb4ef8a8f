"""Matches column names regardless of letter case, whitespace and a unit suffix."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from hybridml.errors import InputError

BRACKETED_UNIT = re.compile(r"(?P<name>.*?\S)\s*[(\[](?P<unit>(?:[^()\[\]]|\([^()]*\))+)[)\]]")
FULL_WIDTH_BRACKETS = str.maketrans("\uff08\uff09\uff3b\uff3d", "()[]")
SUFFIXED_UNIT = re.compile(
    r"(?P<name>.*?\S)(?:_|\s*/\s*|,?\s+)"
    r"(?P<unit>K|[°º]?[CFR]|deg[CFR]|[kM]?Pa|m?bar[ag]?|atm|psi[ag]?)"
)
# A bare C, F or R is as often carbon, feed or reflux, so the name must denote a temperature.
TEMPERATURE = re.compile(
    r"(?i)temp|(?<![^\W_])(?:(?:d|δ|delta)?t(?:[a-z]|in|out|sat|wall|amb|avg|m(?:ax|in)|ref)?\d*"
    r"|n?bp|boiling|melting|dew|lmtd)(?![^\W_])"
)
DIFFERENCE = re.compile(
    r"(?i)[δ∆]|delta|differen|superheat|subcool|(?<![a-z])(?:d_?t(?:emp|lm|min|ad|sub|sat|[a-z])?|t?diff|lmtd|rise"
    r"|drop|approach|increase|change|lift|glide|spread|range|error|deviation|elevation)(?![a-z])"
)


def normalize_whitespace(name: object) -> str:
    return " ".join(str(name).replace("\u200b", "").replace("\ufeff", "").split())


def split_words(name: str) -> set[str]:
    """The words of 'Batch no.', 'batch_no' or 'BatchNo', in lower case."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@lru_cache(2**14)
def normalize_name(name: str) -> str:
    return (
        "".join(unicodedata.normalize("NFKC", name).casefold().split()).replace("_", "").lstrip("#")
    )


@lru_cache(2**14)
def split_unit(header: str) -> tuple[str, str | None]:
    """'T (°C)', 'T [°C]' or 'T_C' → the name and the unit; with no unit, (header, None)."""
    match = BRACKETED_UNIT.fullmatch(
        header.translate(FULL_WIDTH_BRACKETS)
    ) or SUFFIXED_UNIT.fullmatch(header)
    if match is None or (
        header[-1] in "CFR"
        and match["unit"] == header[-1]
        and not TEMPERATURE.search(match["name"])
    ):
        return header, None
    return match["name"], match["unit"].strip()


def is_difference_name(header: str) -> bool:
    """Whether a header such as 'dT (K)' or 'Temperature rise' is that of a difference."""
    return DIFFERENCE.search(split_unit(header)[0]) is not None


def match_column(name: str, headers: Iterable[str]) -> str | None:
    """The header that `name` means: as typed, else in any case, else with a unit after it."""
    name, headers = normalize_whitespace(name), list(headers)
    if headers.count(name) == 1:
        return name
    for matches in (
        [h for h in headers if h == name],
        [h for h in headers if normalize_name(h) == normalize_name(name)],
        [h for h in headers if split_unit(h)[0] == name],
        [h for h in headers if normalize_name(split_unit(h)[0]) == normalize_name(name)],
        [h for h in headers if h.removesuffix(".0") == name.removesuffix(".0")],  # a workbook's 1.0
    ):
        if len(matches) > 1:
            listed = " and ".join(f"'{header}'" for header in matches)
            raise InputError(f"the column '{name}' is ambiguous: the table has {listed}")
        if matches:
            return matches[0]
    return None


def make_missing_column_error(name: str, headers: list[str], role: str) -> InputError:
    similar = difflib.get_close_matches(name, headers, n=1)
    hint = f" (did you mean '{similar[0]}'?)" if similar else ""
    listed = ", ".join(headers[:30]) + (", ..." if len(headers) > 30 else "")
    return InputError(f"{role}: there is no column '{name}'{hint}; the table has {listed}")
