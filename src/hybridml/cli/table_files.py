"""Reads and writes the tables of the commands that apply a saved model."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hybridml.cli.arguments import Patterns, RowNumbers, SavedModelOptions
from hybridml.config.input_paths import expand_paths
from hybridml.config.section import Decimal
from hybridml.errors import InputError
from hybridml.files import replace_atomically
from hybridml.runs.earlier_outputs import is_replaceable_table, record_file_checksum

if TYPE_CHECKING:
    import pandas as pd

    from hybridml.data.loading import PreparedTable
    from hybridml.model.hybrid_model import HybridModel
    from hybridml.tables.table import Table


class TableFileOptions(SavedModelOptions):
    sheet: Patterns | None = None
    decimal: Decimal = None
    encoding: str | None = None
    delimiter: str | None = None
    header: RowNumbers | None = None

    def check_inputs(self, *patterns: str | list[str] | None) -> None:
        """Raise InputError if `output` is one of the files that the command reads."""
        paths = [path for pattern in patterns for path in expand_paths(pattern)]
        if self.output.exists() and any(p.exists() and self.output.samefile(p) for p in paths):
            raise InputError("output would overwrite input; choose another name")

    def read_tables(
        self,
        model: "HybridModel",
        files: str | list[str],
        expected: Sequence[str],
        measurements: str | list[str] | None = None,
        in_chunks: bool = False,
    ) -> Iterable["PreparedTable"]:
        """`expected` names some of the columns, which helps to find the sheet and the header."""
        from hybridml.data.loading import read_prediction_tables
        from hybridml.tables.options import TableOptions
        from hybridml.tables.stacking import FileSet

        inputs = model.pipeline.inputs
        dialect = self.decimal, self.encoding, self.delimiter, self.header
        log_files = FileSet(files, self.sheet, *dialect, inputs.missing_values)
        lab_files = FileSet(measurements, None, self.decimal) if measurements else None
        options = TableOptions(**inputs.table_options or {})
        return read_prediction_tables(log_files, lab_files, options, expected, in_chunks=in_chunks)

    def join_outputs(
        self, model: "HybridModel", table: "Table", outputs: "pd.DataFrame"
    ) -> "pd.DataFrame":
        """The table's cells, with its numeric inputs as other programs read them, and `outputs`."""
        from hybridml.model.hybrid_model import append_outputs
        from hybridml.tables.writing import TEXT_SUFFIXES

        inputs = model.pipeline.inputs
        numeric = [inputs.find(column, table) for column in inputs.numeric]
        as_text = self.output.suffix.lower() in TEXT_SUFFIXES
        return append_outputs(table.normalize_numbers(numeric, as_text), outputs)

    def write_table(self, command: str, chunks: Iterable["pd.DataFrame"]) -> None:
        """Write `output`, unless that would lose a value that a user entered."""
        from hybridml.tables.writing import write_table

        output: Path = self.output
        if output.exists():
            with replace_atomically(output, output.suffix) as draft:
                write_table(chunks, draft)
                self.check_output(command, partial(is_replaceable_table, replacement=draft))
        else:
            write_table(chunks, output)
        record_file_checksum(output)
