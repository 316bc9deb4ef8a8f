"""Code that the commands share: key=value parsing, one-line errors and exit codes."""

import io
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn, TypeVar

from pydantic import BeforeValidator

from hybridml.config.section import Count, Fraction, Section
from hybridml.config.user_code import import_object
from hybridml.errors import InputError
from hybridml.reporting.records import read_record
from hybridml.runs.imports import import_without_gc

if TYPE_CHECKING:
    from hybridml.model.hybrid_model import HybridModel

OptionsT = TypeVar("OptionsT", bound=Section)

# One row number or several, typed as 3, 1,2 or [1,2].
RowNumbers = Annotated[list[Count], BeforeValidator(lambda text: text.strip("[]").split(","))]


def _split_list(text: str) -> str | list[str]:
    if text.startswith("[") and text.endswith("]") and not Path(text).is_file():
        return [item.strip().strip("'\"") for item in text[1:-1].split(",")]
    return text


# A path or a sheet's name, a glob pattern, or a list of them typed as [a,b].
Patterns = Annotated[str | list[str], BeforeValidator(_split_list)]


class SavedModelOptions(Section):
    """The options that select a saved model, its prediction settings and the output file."""

    run: Path
    output: Path
    overwrite: bool = False
    level: Fraction | None = None
    side: Literal["both", "lower", "upper"] | None = None
    confidence: Fraction | None = None
    group_offsets: Literal["any", "normal"] | None = None
    always_correct: bool = False
    mechanism: str | None = None
    network: str | None = None

    def load(self) -> "HybridModel":
        import_without_gc("hybridml.model.hybrid_model")
        from hybridml.model.hybrid_model import load

        mechanism, network = (
            import_object(n) if n else None for n in (self.mechanism, self.network)
        )
        model = load(self.run, mechanism=mechanism, network=network)
        return model.with_options(
            self.level, self.side, self.confidence, self.always_correct, self.group_offsets
        )

    def check_output(self, command: str, is_previous_output: Callable[[Path], bool]) -> None:
        """Raise InputError if `output` exists and is not a previous output of `command`."""
        if self.overwrite or not self.output.exists():
            return
        is_run_file = self.output.name in read_record(self.output.parent).get("files", [])
        if is_run_file or not is_previous_output(self.output):
            raise InputError(
                f"{self.output} exists, and is not just an earlier output of {command}; "
                f"choose another output, or overwrite=true"
            )


def run_command(name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: 0 on success, 1 for a failed job, 2 for bad input, 130 for Ctrl-C."""
    command = import_module(f"hybridml.cli.{name}")
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy console cannot encode ω
    if {"-h", "--help"} & set(arguments):
        print(command.__doc__)
        sys.exit(0)
    try:
        sys.exit(command.main(arguments))
    except (InputError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("interrupted; finished work is kept", file=sys.stderr)
        sys.exit(130)


def parse_options(options_class: type[OptionsT], arguments: Sequence[str]) -> OptionsT:
    values = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator or key.lstrip("+") not in options_class.model_fields:
            names = "=, ".join(options_class.model_fields)
            raise InputError(f"cannot read '{argument}'; the settings are {names}=")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        values[key.lstrip("+")] = value[1:-1] if is_quoted else value
    for key, field in options_class.model_fields.items():
        if field.is_required() and key not in values:
            raise InputError(f"{key}= is missing; see --help")
    return options_class.parse(values)
