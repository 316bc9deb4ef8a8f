"""Fixed-form Fortran 77, as Aspen Plus compiles for a user block."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from hybridml.exporters.compilers import find_tool, load_source, run_function
from hybridml.exporters.description import ExportModel, format_comment
from hybridml.exporters.languages.printer import ARITHMETIC, Printer, make_function_templates
from hybridml.graph.nodes import Node

CHECKED_BY = "gfortran"
LAST_COLUMN = 72
NUMBERS_PER_STATEMENT = 36  # the standard allows 19 continuation lines
# Each global symbol, and what follows the prefix instead if there is one.
SYMBOLS = {
    **{"HYBRID": "PREDICT", "HYBALL": "ANSWER"},
    **{f"HYB{name}": name for name in ("IF", "MAX", "MIN", "NAN")},
}

PREDICT = """\
      DOUBLE PRECISION FUNCTION HYBRID(X)
      DOUBLE PRECISION X(*), Y({outputs})
      CALL HYBALL(X, Y)
      HYBRID = Y(1)
      END
"""
HELPERS = """\
C     A if TEST holds, and else B.
      DOUBLE PRECISION FUNCTION HYBIF(TEST, A, B)
      LOGICAL TEST
      DOUBLE PRECISION A, B
      HYBIF = B
      IF (TEST) HYBIF = A
      END

C     The larger and the smaller. MAX and MIN may hide a NaN.
      DOUBLE PRECISION FUNCTION HYBMAX(A, B)
      DOUBLE PRECISION A, B
      HYBMAX = B
      IF (A .GT. B .OR. .NOT. A .LE. A) HYBMAX = A
      END

      DOUBLE PRECISION FUNCTION HYBMIN(A, B)
      DOUBLE PRECISION A, B
      HYBMIN = B
      IF (A .LT. B .OR. .NOT. A .LE. A) HYBMIN = A
      END

C     A quiet NaN, made from its bits so that no trap is raised.
      DOUBLE PRECISION FUNCTION HYBNAN()
      DOUBLE PRECISION VALUE
      INTEGER BITS(2)
      EQUIVALENCE (VALUE, BITS)
      DATA BITS /-1, -1/
      HYBNAN = VALUE
      END
"""


class Fortran(Printer):
    first_index = 1
    templates = ARITHMETIC | make_function_templates("%s({})") | {
        "pow": "({} ** {})",
        "max": "HYBMAX({}, {})",
        "min": "HYBMIN({}, {})",
        "where": "HYBIF({}, {}, {})",
        "lt": "({} .LT. {})",
        "le": "({} .LE. {})",
        "eq": "({0} .LE. {1} .AND. {0} .GE. {1})",  # compilers warn of .EQ. between reals
        "and": "({} .AND. {})",
        "or": "({} .OR. {})",
        "not": "(.NOT. {})",
        "isnan": "(.NOT. {0} .LE. {0})",
        "nan": "HYBNAN()",
        "input": "X({})",
        "item": "{}(I)",
        "element": "{}({})",
    }  # fmt: skip

    def format_digits(self, value: float) -> str:
        mantissa, _, exponent = repr(float(value)).partition("e")
        return f"{mantissa}D{int(exponent or 0)}"

    def format_operation(self, operation: str, *texts: object, size: int = 1) -> str:
        # A negative number may be raised to an integer, but not to a real.
        if operation == "pow" and re.fullmatch(r"\(?-?\d{1,9}\.0D0\)?", str(texts[1])):
            texts = texts[0], str(texts[1]).replace(".0D0", "")
        return super().format_operation(operation, *texts)

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        statement = f"{self.format_variable(node)} = {text}"
        return [statement] if node.size == 1 else self._format_loop("I", node.size, statement)

    def format_accumulation(self, node: Node, term: str, count: int) -> Iterable[str]:
        start, update = self.format_reduction(node, term)
        return [
            *self.format_assignment(node, start),
            *self._format_loop("I", count, *self.format_assignment(node, update)),
        ]

    def format_product(self, node: Node, matrix: str, vector: str) -> Iterable[str]:
        count, item = node.value.shape[1], self.format_variable(node)
        step = f"{item} = {item} + {matrix}({count} * (I - 1) + J) * {vector}(J)"
        return self._format_loop(
            "I", node.size, f"{item} = 0D0", *self._format_loop("J", count, step)
        )

    def _format_loop(self, index: str, count: int, *statements: str) -> list[str]:
        return [f"DO {index} = 1, {count}", *(f"  {x}" for x in statements), "END DO"]

    def format_subroutine(self, results: dict[str, Node]) -> Iterator[str]:
        lines, values = self.format_body(results)
        yield from ("SUBROUTINE HYBALL(X, Y)", "IMPLICIT DOUBLE PRECISION (T, V, X, Y)")
        helpers = set(re.findall(r"HYB[A-Z]+", " ".join([*lines, *values.values()])))
        yield from (f"DOUBLE PRECISION {name}" for name in sorted(helpers))
        yield f"DIMENSION X(*), Y({len(values)})"
        yield from (f"DIMENSION {name}({x.size})" for x, name in self.names.items() if x.size > 1)
        yield from (f"DIMENSION {name}({x.value.size})" for x, name in self.tables.items())
        for node, name in self.tables.items():
            for k, numbers in enumerate(self.format_rows(node.value, NUMBERS_PER_STATEMENT)):
                first = k * NUMBERS_PER_STATEMENT + 1
                yield f"DATA ({name}(I), I = {first}, {first + numbers.count(',')}) /{numbers}/"
        yield from lines
        yield from (f"Y({k}) = {value}" for k, value in enumerate(values.values(), 1))
        yield "END"


def _format_fixed_form(statements: Iterable[str]) -> Iterator[str]:
    """Statements in columns 7 to 72. Each loop gets a label, since the standard has no END DO."""
    open_loops: list[int] = []
    labels = itertools.count(10, 10)
    for statement in statements:
        label = ""
        if statement.lstrip().startswith("DO "):
            open_loops.append(next(labels))
            statement = statement.replace("DO ", f"DO {open_loops[-1]} ", 1)
        elif statement.endswith("END DO"):
            label, statement = str(open_loops.pop()), statement.replace("END DO", "CONTINUE")
        yield textwrap.fill(
            statement.upper(),
            LAST_COLUMN,
            initial_indent=f"{label:>5} ",
            subsequent_indent="     &  ",
            break_on_hyphens=False,
        )


def write_file(model: ExportModel, path: Path) -> None:
    def rename_symbols(text: str) -> str:
        return _apply_prefix(text, model.prefix)

    usage = [
        "",
        rename_symbols("HYBRID(X) returns the prediction, or NaN for inputs that have none."),
        rename_symbols("Declare both HYBRID and the array X as DOUBLE PRECISION."),
        f"CALL {rename_symbols('HYBALL')}(X, Y) fills Y({len(model.results)}) with: "
        f"{', '.join(model.results)}.",
    ]
    header = [*model.format_header(1), *usage]
    lines = (line.encode("ascii", "backslashreplace").decode() for line in header)
    parts = [
        format_comment(lines, "C ", LAST_COLUMN) + "\n",
        rename_symbols(PREDICT.format(outputs=len(model.results))),
        "\n".join(
            _format_fixed_form(map(rename_symbols, Fortran().format_subroutine(model.results)))
        )
        + "\n",
        rename_symbols(HELPERS),
    ]
    path.write_text("\n".join(parts), encoding="ascii")


def run_file(model: ExportModel, path: Path) -> pd.DataFrame | None:
    if not (compiler := find_tool("gfortran")):
        return None
    symbol = _apply_prefix("HYBALL", model.prefix).lower() + "_"
    (function,) = load_source([compiler], path, [symbol])
    return run_function(function, model)


def _apply_prefix(code: str, prefix: str | None) -> str:
    if prefix is None:
        return code
    return re.sub("|".join(SYMBOLS), lambda match: f"{prefix.upper()}_{SYMBOLS[match[0]]}", code)
