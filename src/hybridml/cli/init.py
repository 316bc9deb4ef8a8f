"""Look at a table, and write a commented config for `hybridml train --config`.

hybridml init table=runs.xlsx output=runs.yaml

table      CSV, TSV, Excel or Parquet; also a glob pattern or a list such as [a.csv,b.csv]
measurements   the lab's file, if the target is not in the table
output     the config to write; by default the table's name with .yaml
target     the column to predict; by default the last column of measurements
mechanism  a column, a built-in or a formula, if you have one
sheet, header, delimiter, decimal (point or comma), encoding   only where the file leaves them open
overwrite  true, to replace an existing config
"""

from collections.abc import Sequence
from pathlib import Path

from hybridml.cli.arguments import Patterns, RowNumbers, parse_options
from hybridml.config.input_paths import expand_paths
from hybridml.config.section import Decimal, Section
from hybridml.errors import InputError
from hybridml.files import write_text


class InitOptions(Section):
    table: Patterns
    measurements: Patterns | None = None
    output: Path | None = None
    target: str | None = None
    mechanism: str | None = None
    sheet: Patterns | None = None
    decimal: Decimal = None
    encoding: str | None = None
    delimiter: str | None = None
    header: RowNumbers | None = None
    overwrite: bool = False


def main(arguments: Sequence[str]) -> int:
    options = parse_options(InitOptions, arguments)
    output = options.output or expand_paths(options.table)[0].with_suffix(".yaml")
    if output.suffix != ".yaml":
        raise InputError(f"output={output}: the name should end in .yaml")
    if output.exists() and not options.overwrite:
        raise InputError(f"{output} exists; choose another output, or overwrite=true")
    from hybridml.cli.starter_config import build_starter_config
    from hybridml.tables.stacking import FileSet

    dialect = options.decimal, options.encoding, options.delimiter, options.header
    config, advice = build_starter_config(
        FileSet(options.table, options.sheet, *dialect),
        FileSet(options.measurements) if options.measurements else None,
        options.target,
        options.mechanism,
    )
    write_text(output, config)
    print(
        *advice, f"Wrote {output}. Check it, then run: hybridml train --config {output}", sep="\n"
    )
    return 0
