"""A model with state as a Python module that needs only NumPy, with its step functions' source."""

import inspect
import runpy
import textwrap
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hybridml.data.timestamps import is_in_repeated_hour
from hybridml.exporters.description import ExportModel, format_comment
from hybridml.exporters.languages.definitions import collect_definitions, get_fields, select_graphs
from hybridml.exporters.languages.python import Python
from hybridml.graph.nodes import Node
from hybridml.kernels.online.arrays import grow_full_rings
from hybridml.progress import show_progress

CHECKED_BY = "Python"
LOGICAL = {"and": "({} and {})", "or": "({} or {})", "not": "(not {})"}
IMPORTS = """\
from __future__ import annotations

import contextlib
import json
import os
import tempfile
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import numpy as np
from numpy import inf, nan
"""


class ScalarPython(Python):
    """For one row, and no symbolic variable."""

    templates = Python.templates | LOGICAL

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        value = text if node.size == 1 else f"[{text} for i in range({node.size})]"
        return [f"{self.names[node]} = {value}"]

    def format_procedure(self, name: str, results: dict[str, Node]) -> str:
        """A function that fills an array with the results."""
        lines, values = self.format_body(results)
        lines += [f"outputs[{k}] = {value}" for k, value in enumerate(values.values())]
        body = "".join(f"    {line}\n" for line in lines or ["pass"])
        return f"def {name}(x, outputs, m=_Scalars(None)):\n{body}"


def write_file(model: ExportModel, path: Path) -> None:
    sensor, printer, call = model.get_sensor(), ScalarPython(), model.get_sensor().measurement
    interface = (files(__package__) / "sensor.py.txt").read_text(encoding="utf-8")
    roots: list[Any] = [*sensor.functions, grow_full_rings, is_in_repeated_hour]
    definitions = collect_definitions(roots, sensor.definitions)
    graphs = select_graphs(definitions)
    constants = {
        # Each input's column, the code of each of its labels, and that of any other label.
        "INPUTS": [(x.column or x.name, dict(x.codes), x.unseen_code) for x in model.inputs],
        "OPTIONAL_COLUMNS": [x.column or x.name for x in model.inputs if x.is_optional],
        "TARGETS": dict(sensor.targets),
        "START_INPUTS": list(sensor.start_inputs) if call else [],
        "FEEDBACK": call and call.stage,
        "GROUP": sensor.timeline.group,
        "TIME_COLUMN": sensor.timeline.time,
        "TIME_KIND": sensor.timeline.kind,
        "NOTES": dict(sensor.notes),
        "MODEL_HASH": sensor.model_hash,
    } | {k: x for k, x in definitions.items() if not (callable(x) or k in graphs)}
    functions = [
        inspect.getsource(value)
        for name, value in definitions.items()
        if callable(value) and f"def {name}(" not in interface  # which has it as one NumPy call
    ]
    functions += [printer.format_procedure(name, graph) for name, graph in graphs.items()]
    if call:
        signature = "_add_measurement(parameters, state, target, value, time, known_at)"
        functions.append(f"def {signature}:\n    return {call.format_call({})}\n")
    steps = ""
    for name, step in sensor.steps.items():
        fields = _format_fields(
            "SimpleNamespace", get_fields(step.parameters) if step.parameters else {}
        )
        steps += f"    {name!r}: ({step.function.__name__}, {fields}),\n"
    states = "".join(
        f"    {name!r}: {_format_fields('dict', x)},\n" for name, x in sensor.states.items()
    )
    parts = [
        # Python would take a name such as 'coding: x' in the first two lines for an encoding.
        "# This file needs only NumPy. Create a Stream, and call its predict and measure.\n#",
        format_comment(model.format_header(1, encoded=False), "# ", 96) + "\n",
        IMPORTS,
        *(f"{name} = {_format_value(value)}" for name, value in constants.items()),
        "\n",
        *(f"{text}\n" for text in (interface, *functions)),
        printer.format_function("_compute_row", model.results) + "\n",
        f"def _create_state():\n    return {{\n{textwrap.indent(states, '    ')}    }}\n\n",
        f"STEPS = {{\n{steps}}}",
        *printer.format_tables(),
    ]
    path.write_text("\n".join(parts), encoding="utf-8")


def _format_value(value: Any) -> str:
    """Floats are NumPy's, whose division by zero raises no error."""
    if not isinstance(value, np.ndarray):
        return f"np.float64({float(value)!r})" if isinstance(value, float) else repr(value)
    return (
        f"np.array({value.tolist()!r})"
        if value.any()
        else f"np.zeros({value.shape}, np.{value.dtype})"
    )


def _format_fields(constructor: str, fields: dict[str, Any]) -> str:
    lines = []
    for name, value in fields.items():
        text = _format_value(value)
        indents = {"initial_indent": " " * 8, "subsequent_indent": " " * 12}
        lines.append(textwrap.fill(f"{name}={text},", 96, break_on_hyphens=False, **indents))  # type: ignore[arg-type]
    return "\n".join([f"{constructor}(", *lines, "    )"])


def run_file(model: ExportModel, path: Path) -> pd.DataFrame:
    sensor, stream = model.get_sensor(), runpy.run_path(str(path))["Stream"]()
    timeline, inputs = sensor.timeline, model.reference.inputs
    times, targets = timeline.format_times(sensor.events[:, 0]), list(sensor.targets)
    outputs: list[dict[str, Any]] = []
    with show_progress("check", get_count=lambda: len(outputs), total=len(inputs), unit="rows"):
        for index, cells in enumerate(inputs.itertuples(index=False)):
            row = {timeline.group: 1, timeline.time: times[index]}
            row |= dict(zip(inputs, cells, strict=True))
            for target, (value, *moments) in sensor.list_measurements(index):
                sampled, known_at = timeline.format_times(np.array(moments))
                stream.measure(value, sampled, row[timeline.group], targets[target], known_at)
            outputs.append(stream.predict(row))
    return pd.DataFrame(outputs)
