"""The formats of `hybridml export`, by suffix."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from hybridml.config.unknowns import has_implicit_equations
from hybridml.errors import InputError

if TYPE_CHECKING:
    from hybridml.model.hybrid_model import HybridModel

# Each module has write_file(model, path), run_file(model, path) and its tool's name, CHECKED_BY.
PRINTED = {
    ".xlsx": "languages.excel",
    ".py": "languages.python",
    ".c": "languages.c",
    ".f": "languages.fortran",
    ".fmu": "fmi.unit",
}
SENSOR_WRITERS = {".py": "languages.python_sensor", ".c": "languages.c_sensor", ".fmu": "fmi.unit"}
# The first of these stages that a model has selects the module that describes it.
BUILDERS = {
    "state_filter": "trackers",
    "dynamic_physics": "trackers",
    "history": "sensors",
    "algebraic_physics": "deployed",
}
SUFFIXES = (*PRINTED, ".onnx")
LINKABLE_SUFFIXES = (".c", ".f", ".fmu")
MAX_PREFIX_LENGTH = 22  # Fortran 95 allows 31 characters in a name


def export(
    model: "HybridModel",
    path: Path,
    name: str | None = None,
    exact: bool = False,
    target: str | None = None,
) -> str:
    """Write the file if it agrees with `predict`, and describe it.

    `name` is the prefix of the exported symbols. `exact` keeps the training rows that the model
    stores, in place of an approximation without them. `target` selects one of a formula's several.
    """
    suffix = path.suffix.lower()
    if name is not None and suffix not in LINKABLE_SUFFIXES:
        raise InputError(f"name={name} applies only to {', '.join(LINKABLE_SUFFIXES)} files")
    if name is not None and not re.fullmatch(
        rf"[A-Za-z]\w{{,{MAX_PREFIX_LENGTH - 1}}}", name, re.A
    ):
        raise InputError(
            f"name={name} must start with a letter, and have at most {MAX_PREFIX_LENGTH} ASCII "
            "letters, digits and underscores"
        )
    builder = select_builder(model)
    model = _select_target(model, target, builder.HOLDS_ALL_TARGETS)
    if groups := (physics := model.pipeline.physics).groups:
        common = replace(model.pipeline, physics=replace(physics, groups=None))
        relation = "starting from" if common.state_filter else "with"
        return (
            f"{export(replace(model, pipeline=common), path, name, exact)}\nThe file treats each "
            f"group as a new one, {relation} the common value of {', '.join(groups.names)}."
        )
    if (row_filter := model.pipeline.row_filter) and not _can_check_condition(model, suffix):
        unfiltered = replace(model, pipeline=replace(model.pipeline, row_filter=None))
        return (
            f"{export(unfiltered, path, name, exact)}\nThe file does not check data.where; use it "
            f"only where {row_filter.condition.text}."
        )
    if not has_implicit_equations(physics.mechanism.describe()):
        return _write_file(model, path, builder, name, exact)
    from hybridml.physics.expressions.terms import calibrate_newton_steps

    with calibrate_newton_steps(lambda: builder.predict_examples(model)) as step_count:
        return (
            f"{_write_file(model, path, builder, name, exact)}\n"
            f"It takes {step_count} Newton steps, and has no value for a row that needs more."
        )


def _select_target(model: "HybridModel", target: str | None, holds_all: bool) -> "HybridModel":
    pipeline = model.pipeline
    names = [head.name for head in pipeline.heads]
    if holds_all or len(names) == 1:
        if target is not None:
            raise InputError(
                f"target={target} applies only to a formula with several targets and no filter"
            )
        return model
    if target not in names:
        raise InputError(f"a file holds one target; set target to one of {', '.join(names)}")
    return replace(model, pipeline=pipeline.select_target(names.index(str(target))))


def _write_file(
    model: "HybridModel", path: Path, builder: ModuleType, name: str | None, exact: bool
) -> str:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        description = builder.build_tensor_model(model)  # a refusal need not wait for the import
        from hybridml.exporters.onnx.file import export_onnx

        return export_onnx(description, path)
    from hybridml.exporters.printed import export_printed

    writers = SENSOR_WRITERS if model.pipeline.history else PRINTED
    if suffix not in writers:
        raise InputError(f"a {suffix} file holds no history; export this model as .py, .c or .fmu")
    writer = import_module(f"{__package__}.{writers[suffix]}")
    return export_printed(model, path, builder, writer, name, exact)


def _can_check_condition(model: "HybridModel", suffix: str) -> bool:
    """A file with state checks any `data.where`, and another only one of its numeric inputs."""
    pipeline, row_filter = model.pipeline, model.pipeline.row_filter
    if pipeline.history:
        return suffix in SENSOR_WRITERS
    if row_filter is None or pipeline.physics.mechanism.is_python:
        return False
    return {*row_filter.condition.inputs.columns} <= {*pipeline.inputs.numeric}


def select_builder(model: "HybridModel") -> ModuleType:
    """The module whose `build_export_model` and `build_tensor_model` describe this model."""
    stages = {stage.tag for stage in model.pipeline.stages.values()}
    name = next(name for tag, name in BUILDERS.items() if tag in stages)
    return import_module(f"{__package__}.{name}")
