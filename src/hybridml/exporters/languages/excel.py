"""An Excel workbook of live formulas, with no macros.

Each row of the first sheet is one case: its inputs, its results, and then hidden columns of
intermediate values. A sum over many terms is one SUMPRODUCT over a row of the Weights sheet.
"""

import io
import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xlsxwriter
from xlsxwriter.utility import xl_col_to_name, xl_range_abs

from hybridml.errors import InputError
from hybridml.exporters.compilers import find_tool, run_tool
from hybridml.exporters.description import RESULTS, ExportModel, Input, escape_unprintable
from hybridml.exporters.languages.printer import ARITHMETIC, Printer, make_function_templates
from hybridml.graph.nodes import Node, UnprintableError
from hybridml.model.hybrid_model import resolve_output_names

CHECKED_BY = "LibreOffice"
MAX_COLUMNS, LAST_ROW = 16_384, "1048576"
MAX_VECTOR_FORMULA = 7_500  # Excel takes 8,192 characters
READY_ROWS, READY_CELLS, CHECKED_CELLS = 500, 20_000, 40_000
WEIGHTS = "w_{}"  # the defined name of a row of the Weights sheet
MIN_READY_ROWS = 10
BLANK_CODE = -2  # on the Labels sheet; an unseen label is −1
UNFILLED = "Fill down whole rows"


class Excel(Printer):
    """Expressions hold placeholders: {x0} for an input, {v1} a variable and {t1} a table.

    An error value represents NaN.
    """

    max_length = 300  # too short to nest Excel's 64 levels of make_function_templates
    templates = ARITHMETIC | make_function_templates("%s({})") | {
        "log": "LN({})",
        "pow": "POWER({}, {})",
        "max": "MAX({}, {})",
        "min": "MIN({}, {})",
        "where": "IF({}, {}, {})",
        "lt": "({} < {})",
        "le": "({} <= {})",
        "eq": "({} = {})",
        "and": "AND({}, {})",
        "or": "OR({}, {})",
        "not": "NOT({})",
        "isnan": "ISERROR({})",
        "nan": "NA()",
        "input": "{{x{}}}",
        "item": "{{{}}}",
        "element": "{{{}:{}}}",
    }  # fmt: skip
    # These functions would merge a vector's items, or need a formula entered as an array.
    vector_templates = templates | {
        "max": "(({0} > {1}) * ({0}) + ({0} <= {1}) * ({1}))",
        "min": "(({0} < {1}) * ({0}) + ({0} >= {1}) * ({1}))",
        "where": "({0} * ({1}) + (1 - {0}) * ({2}))",
        "and": "({} * {} > 0)",
        "or": "({} + {} > 0)",
        "not": "(1 - {} > 0)",
    }

    def __init__(self, model: ExportModel) -> None:
        super().__init__()
        self.first_hidden_column = len(model.inputs) + len(RESULTS)
        self.formulas: list[str] = []  # of the hidden columns, with # for the row
        self.cells = {f"x{k}": [self._add_input(k, item)] for k, item in enumerate(model.inputs)}
        self.weights: list[np.ndarray] = []
        self._rows: dict[str, int] = {}
        results = self.format_body({name: model.results[name] for name in RESULTS})[1]
        self.results = [self._resolve_references(text) for text in results.values()]

    def format_operation(self, operation: str, *texts: object, size: int = 1) -> str:
        return (self.vector_templates if size > 1 else self.templates)[operation].format(*texts)

    def format_variable(self, node: Node) -> str:
        return self.format_operation("item", self.names[node])

    def register_table(self, node: Node) -> str:
        if (name := super().register_table(node)) not in self._rows:
            self._rows[name] = len(self.weights)
            self.weights += list(np.atleast_2d(node.value))
        return name

    def should_store(self, node: Node) -> bool:
        return node.size == 1 and super().should_store(node)

    def is_too_long(self, node: Node, text: str) -> bool:
        if node.size == 1:
            return super().is_too_long(node, text)
        return len(self._resolve_references(text).replace("#", LAST_ROW)) > MAX_VECTOR_FORMULA

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        return self._store_in_cells(
            node, [self._resolve_references(text, item) for item in range(node.size)]
        )

    def format_accumulation(self, node: Node, term: str, count: int) -> Iterable[str]:
        inner = {"sum": "{}", "minimum": "MIN({})", "maximum": "MAX({})"}[node.operation]
        return self._store_in_cells(
            node, [self._resolve_references(f"SUMPRODUCT({inner.format(term)})")]
        )

    def format_product(self, node: Node, matrix: str, vector: str) -> Iterable[str]:
        cells, first = (
            self._resolve_references(self.format_operation("item", vector)),
            self._rows[matrix],
        )
        rows = range(first, first + node.size)
        return self._store_in_cells(
            node, [f"SUMPRODUCT({WEIGHTS.format(row + 1)},{cells})" for row in rows]
        )

    def _add_input(self, index: int, item: Input) -> str:
        """Excel would take an empty cell for zero, and match labels whatever their case."""
        cell = f"{xl_col_to_name(index)}#"
        if not item.levels:  # ISNUMBER rejects TRUE, which predict reads as 1
            return self._add_column(f"IF(OR(ISNUMBER({cell}),ISLOGICAL({cell})),{cell}*1,NA())")
        labels, codes = (
            "Labels!" + xl_range_abs(1, column, len(item.codes), column)
            for column in (2 * index, 2 * index + 1)
        )
        text = self._add_column(f'IF(ISLOGICAL({cell}),IF({cell},"True","False"),{cell}&"")')
        code = self._add_column(f"SUMPRODUCT(EXACT({labels},{text})*({codes}+1))-1")
        return self._add_column(f'IF(OR(TRIM({text})="",{code}={BLANK_CODE}),NA(),{code})')

    def _add_column(self, formula: str) -> str:
        if self.first_hidden_column + len(self.formulas) >= MAX_COLUMNS:
            raise UnprintableError(f"this model needs more than Excel's {MAX_COLUMNS:,} columns")
        self.formulas.append(formula)
        return f"{xl_col_to_name(self.first_hidden_column + len(self.formulas) - 1)}#"

    def _store_in_cells(self, node: Node, formulas: list[str]) -> list[str]:
        self.cells[self.names[node]] = list(map(self._add_column, formulas))
        return []

    def _resolve_references(self, text: str, item: int | None = None) -> str:
        """The formula, on whole vectors or else on one item of each."""

        def format_reference(match: re.Match[str]) -> str:
            name, index = match[1].lower(), int(match[2]) if match[2] else item
            if name in self._rows:
                row = self._rows[name]
                return (
                    WEIGHTS.format(row + 1)
                    if item is None
                    else self.format_number(self.weights[row][item])
                )
            cells = self.cells[name]
            if len(cells) == 1:
                return cells[0]
            return f"{cells[0]}:{cells[-1]}" if index is None else cells[index]

        return re.sub(r"\{(\w+):?(\d*)\}", format_reference, text.replace(" ", "").upper())


def write_file(model: ExportModel, path: Path) -> None:
    printer, input_count = Excel(model), len(model.inputs)
    row_count = max(min(READY_ROWS, READY_CELLS // len(printer.formulas)), MIN_READY_ROWS)
    cached = model.examples.iloc[:, input_count:].astype(object).fillna("").to_numpy()
    _write_book(model, printer, path, model.examples.iloc[:, :input_count], row_count, cached)


def run_file(model: ExportModel, path: Path) -> pd.DataFrame | None:
    """Recalculate a copy of the workbook that has the reference rows, and no cached results."""
    if not (office := find_tool("soffice", "libreoffice")):
        return None
    printer, probes = Excel(model), model.reference.inputs
    probes = probes[:: math.ceil(len(probes) * len(printer.formulas) / CHECKED_CELLS)]
    _write_book(model, printer, copy := path.with_name("probes.xlsx"), probes, len(probes), [])
    first = len(model.inputs)
    results = recalculate_book(office, copy).iloc[:, first : first + len(RESULTS)]
    # Trailing rows whose cells are all blank are not read back.
    values = results.reindex(range(len(probes))).to_numpy(float)
    return pd.DataFrame(values, probes.index, list(RESULTS)).fillna({"in_domain": 0})


def recalculate_book(office: str, path: Path) -> pd.DataFrame:
    """The values of a workbook's first sheet, as LibreOffice computes them."""
    directory = path.resolve().parent
    profile = f"-env:UserInstallation={(directory / 'office').as_uri()}"
    run_tool([office, profile, "--headless", "--convert-to", "ods", "--outdir", directory, path])
    if not zipfile.is_zipfile(converted := path.with_suffix(".ods")):
        raise InputError(f"LibreOffice could not write to {directory}; is the disk full?")
    return pd.read_excel(converted, engine="calamine")


def _write_book(
    model: ExportModel, printer: Excel, path: Path, cases: pd.DataFrame, row_count: int, cached: Any
) -> None:
    """`cached` holds the first rows' results, for viewers that do not recalculate."""
    names, content = model.input_names, io.BytesIO()
    # In memory, since XlsxWriter would wrap the OSError of a full disk in a FileCreateError.
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        bold, input_style = book.add_format({"bold": True}), {"font_color": "#1f4fb2"}
        sheet, hidden = book.add_worksheet("Model"), printer.first_hidden_column
        last = hidden + len(printer.formulas) - 1
        sheet.freeze_panes(1, 0)
        for column, item in enumerate(model.inputs):  # as text, a input_style 007 does not become 7
            style = input_style | ({"num_format": "@"} if item.levels else {})
            sheet.set_column(column, column, 16, book.add_format(style))
        sheet.set_column(len(names), hidden - 1, 16)
        sheet.set_column(hidden, last, options={"level": 1, "hidden": True})
        _write_text(sheet, 0, [*names, *resolve_output_names(names, RESULTS).values()], bold)
        for row, case in enumerate(cases.to_numpy(object), 1):
            for column, cell in enumerate(case):
                if isinstance(cell, str):
                    sheet.write_string(row, column, cell)
                elif np.isfinite(cell):
                    sheet.write_number(row, column, cell)

        # Without their hidden columns, the results would be wrong numbers.
        inputs, unfilled = (
            f"A#:{xl_col_to_name(len(names) - 1)}#",
            f"ISBLANK({xl_col_to_name(last)}#)",
        )
        results = [
            f'IF(COUNTA({inputs})=0,"",IF({unfilled},"{UNFILLED}",IFERROR({text})))'
            for text in (
                *(f'{x},""' for x in printer.results[:-1]),
                f"{printer.results[-1]}=1,FALSE",
            )
        ]
        for row in range(1, row_count + 1):
            cached_row = [*cached[row - 1]] if row <= len(cached) else []
            for k, formula in enumerate([*results, *printer.formulas]):
                value = cached_row[k] if k < len(cached_row) else ""
                sheet.write_formula(
                    row, len(names) + k, formula.replace("#", str(row + 1)), None, value
                )

        about = book.add_worksheet("About")
        usage = (
            f"Type inputs on the Model sheet, whose first {row_count} rows are ready. For more, "
            "select the whole last row and fill it down, so that the hidden columns come too."
        )
        for row, line in enumerate([*model.format_header(1, encoded=False), "", usage]):
            about.write_string(row, 0, escape_unprintable(line))
        weights = book.add_worksheet("Weights")
        for row, numbers in enumerate(printer.weights):
            weights.write_row(row, 0, numbers.tolist())
            cells = xl_range_abs(row, 0, row, len(numbers) - 1)
            book.define_name(WEIGHTS.format(row + 1), f"=Weights!{cells}")
        if any(item.levels for item in model.inputs):
            labels = book.add_worksheet("Labels")
            for index, item in enumerate(model.inputs):
                labels.write_string(0, 2 * index, item.name, bold)
                for row, (label, code) in enumerate(item.codes.items(), 1):
                    labels.write_string(row, 2 * index, label)
                    labels.write_number(
                        row, 2 * index + 1, BLANK_CODE if math.isnan(code) else code
                    )
    path.write_bytes(content.getvalue())


def _write_text(sheet: Any, row: int, texts: Sequence[str], style: Any) -> None:
    for column, text in enumerate(texts):
        sheet.write_string(row, column, text, style)
