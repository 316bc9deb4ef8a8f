"""C99, and JavaScript, which has the same statements."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from hybridml.exporters.compilers import find_c_compiler, load_source, run_function
from hybridml.exporters.description import ExportModel, format_comment
from hybridml.exporters.languages.printer import (
    ARITHMETIC,
    COMPARISONS,
    Printer,
    make_function_templates,
)
from hybridml.graph.nodes import Node

CHECKED_BY = "a C compiler"
DEFAULT_PREFIX = "hybridml"
HELPERS = {
    "larger": "static double larger(double a, double b) { return a > b || isnan(a) ? a : b; }",
    "smaller": "static double smaller(double a, double b) { return a < b || isnan(a) ? a : b; }",
}


class C(Printer):
    templates = ARITHMETIC | COMPARISONS | make_function_templates("%s({})") | {
        "abs": "fabs({})",
        "pow": "pow({}, {})",
        "max": "larger({}, {})",  # fmax would hide a NaN
        "min": "smaller({}, {})",
        "where": "({} ? {} : {})",
        "and": "({} && {})",
        "or": "({} || {})",
        "not": "(!{})",
        "isnan": "isnan({})",
        "nan": "NAN",
        "input": "inputs[{}]",
        "item": "{}[i]",
        "element": "{}[{}]",
        "scalar": "double {} = {};",
        "vector": "double {}[{}] = {{0}};",
        "loop": "for (int {0} = 0; {0} < {1}; {0}++)",
        "table": "static const double {}[] = {{\n    {}\n}};",
    }  # fmt: skip

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        if node.size == 1:
            return [self.format_operation("scalar", self.names[node], text)]
        return self._format_vector(node, f"{self.format_variable(node)} = {text};")

    def format_accumulation(self, node: Node, term: str, count: int) -> Iterable[str]:
        start, update = self.format_reduction(node, term)
        loop = self.format_operation("loop", "i", count)
        return [*self.format_assignment(node, start), loop, f"    {self.names[node]} = {update};"]

    def format_product(self, node: Node, matrix: str, vector: str) -> Iterable[str]:
        count = node.value.shape[1]
        step = f"{self.format_variable(node)} += {matrix}[{count} * i + j] * {vector}[j];"
        return self._format_vector(node, f"{self.format_operation('loop', 'j', count)} {step}")

    def format_call(self, node: Node, inputs: str) -> Iterable[str]:
        name, stage, step = self.names[node], node.value.identifier, node.value.step
        parameters = f"&{stage}_parameters" if step.parameters else "NULL"
        declaration = f"double {name}_inputs[] = {{{inputs}}}, {name}[{node.size}];"
        return [
            *textwrap.wrap(declaration, 92, break_long_words=False, break_on_hyphens=False),
            f"{step.function.__name__}({parameters}, &state->{stage}, {name}_inputs, {name});",
        ]

    def _format_vector(self, node: Node, statement: str) -> list[str]:
        declaration = self.format_operation("vector", self.names[node], node.size)
        return [declaration, self.format_operation("loop", "i", node.size), f"    {statement}"]

    def format_digits(self, value: float) -> str:
        return self.templates["nan"] if math.isnan(value) else super().format_digits(value)

    def format_table(self, name: str, values: np.ndarray) -> str:
        return self.format_operation("table", name, ",\n    ".join(self.format_rows(values)))

    def format_tables(self) -> list[str]:
        return [self.format_table(name, node.value) for node, name in self.tables.items()]

    def format_functions(self, openings: Mapping[str, Mapping[str, Node]]) -> str:
        """Functions after their tables, by their signatures up to the arguments inputs, outputs."""
        texts = []
        for opening, results in openings.items():
            lines, values = self.format_body(results)
            lines += [f"outputs[{k}] = {value};" for k, value in enumerate(values.values())]
            lines += [f"(void){x};" for x in ("inputs", "outputs") if f"{x}[" not in "".join(lines)]
            body = "".join(f"    {line}\n" for line in lines)
            texts.append(f"{opening}const double *inputs, double *outputs)\n{{\n{body}}}")
        helpers = [text for name, text in HELPERS.items() if any(f"{name}(" in x for x in texts)]
        return "\n\n".join(["#include <math.h>", *helpers, *self.format_tables(), *texts]) + "\n"


class JavaScript(C):
    templates = C.templates | make_function_templates("Math.%s({})") | {
        "pow": "Math.pow({}, {})",
        "max": "Math.max({}, {})",
        "min": "Math.min({}, {})",
        "isnan": "isNaN({})",
        "nan": "NaN",
        "scalar": "let {} = {};",
        "vector": "const {} = new Float64Array({});",
        "loop": "for (let {0} = 0; {0} < {1}; {0}++)",
        "table": "const {} = [{}];",
    }  # fmt: skip

    def format_rows(self, values: np.ndarray, per_line: int = 4) -> list[str]:
        """Nine format_digits hold a network's float32 weights, in half the size."""
        if values.ndim == 2 and (values == values.astype(np.float32)).all():
            return [",".join(map("{:.9g}".format, row)) for row in values.tolist()]
        return super().format_rows(values, per_line)

    def format_function(self, results: Mapping[str, Node]) -> str:
        """`answer(inputs)`, which returns an array. It holds no text of the user's."""
        lines, values = self.format_body(results)
        last = f"return [{', '.join(values.values())}];"
        return "\n".join([*self.format_tables(), "function answer(inputs) {", *lines, last, "}"])


def format_block_comment(lines: Iterable[str]) -> str:
    """A space separates characters that would open or close a comment, or form a trigraph."""
    text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", format_comment(lines, " * ", 96))
    return f"/*\n{text}\n */\n"


def write_file(model: ExportModel, path: Path) -> None:
    prefix = model.prefix or DEFAULT_PREFIX
    usage = [
        "",
        f"{prefix}_predict(inputs) returns the prediction, or NaN for inputs that have none.",
        f"{prefix}_answer(inputs, outputs) gives, in this order: {', '.join(model.results)}.",
    ]
    predict = (
        f"double {prefix}_predict(const double *inputs)\n{{\n"
        f"    double outputs[{len(model.results)}];\n"
        f"    {prefix}_answer(inputs, outputs);\n"
        "    return outputs[0];\n}\n"
    )
    unit = C().format_functions({f"void {prefix}_answer(": model.results})
    text = "\n".join([format_block_comment([*model.format_header(0), *usage]), unit, predict])
    path.write_text(text, encoding="utf-8")


def run_file(model: ExportModel, path: Path) -> pd.DataFrame | None:
    if not (compiler := find_c_compiler()):
        return None
    (function,) = load_source(compiler, path, [f"{model.prefix or DEFAULT_PREFIX}_answer"])
    return run_function(function, model)
