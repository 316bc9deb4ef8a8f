"""Add a saved model's predictions to a table.

hybridml predict run=outputs/mine input=new.csv output=predicted.csv

run        a run's directory, or its model/ directory
input      CSV, TSV, Excel or Parquet, with the columns that the model was trained on;
           also a glob pattern or a list such as [a.csv,b.csv]
measurements   the lab's file, whose results are joined to the input by their sampling times
output     .csv, .tsv, .xlsx or .parquet
overwrite  true, to replace a file that holds values which predict did not write
level      the intervals' level, if not the one set in training (0.9)
side       both, lower or upper: the ends of the interval to give
confidence such as 0.95, for a tolerance limit in place of a prediction interval
group_offsets    normal, to let a tolerance limit assume that the groups' mean errors are normal
always_correct   true, to apply the correction even if the verdict was to use the formula alone
sheet, header, delimiter, decimal (point or comma), encoding   only where the file leaves them open
mechanism  module:function, if the model was trained with your own
network    module.Class, likewise
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from hybridml.cli.arguments import Patterns, parse_options
from hybridml.cli.table_files import TableFileOptions
from hybridml.progress import show_progress

if TYPE_CHECKING:
    import pandas as pd

    from hybridml.data.loading import PreparedTable
    from hybridml.model.hybrid_model import HybridModel


class PredictOptions(TableFileOptions):
    input: Patterns
    measurements: Patterns | None = None


def main(arguments: Sequence[str]) -> int:
    options = parse_options(PredictOptions, arguments)
    options.check_inputs(options.input, options.measurements)
    model = options.load()  # first, since it imports torch in the fast way
    from hybridml.model.session import OutOfOrderError

    columns = model.pipeline.inputs.columns
    read = partial(options.read_tables, model, options.input, columns, options.measurements)
    with suppress(OutOfOrderError):  # a model with history can take only a sorted file in chunks
        return _write_predictions(model, read(in_chunks=True), options)
    return _write_predictions(model, read(in_chunks=False), options)


def _write_predictions(
    model: "HybridModel", tables: Iterable["PreparedTable"], options: PredictOptions
) -> int:
    from hybridml.model.drift import DriftMonitor
    from hybridml.model.session import name_output

    session, inputs, heads = model.create_session(), model.pipeline.inputs, model.pipeline.heads
    monitors = [DriftMonitor(model, index) for index in range(len(heads))]
    predictions, flags = (
        [name_output(heads, index, name) for index in range(len(heads))]
        for name in ("prediction", "in_domain")
    )
    row_count = empty_count = outside_count = 0
    renamed: list[str] = []
    notes: list[str] = []

    def predict_chunks() -> Iterator["pd.DataFrame"]:
        nonlocal row_count, empty_count, outside_count, renamed
        for number, prepared in enumerate(tables):
            table, original = prepared.table, prepared.original
            predicted = session.predict(table)
            for monitor in monitors:
                monitor.update(predicted, table)
            outputs = prepared.restore_rows(predicted.outputs)
            result = options.join_outputs(model, original, outputs)
            notes.extend(
                [*(inputs.describe_conversions(table) if number == 0 else []), *table.notes]
            )
            has_prediction = outputs[predictions].notna().all(axis=1)
            row_count += len(result)
            empty_count += int((~has_prediction).sum())
            outside_count += int((has_prediction & ~outputs[flags].all(axis=1)).sum())
            renamed = [name for name in result.columns[-outputs.shape[1] :] if name not in outputs]
            yield result

    with show_progress("predicting", get_count=lambda: row_count, unit="rows"):
        options.write_table("predict", predict_chunks())
    for note in dict.fromkeys(notes):
        print(note)
    print(
        f"Wrote {row_count:,} rows to {options.output}; "
        f"{outside_count:,} are outside the training domain."
    )
    if empty_count:
        print(f"{empty_count:,} rows have no prediction; their note says why.")
    if renamed:
        print(f"The input already has some output names, so those became {', '.join(renamed)}.")
    for monitor in monitors:
        for line in monitor.describe():
            print(line)
    return 0
