"""A Python module that needs only NumPy, and also builds Pyomo's and CasADi's expressions."""

import keyword
import math
import re
import runpy
import unicodedata
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import pandas as pd

from hybridml.exporters.description import ExportModel, format_comment
from hybridml.exporters.languages.printer import (
    ARITHMETIC,
    COMPARISONS,
    Printer,
    make_function_templates,
)
from hybridml.graph.nodes import Node
from hybridml.tables.headers import split_unit

CHECKED_BY = "Python"


class Python(Printer):
    # Pyomo has no `and`, `or` or `not` for a solver, so they are choices between numbers.
    templates = ARITHMETIC | COMPARISONS | make_function_templates("m.%s({})") | {
        "pow": "({} ** {})",
        "max": "m.max({}, {})",
        "min": "m.min({}, {})",
        "where": "m.where({}, {}, {})",
        "and": "(m.where({}, m.where({}, 1.0, 0.0), 0.0) >= 0.5)",
        "or": "(m.where({}, 1.0, m.where({}, 1.0, 0.0)) >= 0.5)",
        "not": "(m.where({}, 0.0, 1.0) >= 0.5)",
        "isnan": "m.isnan({})",
        "nan": "np.nan",
        "input": "x[{}]",
        "item": "{}[i]",
        "element": "{}[{}]",
    }  # fmt: skip

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        shared = f"m.share({text})"
        value = shared if node.size == 1 else f"[{shared} for i in range({node.size})]"
        return [f"{self.names[node]} = {value}"]

    def format_accumulation(self, node: Node, term: str, count: int) -> Iterable[str]:
        if node.operation == "sum":
            return self.format_assignment(node, f"sum({term} for i in range({count}))")
        start, update = self.format_reduction(node, term)
        name = self.names[node]
        return [f"{name} = {start}", f"for i in range({count}):", f"    {name} = {update}"]

    def format_product(self, node: Node, matrix: str, vector: str) -> Iterable[str]:
        count = node.value.shape[1]
        terms = f"{matrix}[{count} * i + j] * {vector}[j] for j in range({count})"
        return self.format_assignment(node, f"sum({terms})")

    def format_call(self, node: Node, inputs: str) -> Iterable[str]:
        return [f"{self.names[node]} = m.call({node.value.identifier!r}, [{inputs}], {node.size})"]

    def format_function(self, name: str, results: dict[str, Node]) -> str:
        lines, values = self.format_body(results)
        entries = [f"    {key!r}: {value}," for key, value in values.items()]
        body = "".join(f"    {line}\n" for line in [*lines, "return {", *entries, "}"])
        return f"def {name}(m, x):\n{body}"

    def format_tables(self) -> list[str]:
        return [
            "{} = [\n    {},\n]\n".format(name, ",\n    ".join(self.format_rows(node.value)))
            for node, name in self.tables.items()
        ]


def make_keywords(names: list[str]) -> list[str]:
    """A distinct identifier for each name, without its unit.

    Examples
    --------
    >>> make_keywords(["flow rate (kg/s)", "lambda", "T", "T (K)", "2nd"])
    ['flow_rate', 'lambda_', 'T', 'T_', 'x2nd']
    """
    identifiers: list[str] = []
    for name in names:
        letters = unicodedata.normalize("NFKC", split_unit(name)[0])  # as Python reads a keyword
        identifier = re.sub(
            "_+", "_", "".join(c if f"x{c}".isidentifier() else "_" for c in letters)
        )
        identifier = name if name == letters and name.isidentifier() else identifier.strip("_")
        identifier = identifier if identifier.isidentifier() else f"x{identifier}"
        while keyword.iskeyword(identifier) or identifier in (
            "math",
            *identifiers,
            *set(names) - {name},
        ):
            identifier += "_"
        identifiers.append(identifier)
    return identifiers


def write_file(model: ExportModel, path: Path) -> None:
    names = model.input_names
    interface = (files(__package__) / "model.py.txt").read_text(encoding="utf-8")
    categories = {
        item.name: {label: None if math.isnan(x) else x for label, x in item.codes.items()}
        for item in model.inputs
        if item.levels
    }
    printer = Python()
    parts = [
        # Python would take a name such as 'coding: x' in the first two lines for an encoding.
        "# This file needs only NumPy. Call predict or answer.\n#",
        format_comment(model.format_header(1, encoded=False), "# ", 96) + "\n",
        interface.format(
            inputs=dict(zip(make_keywords(names), names, strict=True)), categories=categories
        )
        + "\n",
        printer.format_function("_prediction", {"prediction": model.results["prediction"]}) + "\n",
        printer.format_function("_answer", model.results) + "\n",
    ]
    if model.trace_constraints:
        constraints = model.trace_constraints()
        parts += [
            f"UNKNOWNS = {list(constraints.unknowns)!r}\n\n",
            (files(__package__) / "constraints.py.txt").read_text(encoding="utf-8") + "\n",
            printer.format_function("_unknowns", constraints.unknowns) + "\n",
            printer.format_function("_constraints", constraints.results) + "\n",
        ]
    path.write_text("\n".join([*parts, *printer.format_tables()]), encoding="utf-8")


def run_file(model: ExportModel, path: Path) -> pd.DataFrame:
    module, rows = runpy.run_path(str(path)), model.reference.inputs
    inputs = {key: rows[name].to_numpy() for key, name in module["INPUTS"].items()}
    return pd.DataFrame(module["answer"](**inputs) | {"prediction": module["predict"](**inputs)})
