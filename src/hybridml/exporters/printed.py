"""Exports a model as formulas, distilled if it has none, and verifies the file by running it."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TYPE_CHECKING

from hybridml.errors import InputError
from hybridml.exporters.description import ExportModel, escape_unprintable
from hybridml.exporters.languages import python, python_sensor
from hybridml.files import replace_atomically
from hybridml.graph.nodes import UnprintableError

if TYPE_CHECKING:
    from hybridml.model.hybrid_model import HybridModel


def export_printed(
    model: "HybridModel",
    path: Path,
    builder: ModuleType,
    writer: ModuleType,
    prefix: str | None,
    exact: bool,
) -> str:
    """`builder` describes the model as an `ExportModel`, which `writer` prints."""

    def write_and_verify(source: "HybridModel", notices: list[str]) -> list[str]:
        description = builder.build_export_model(source, exact)
        description = replace(description, prefix=prefix, notices=[*notices, *description.notices])
        messages = writer.write_file(description, staged) or []
        baseline = "the distilled model" if notices else "predict"
        if not (notices or exact) and description.notices:
            baseline = "the model without training rows"
        return [
            *description.notices,
            *_list_variables(description),
            *messages,
            _verify_file(description, staged, writer, baseline),
        ]

    # Windows cannot delete a library that was loaded.
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        staged = Path(directory, "model" + path.suffix.lower())
        try:
            lines = write_and_verify(model, [])
        except UnprintableError:
            from hybridml.exporters.distillation import distil_model

            try:
                lines = write_and_verify(*distil_model(model))
            except UnprintableError as error:
                raise InputError(f"{error}, even distilled; choose another format") from None
        with replace_atomically(path) as draft:
            shutil.copyfile(staged, draft)
    return "\n".join(map(escape_unprintable, lines))


def _list_variables(model: ExportModel) -> list[str]:
    lines = [f"Inputs, in this order: {', '.join(item.label for item in model.inputs)}"]
    if starts := [item.name for item in model.inputs if item.is_parameter]:
        lines.append(f"Starts: {', '.join(starts)}")
    return lines


def _verify_file(model: ExportModel, path: Path, writer: ModuleType, baseline: str) -> str:
    opening = f"Run by {writer.CHECKED_BY}"
    if (actual := writer.run_file(model, path)) is None:
        opening = f"The file was not run, because {writer.CHECKED_BY} is not installed."
        opening += " As Python"
        fallback = python_sensor if model.sensor else python
        fallback.write_file(model, path.with_suffix(".py"))
        actual = fallback.run_file(model, path.with_suffix(".py"))
    rows = (
        "rows with gaps, blanks and late results"
        if model.sensor
        else "rows inside and outside the data"
    )
    return (
        f"{opening} on {len(actual)} {rows}, it differs from {baseline} by at most "
        f"{model.reference.compare_outputs(actual):.1e}."
    )
