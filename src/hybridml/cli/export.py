"""Write a saved model as one file that another program runs, and check it against `predict`.

hybridml export run=outputs/mine output=model.xlsx

run        a run's directory, or its model/ directory
output     the file to write: .xlsx, .py, .c, .f (Fortran), .fmu or .onnx
name       the prefix of the exported functions in .c, .f and .fmu, so that several can be linked
target     the target to export, if a formula has several
exact      true, to keep a Gaussian process on its training rows; the file then holds those rows
overwrite  true, to replace a file that is not an earlier export, or was edited since
level      the intervals' level, if not the one set in training (0.9)
side       both, lower or upper: the ends of the interval to give
confidence such as 0.95, for a tolerance limit in place of a prediction interval
group_offsets    normal, to let a tolerance limit assume that the groups' mean errors are normal
always_correct   true, to apply the correction even if the verdict was to use the formula alone
mechanism  module:function, if the model was trained with your own
network    module.Class, likewise
"""

from collections.abc import Sequence

from hybridml.cli.arguments import SavedModelOptions, parse_options
from hybridml.errors import InputError
from hybridml.exporters.formats import SUFFIXES, export
from hybridml.progress import show_progress
from hybridml.runs.earlier_outputs import append_checksum, is_earlier_export
from hybridml.runs.imports import import_without_gc


class ExportOptions(SavedModelOptions):
    name: str | None = None
    exact: bool = False
    target: str | None = None


def main(arguments: Sequence[str]) -> int:
    options = parse_options(ExportOptions, arguments)
    if options.output.suffix.lower() not in SUFFIXES:
        raise InputError(f"output={options.output}: the name should end in {', '.join(SUFFIXES)}")
    options.check_output("export", is_earlier_export)
    if options.output.suffix.lower() == ".onnx":
        import_without_gc("hybridml.exporters.onnx.file")
    with show_progress("exporting and checking"):
        model = options.load()
        summary = export(model, options.output, options.name, options.exact, options.target)
    append_checksum(options.output)
    print(f"Wrote {options.output}\n{summary}")
    return 0
