"""Parses number formats: 1.5, 1,5, 1 234,5, 1,234.5, 1,5E-03, 1.5D+03, TRUE."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING_WORDS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "n.a.", "nan", "null", "none", "#n/a"}
)
# As a spreadsheet writes them in English, German, French, Spanish, Italian and Dutch.
TRUE = "true|wahr|vrai|verdadero|vero|waar"
FALSE = "false|falsch|faux|falso|onwaar"
CENSORED = r"(?i)[<>≤≥] *[^ ].*|n\.?d\.?|b\.?d\.?l\.?|blq|lo[dq]"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
PATTERNS = {
    ".": rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:,\d{{3}})+)(?:\.\d*)?|\.\d+){_EXPONENT}",
    ",": rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d*)?|,\d+){_EXPONENT}",
}
SUBSTITUTIONS = (
    ("\u2212", "-"),
    (r"^'", ""),
    (r"^\((.*)\)$", r"-\1"),
    (r"^(.*\d)-$", r"-\1"),
    (r"^([+-]?\d*[.,]\d*)[dD]([+-]?\d+)$", r"\1e\2"),  # Fortran's
    (f"(?i)^(?:{TRUE})$", "1"),
    (f"(?i)^(?:{FALSE})$", "0"),
)
GROUPED = "^[+-]?\\d{1,3}(?:[ '\u2019]\\d{3})+(?:[.,]\\d*)?$"


def parse_with_each_mark(text: pd.Series) -> dict[str, np.ndarray]:
    """Each cell's value with a decimal point and with a decimal comma; NaN where it has none."""
    cells = _to_arrow(text.fillna(""))
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, "[\u00a0\u202f\u2009]", " "))
    for pattern, replacement in SUBSTITUTIONS:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    if pc.any(full_width := pc.match_substring_regex(cells, "[\uff10-\uff19]")).as_py():
        cells = pc.if_else(full_width, pc.utf8_normalize(cells, "NFKC"), cells)
    if pc.any(grouped := pc.match_substring_regex(cells, GROUPED)).as_py():
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, "[ '\u2019]", ""), cells)
    result = {}
    for mark, pattern in PATTERNS.items():
        plain = pc.if_else(pc.match_substring_regex(cells, f"^{pattern}$"), cells, None)
        plain = pc.replace_substring(plain, "," if mark == "." else ".", "")
        result[mark] = _cast_to_float(pc.utf8_ltrim(pc.replace_substring(plain, ",", "."), "+"))
    return result


def is_number(text: pd.Series) -> np.ndarray:
    """A mask of the cells that are numbers with either decimal mark."""
    return np.isfinite(np.fmax(*parse_with_each_mark(text).values()))


def detect_decimal_marks(text: pd.Series) -> set[str]:
    """The decimal marks that some cell requires: 1,5 requires a comma; 1,234 is ambiguous."""
    if (
        not text.str.contains(",", regex=False).any()
        and (plain := parse_plain_numbers(text)) is not None
    ):
        needs_point = ~text.str.fullmatch(PATTERNS[","]).to_numpy(bool) & np.isfinite(plain)
        return {"."} if needs_point.any() else set()
    point, comma = (np.isfinite(values) for values in parse_with_each_mark(text).values())
    return {mark for mark, mask in ((".", point & ~comma), (",", comma & ~point)) if mask.any()}


def parse_plain_numbers(text: pd.Series) -> np.ndarray | None:
    """The fast path, for plain floats; None if any cell has another format."""
    with suppress(pa.ArrowInvalid):
        return _cast_to_float(_to_arrow(text.mask(text == "")))
    return None


def _to_arrow(text: pd.Series) -> pa.Array:
    return pa.array(text, pa.large_string())


def _cast_to_float(text: pa.Array) -> np.ndarray:
    return np.array(pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False))
