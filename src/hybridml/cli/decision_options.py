"""The options that `optimize` and `suggest` share."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BeforeValidator

from hybridml.cli.arguments import Patterns, parse_options
from hybridml.cli.table_files import TableFileOptions
from hybridml.errors import InputError

if TYPE_CHECKING:
    from hybridml.decisions.goal import Request
    from hybridml.model.hybrid_model import HybridModel
    from hybridml.tables.table import Table

OptionsT = TypeVar("OptionsT", bound="DecisionOptions")
# A quoted text is one token, unless its quotation mark follows a letter, as in 2,2'-bipyridine.
TOKEN = re.compile(r"""`[^`]*`|(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


def split_items(text: str, brackets: str = "[]") -> list[str]:
    """The items of a list as typed. Commas within brackets or quotation marks do not separate."""
    text = text.strip()
    items, depth = [""], 0
    for token in TOKEN.findall(text[1:-1] if text[:1] + text[-1:] == brackets else text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [_unquote(item) for item in items if item.strip()]


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text


Items = Annotated[list[str], BeforeValidator(split_items)]


class DecisionOptions(TableFileOptions):
    input: Patterns | None = None
    maximize: str | None = None
    minimize: str | None = None
    vary: dict[str, Any] | None = None
    profile: Items | None = None
    subject_to: Items | None = None
    extrapolate: bool = False

    def create_request(self) -> "Request":
        from hybridml.decisions.goal import Request

        return Request(**{name: getattr(self, name) for name in Request._fields})

    def read_table(self, model: "HybridModel", files: str | list[str] | None) -> "Table | None":
        if files is None:
            return None
        expected = [name for name in model.pipeline.inputs.columns if name not in (self.vary or {})]
        (prepared,) = self.read_tables(model, files, expected)
        return prepared.table


def _parse_choices(text: str) -> list[str] | set[str]:
    """A list as [60,110] or (60,110), or a set as {1,4}."""
    brackets = text.strip()[:1] + text.strip()[-1:]
    if brackets == "{}":
        return set(split_items(text, brackets))
    return split_items(text, "()" if brackets == "()" else "[]")


def parse_decision_options(options_class: type[OptionsT], arguments: Sequence[str]) -> OptionsT:
    """`vary` is typed as vary.T=[60,110] for each input, or as vary={T: [60,110]}."""
    ranges, others = [], []
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key == "vary":
            ranges += [item.partition(":")[::2] for item in split_items(_unquote(value), "{}")]
        elif key.startswith("vary."):
            ranges.append((key.removeprefix("vary."), _unquote(value)))
        else:
            others.append(argument)
    if sum(argument.lstrip("+").startswith("subject_to=") for argument in others) > 1:
        raise InputError("subject_to is given twice; list the conditions as subject_to=[a, b]")
    vary = {_unquote(name): _parse_choices(choices) for name, choices in ranges}
    return parse_options(options_class, others).model_copy(update={"vary": vary})
