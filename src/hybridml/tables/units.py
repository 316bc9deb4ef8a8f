"""Conversion between the units that people write in column headers.

pint provides the factors. This module translates engineers' spellings into pint's syntax.
"""

import re
import unicodedata
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pint

# Whole units, in lower case and without spaces.
PHRASES = {
    **dict.fromkeys(["-", "\u2013", "1", "fraction"], "dimensionless"),
    **dict.fromkeys(["wt%", "%wt", "wt.%", "mass%", "%w/w", "w%"], "cg/g"),
    **dict.fromkeys(["mol%", "%mol", "mole%", "mol.%"], "cmol/mol"),
    **dict.fromkeys(["vol%", "%vol", "vol.%", "%v/v"], "cL/L"),
    **{"ppmw": "mg/kg", "ppmv": "uL/L", "w/w": "g/g", "v/v": "L/L", "°": "degree"},
    **{"mpa": "MPa", "n.m": "N m", "rev/min": "rpm", "r/min": "rpm", "rev/s": "rps"},
    **{"gpm": "gal/min", "lpm": "L/min", "cfm": "ft3/min", "bpd": "bbl/d", "kph": "km/h"},
}
CASELESS = (
    "degC degF degR Pa kPa hPa bar mbar psi atm torr mmHg inHg kg lb lbf kgf lbmol mol kmol ft cm "
    "km hr min sec day kW kWh kJ kcal Btu MMBtu hp Hz cP cSt gal ppm ppb"
)
# Single symbols in any letter case. pint reads C, F and R as coulomb, farad and the gas constant,
# and bbl as the barrel of 31.5 gallons.
SYMBOLS = {
    **{"c": "degC", "f": "degF", "r": "degR", "k": "K", "%": "percent", "bbl": "oil_barrel"},
    **{"bara": "bar", "psia": "psi", "kpaa": "kPa", "lbm": "lb", "hrs": "h", "rev": "revolution"},
    **{"kgmol": "kmol", "gmol": "mol", "barrel": "oil_barrel", "barrels": "oil_barrel"},
    **{symbol.lower(): symbol for symbol in CASELESS.split()},
}
# Products that are written without a space, in a denominator above all: W/mK is not W per mK.
PRODUCTS = re.compile(r"(?<=/)(kg|g|k?mol|lb|m)(?=(?:K|deg[CF])\b)|(?<=Pa)(?=s\b)|^k?N(?=m$)")
DEFINITIONS = [
    "lbmol = 453.59237 * mol",
    "MMBtu = 1e6 * Btu",
    "ppb = 1e-9",
    "normal_m3 = [normal_volume]",
]
GAUGE = re.compile(r"(?i)(.*(?:bar|psi|pa))\s*(?:g|\(g\)|gauge)")
ABSOLUTE = re.compile(r"(?i)(?<=bar|psi|.pa)\s*(?:a|\(a\)|abs)$")
FACTOR = re.compile(
    r"((?:in|[cm]m)H2O|[^\W\d]+(?:(?<=normal_m)3)?|%)(?:\^?\(?([+-]?\d+(?:\.\d+)?)\)?)?"
)
# A plant's prefixes are not always SI's: M is also milli in upper case text and a thousand before
# US units, n is also "normal", and km3 is also a thousand m3.
AMBIGUOUS = re.compile(
    r"\b(?:(?i:tons?|tp[hd]|m{1,2}(?:bbls?|lbs?|lbm|gal|g[dh]|s?cf[dhm]?|ft\^?3|barrels?)|mbtu)"
    r"|mt|MT|Mt|T(?=/)|(?:[kKMaAT]|MM)m\^?3|[KM]M\^?3|mm\^?3(?=/(?:d|day|y|yr|year)\b)"
    r"|M[VAS]|Mm|Mmol|Mg(?=/(?i:d?l|kg|g|ml)\b)|ML(?!/(?:d|day|y|yr|year)\b)|n[lL](?=/)"
    r"|(?i:pph|kpph|gr))\b"
)
# Spellings that are not SI, but whose meaning in a plant is certain
PLANT_SPELLINGS = (
    (r"(?i)\b(k?)nm\^?3(?=/)|(?<=/)nm\^?3", r"\1Nm3"),
    (r"\bNM\^?3", "Nm3"),
    (r"\bM[Ll](?=/(?i:min|s|sec)\b)", "mL"),
    (r"\b(?:MP[Aa]|mpa)[ .*·-]?[sS]\b", "mPa s"),
)
UNIT_LIKE = re.compile(r"[(\[].*[)\]]|[A-Z]{2,6}|\S*[%°/]\S*(?: \S{1,3})*|[a-zµ]{1,3}/.+")
ANGLE = re.compile(r"\b(?:m?rad(?:ians?)?|deg(?:rees?)?|revolution)\b")


class _ParsedUnit(NamedTuple):
    """A unit in pint's syntax."""

    numerator: str
    denominator: str
    gauge: bool

    def __str__(self) -> str:
        return f"({self.numerator}) / ({self.denominator})" if self.denominator else self.numerator


@cache
def compute_conversion(
    source: str, target: str, difference: bool = False
) -> tuple[float, float] | None:
    """The scale and offset with which target = scale·source + offset.

    Parameters
    ----------
    source, target : str
        Units as a header has them. All that follows a slash is the denominator.
    difference : bool
        Whether the quantity is a difference of temperatures, which has no offset.

    Returns
    -------
    tuple of float, or None
        None if the units are unknown or ambiguous, or measure different things.

    Examples
    --------
    >>> compute_conversion("m3/h", "L/h")
    (1000.0, 0.0)
    """
    if source.strip() == target.strip():
        return 1.0, 0.0
    source_unit, target_unit = _parse_unit(source), _parse_unit(target)
    if (
        source_unit is None
        or target_unit is None
        or source_unit.gauge != target_unit.gauge
        or describe_ambiguity(source, target)
    ):
        return None
    if source_unit == target_unit:
        return 1.0, 0.0
    # To pint a turn is 2π. That is right beside an angle, but 1 rpm is 1/min, and 1 rps is 1 Hz.
    texts = [str(source_unit), str(target_unit)]
    if not any(re.search(r"rad|deg(?![CFR])", text) for text in texts):
        texts = [text.replace("revolution", "count") for text in texts]
    elif not all(map(ANGLE.search, texts)):
        return None
    quantity = _get_registry().Quantity
    try:
        if (
            source_unit.denominator
            and target_unit.denominator
            and quantity(1, texts[0]).dimensionless
        ):
            quantity(1, source_unit.denominator).to(target_unit.denominator)  # mol/mol is no kg/kg
        offset, scaled = (
            float(quantity(x, texts[0]).to(texts[1]).magnitude) for x in (0.0, 2.0**20)
        )
    except Exception:  # pint's parser raises many unrelated types on arbitrary text
        return None
    return float(f"{(scaled - offset) / 2**20:.15g}"), 0.0 if difference else offset


def score_unit_likeness(text: str) -> float:
    """1 for a recognized unit, 0.5 for a probable plant-specific unit, and 0 for other text."""
    if len(text) == 1 and text.isalpha():
        return text in "KCFRVAWNJΩmsghdtLl"  # T and P are hardly the tesla and the poise
    with suppress(Exception):
        if parsed := _parse_unit(text.strip("[]")):
            _get_registry().Unit(str(parsed))
            return 1
    return 0.5 * bool(UNIT_LIKE.fullmatch(text))


def describe_ambiguity(*units: str) -> str:
    """The end of an error message, if one of the units has more than one meaning."""
    text = " ".join(map(_normalize_spelling, units))
    match = AMBIGUOUS.search(text)
    if match is None and re.search(r"(?<![a-zA-Zμ])m\^?3|\b[lL]\b", text):
        match = re.search(r"\bnm\^?3", text)  # a molecular volume, or a normal cubic metre
    if match is None:
        return ""
    return f": '{match[0]}' is ambiguous, so write a unit such as t, kg, lb, m3 or mL in full"


def _normalize_spelling(unit: str) -> str:
    text = unicodedata.normalize("NFKC", unit.replace("º", "°")).replace("\u2212", "-").strip()
    for pattern, replacement in PLANT_SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _parse_unit(unit: str) -> _ParsedUnit | None:
    text = _normalize_spelling(unit)
    text = PHRASES.get(text.lower().replace(" ", ""), text)
    if gauge := GAUGE.fullmatch(text):
        text = PHRASES.get(gauge[1].lower(), gauge[1])
    text = re.sub(r"(?i)(?:°|^o|\bdeg\.?)\s*([CFRK])\b", r"deg\1", ABSOLUTE.sub("", text))
    text = PRODUCTS.sub(r"\g<0> ", text.replace("degK", "K").replace("**", "^"))
    text = re.sub(
        r"\b([kK]?)Nm\^?3",
        lambda m: "kilo" * len(m[1]) + "normal_m3",
        re.sub(r"(?i)\b(mm|in) (?=Hg|H2O)", r"\1", text),
    )
    text = re.sub(r"(?i)\brp([ms])\b", lambda m: "rev/" + ("s" if m[1] in "sS" else "min"), text)
    if unit.isupper() and "/" in text:  # as a control system writes M3/H
        text = re.sub(r"\b(?:MG|[MHSDG])(?![A-Z])", lambda symbol: symbol[0].lower(), text)
    sides = []
    for side in text.replace(" per ", "/").partition("/")[::2]:
        if FACTOR.sub("", side).strip(" ()/*.·⋅-") not in ("", "1"):
            return None
        factors = [(SYMBOLS.get(s.lower(), s), power) for s, power in FACTOR.findall(side)]
        sides.append(" * ".join(f"{s}**{power}" if power else s for s, power in factors))
    return _ParsedUnit(sides[0] or "1", sides[1], bool(gauge))


@cache
def _get_registry() -> "pint.UnitRegistry[Any]":
    import pint  # slow to import, and most runs convert nothing

    registry: pint.UnitRegistry[Any] = pint.UnitRegistry()
    for definition in DEFINITIONS:
        registry.define(definition)
    return registry
