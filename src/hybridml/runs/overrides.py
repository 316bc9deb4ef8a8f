"""Parses key=value overrides. Names, formulas and paths are literal; Hydra parses the rest."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from hybridml.config.presets import escape_interpolations, get_config_loader
from hybridml.errors import InputError

FREE_TEXT_OVERRIDE = re.compile(
    r"\+*(data\.[^=]+|split\.column|out|rising|falling)=(.*)", re.DOTALL
)
PATH_KEYS = ("data.path", "data.measurements.path", "out")  # ${oc.env:NAME} is resolved in these
NUMERIC_KEYS = ("data.constants", "data.sigma", "data.missing_values")  # 1e3 is no name in these
QUOTED_TEXT = r"""(?:^|(?<=[\[,:]))\s*(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")|`[^`]*`"""


def get_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def parse_free_text(override: str) -> dict[str, Any]:
    """{key: value} for OmegaConf, or {} if `override` is not a free-text key."""
    if not (match := FREE_TEXT_OVERRIDE.fullmatch(override)):
        return {}
    key, value = match[1], _parse_value(match[2], is_numeric_key=match[1].startswith(NUMERIC_KEYS))
    return {key: value if key in PATH_KEYS else escape_interpolations(value)}


def expand_override(override: str, is_sweep: bool) -> list[str]:
    """One override for each value that `override` lists."""
    key, _, value = override.partition("=")
    parsed, parts = parse_override(override), _split_items(value)
    is_sweep_syntax = parsed is not None and parsed.is_sweep_override()
    if not FREE_TEXT_OVERRIDE.fullmatch(override):
        if parsed is None:
            raise InputError(
                f"cannot read '{override}': write key=value, and quote a value with spaces or "
                f"brackets twice, as in \"key='T (K)'\""
            )
    elif len(parts) > 1:
        # A comma followed by a space is part of a name, as in "Flow, total (kg/h)".
        is_value_list = is_sweep_syntax or (is_sweep and all(part[:1].strip() for part in parts))
        if is_sweep and is_value_list:
            return [f"{key}={part.strip()}" for part in parts]
    if parsed is None or not is_sweep_syntax:
        return [override]
    if not is_sweep:
        raise InputError(
            f"{override} lists several values: add -m for a sweep, write [a,b] for a list, or "
            f"quote it twice for text"
        )
    if not parsed.is_discrete_sweep():
        raise InputError(f"{override} is no list of values; it needs hydra/sweeper=optuna")
    return [f"{key}={item}" for item in parsed.sweep_string_iterator() if item[:1] != "_"]


def format_value(override: str) -> str:
    """The value of `override`, without its quotes."""
    text = override.partition("=")[2]
    return value if isinstance(value := _parse_value(text, is_numeric_key=False), str) else text


def parse_override(override: str) -> Override | None:
    """The result of Hydra's parser, or None on a syntax error."""
    try:
        return OverridesParser.create(get_config_loader()).parse_overrides([override])[0]
    except HydraException:
        return None


def _parse_value(text: str, is_numeric_key: bool) -> Any:
    text = text.strip() or text
    if text.startswith("[") and text.endswith("]"):
        return [
            _parse_value(item, is_numeric_key) for item in _split_items(text[1:-1]) if item.strip()
        ]
    parsed = parse_override(f"key={text}")
    if parsed is None or parsed.is_sweep_override():
        return text
    value = parsed.value()
    is_number = type(value) in (int, float) and (is_numeric_key or str(value) == text)
    return value if is_number or value is None or text.startswith(("'", '"', "{")) else text


def _split_items(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(f"{QUOTED_TEXT}|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return items
