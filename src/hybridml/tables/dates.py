"""Parses dates in the formats that exports use, with their clocks and time zones."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from hybridml.errors import InputError
from hybridml.tables.clock_changes import DAY, HOUR

DATE = r"\d{1,4}[-/. ]+(?:\d\d?|[A-Za-z]{3,9})[-/., ]+\d{1,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{2,4}"
CLOCK = re.compile(r"(?i)[\sT,]+(\d\d?:\d\d.*)")
TWO_DIGIT_YEAR = re.compile(r"^(\d\d?[-/. ]\w+[-/. ])\d\d$")
YEAR, MONTH, DAY_OF_MONTH = r"((?:19[5-9]|20\d)\d)", r"(0[1-9]|1[0-2])", r"([0-2]\d|3[01])"
COMPACT_DATE = f"^{YEAR}{MONTH}{DAY_OF_MONTH}"
SUBSTITUTIONS = (
    ("[\u00a0\u202f]", " "),
    (r"(?i)(\d) ?([ap])\. ?m\b\.?", r"\1 \2M"),
    (COMPACT_DATE + r"(?:[-_T ]?([0-2]\d))$", r"\1-\2-\3 \4:00"),
    (COMPACT_DATE + r"[-_T ]?([0-2]\d)([0-5]\d)([0-5]\d)", r"\1-\2-\3 \4:\5:\6"),
    (COMPACT_DATE + r"[-_T ]?([0-2]\d):?([0-5]\d)", r"\1-\2-\3 \4:\5"),
    (COMPACT_DATE + "$", r"\1-\2-\3"),
    (r" ?(?:UTC|GMT) ?([+-]\d\d:?\d\d)$", r"\1"),
    (r" ?(?:UTC|GMT) ?([+-])(\d\d)$", r"\1\2:00"),
    (r" ?(?:UTC|GMT) ?([+-])(\d)$", r"\g<1>0\2:00"),
)
END_OF_DAY = r"([ T])24(:00(?::00(?:[.,]0+)?)?(?:$|[^\d:.,]))"
UTC_OFFSET = r":\d\d(?:[.,]\d+)? ?(?:[AaPp][Mm] ?)?(?:Z|[+-]\d\d(?::?\d\d)?)$"
ZONE_SUFFIX = r" ?\(?\b([A-Z]{3,5}|MEZ|[ECMP]T)\)?$"
# Hours east of UTC.
ZONE_OFFSETS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "IST": 1, "MSK": 3, "SAST": 2},
    **{"CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "MET": 1, "MEST": 2, "EET": 2, "EEST": 3},
    **{"NST": -3.5, "NDT": -2.5, "AST": -4, "ADT": -3, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5},
    **{"MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
    **{"BRT": -3, "BRST": -2, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AWST": 8, "ACST": 9.5},
    **{"ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
# Abbreviations that several zones share, each with the abbreviation that identifies the zone.
AMBIGUOUS_ZONES = {"CST": "CDT", "AST": "ADT", "IST": "GMT", "BST": "GMT"}
SAMPLE_SIZE = 200
MIN_FAST_PATH_ROWS = 10_000


def parse_dates(
    text: pd.Series, header: str, day_first: bool | None = None
) -> tuple[np.ndarray, bool | None, bool]:
    """Seconds since 1970 (NaN for no date), whether the day is first, and whether no zone is set.

    The argument `day_first` decides only if both orders parse equally many cells.
    """
    normalized, shifts, zones = _normalize_cells(text)
    check_zones(set(zones.dropna()), f"'{header}'")
    candidates = _parse_candidates(normalized)
    if not candidates:
        raise InputError(f"data.time: '{header}' holds neither numbers, durations nor dates")
    if day_first is not None:
        matching = {form: s for form, s in candidates.items() if _is_day_first(form) == day_first}
        candidates = matching or candidates
    (form, seconds), *alternatives = candidates.items()
    order = seconds.argsort(kind="stable")
    if any((other.argsort(kind="stable") != order).any() for _, other in alternatives):
        raise InputError(
            f"data.time: the dates of '{header}', such as {text[text != ''].iloc[0]}, could be "
            f"day first or month first, or start with the year; write them as YYYY-MM-DD"
        )
    is_undecided = any(np.array_equal(s, seconds, equal_nan=True) for _, s in alternatives)
    if not is_undecided and _is_day_first(form) is not None:
        day_first = _is_day_first(form)
    offsets = zones.map(ZONE_OFFSETS).astype(float)
    is_local = offsets.isna().all() and not normalized.str.contains(UTC_OFFSET).any()
    # A cell without a zone, such as a date alone at midnight, takes that of the previous cell.
    offsets = offsets.ffill().bfill().fillna(0).mask(normalized.str.contains(UTC_OFFSET), 0)
    return seconds + shifts - HOUR * offsets.to_numpy(), day_first, bool(is_local)


def parse_uniform_dates(
    column: pd.Series, day_first: bool | None
) -> tuple[np.ndarray, bool | None] | None:
    """The fast path of `parse_dates`: local dates in one unambiguous format, or else None."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    cells = pa.array(column.mask(column == ""), pa.large_string())
    with suppress(pa.ArrowInvalid):  # ISO 8601
        seconds = _to_seconds(cells.cast(pa.timestamp("us")))
        return None if (seconds < -69 * 365 * DAY).any() else (seconds, day_first)
    sample = column.iloc[:: len(column) // SAMPLE_SIZE + 1].dropna()
    candidates = _parse_candidates(sample) if len(column) >= MIN_FAST_PATH_ROWS else {}
    for date, clock in _guess_formats(sample.iloc[0]) if len(candidates) == 1 else []:
        if date in candidates and not re.search("%[fz]", clock):
            with suppress(pa.ArrowInvalid):
                seconds = _to_seconds(pc.strptime(cells, date + clock, "us"))
                return seconds, day_first if _is_day_first(date) is None else _is_day_first(date)
    return None


def _to_seconds(moments: pa.Array) -> np.ndarray:
    return np.asarray(moments.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6)


def find_zones(column: pd.Series) -> set[str]:
    """The zone abbreviations in a sample of the cells."""
    sample = column.iloc[:: len(column) // SAMPLE_SIZE + 1].astype("str").dropna().str.strip()
    return set(_normalize_cells(sample)[2].dropna())


def check_zones(zones: set[str], subject: str) -> None:
    """Raise if the differences between these zone abbreviations are unknown."""
    for zone in sorted(zones) if len(zones) > 1 else []:
        if zone not in ZONE_OFFSETS or AMBIGUOUS_ZONES.get(zone, zone) not in zones:
            raise InputError(
                f"{subject} mixes the time zones {', '.join(sorted(zones))}, and {zone} is "
                f"unknown or ambiguous; write UTC offsets such as +08:00"
            )


def contains_dates(labels: pd.Series) -> bool:
    """Whether more than 90% of `labels`, none of which is empty, are dates."""
    sample = _normalize_cells(labels.iloc[:: len(labels) // SAMPLE_SIZE + 1])[0]
    candidates = _parse_candidates(sample) if sample.str.match(DATE).mean() > 0.5 else {}
    return any(np.isfinite(seconds).mean() > 0.9 for seconds in candidates.values())


def format_compact_dates(values: np.ndarray) -> pd.Series | None:
    """Numbers such as 20260129, 202601291530 or 29012026 as text; None unless they are dates."""
    finite = values[np.isfinite(values)]
    sample = finite[:: len(finite) // SAMPLE_SIZE + 1]
    if not len(sample) or (sample % 1).any() or not 1e6 < np.median(sample) < 1e14:
        return None

    def format_digits(numbers: np.ndarray) -> pd.Series:
        digits = pd.Series(numbers).map("{:08.0f}".format, na_action="ignore").fillna("")
        year_last = f"^{DAY_OF_MONTH}{DAY_OF_MONTH}{YEAR}$"
        year_first = digits.str.match(COMPACT_DATE)
        return digits.where(year_first, digits.str.replace(year_last, r"\1/\2/\3", regex=True))

    return format_digits(values) if contains_dates(format_digits(sample)) else None


def _normalize_cells(text: pd.Series) -> tuple[pd.Series, np.ndarray, pd.Series]:
    """The cells as pandas parses them, the seconds to add for 24:00, and the zone abbreviations."""
    for pattern, replacement in SUBSTITUTIONS:
        if (matches := text.str.contains(re.sub(r"\((?!\?)", "(?:", pattern))).any():
            text = text.mask(matches, text[matches].str.replace(pattern, replacement, regex=True))
    has_zone = text.str.contains(r":\d\d.*[A-Z]{2}\)?$") & ~text.str.contains(r"[\d ][AP]M$")
    zones = pd.Series(None, text.index, object)
    if has_zone.any():
        zones[has_zone] = text[has_zone].str.extract(ZONE_SUFFIX)[0].to_numpy()
        text = text.mask(has_zone, text.str.replace(ZONE_SUFFIX, "", regex=True))
    shifted = (
        text.str.replace(END_OF_DAY, r"\g<1>00\2", regex=True) if _has_end_of_day(text) else text
    )
    return shifted, DAY * (shifted != text).to_numpy(float), zones


def _has_end_of_day(text: pd.Series) -> bool:
    return bool(text.str.contains("[ T]24:00").any())


def _is_day_first(form: str) -> bool | None:
    """None for a format that starts with the year or spells out the month."""
    return form.startswith("%d") if re.match(r"%d\W+%m|%m\W+%d", form) else None


def _parse_candidates(text: pd.Series) -> dict[str, np.ndarray]:
    """Seconds by date format, for the formats that parse the most cells; most plausible first."""
    filled = text[text != ""]
    sample = filled.iloc[:: len(filled) // 20 + 1]
    parsed = {}
    if sample.str.match(r"\d{4}[-/]").mean() > 0.5:
        parsed["ISO8601"] = _parse_format(text, "ISO8601")
        if np.isfinite(parsed["ISO8601"]).sum() == len(filled):
            return parsed
    # One date format may come with several clock formats: exports often omit 00:00.
    for date, clock in sorted(set().union(*map(_guess_formats, sample)), reverse=True):
        seconds = parsed.setdefault(date, np.full(len(text), np.nan))
        seconds[np.isnan(seconds)] = _parse_format(text[np.isnan(seconds)], date + clock)
    counts = {date: np.isfinite(seconds).sum() for date, seconds in parsed.items()}
    best = [date for date in sorted(counts) if counts[date] == max(1, *counts.values())]
    if any(date.startswith("%d.") for date in best):  # no locale writes month.day.year
        best = [date for date in best if not date.startswith("%m.")]
    # Swapping day and month turns consecutive days into months, and months into a yearly jump.
    best.sort(key=lambda date: np.nanmax(np.diff(np.sort(parsed[date])), initial=0))
    # Almost any 14/03/25 could start with the year, so that counts only if it is the best fit.
    return {date: parsed[date] for date in best if date == best[0] or not date.startswith("%y")}


def _guess_formats(cell: str) -> set[tuple[str, str]]:
    """The possible (date format, clock format) pairs of a cell.

    pandas guesses neither two-digit years nor most 12-hour clocks, so both are handled here.
    """
    date = CLOCK.sub("", cell)
    clock = cell[len(date) :]
    hour = "%I" if re.search(r"(?i)[ap]m", clock) else "%H"
    for pattern, directive in (
        (r"\d\d?:\d\d", f"{hour}:%M"),
        (r"(?<=%M):\d\d", ":%S"),
        (r"(?<=%S[.,])\d+", "%f"),
        (r"(?i)[ap]m", "%p"),
        (r"(Z|[+-]\d\d:?\d\d)$", "%z"),
    ):
        clock = re.sub(pattern, directive, clock, count=1)
    expanded = TWO_DIGIT_YEAR.sub(r"\g<1>1996", date)  # a leap year, so that any day exists
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when it overrules `dayfirst`
        orders = (False,) if date[:4].isdigit() else (False, True)
        guesses = {guess_datetime_format(expanded, dayfirst=dayfirst) for dayfirst in orders}
    dates = {guess for guess in guesses if guess}
    if expanded != date:
        dates = {form.replace("%Y", "%y") for form in dates}
        dates.add(re.sub(r"\d+(\D)\d+(\D)\d+", r"%y\1%m\2%d", date))
    return {(form, suffix) for form in dates for suffix in (clock, "")}


def _parse_format(text: pd.Series, form: str) -> np.ndarray:
    try:
        moments = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    except (ValueError, re.error):  # the format came from a cell that is no date
        return np.full(len(text), np.nan)
    moments = moments.where(moments.dt.year.between(1700, 2200))  # 7440-01-9 is a CAS number
    return (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)
