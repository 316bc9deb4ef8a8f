"""A model with state in C99, whose state is a struct that the caller owns."""

import ctypes
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import pandas as pd

from hybridml.exporters.compilers import find_c_compiler, load_source
from hybridml.exporters.description import ExportModel
from hybridml.exporters.languages.c import DEFAULT_PREFIX, C, format_block_comment
from hybridml.exporters.languages.definitions import collect_definitions, get_fields, select_graphs
from hybridml.exporters.languages.translator import (
    Translator,
    format_literal,
    get_c_type,
    wrap_initializer,
)

CHECKED_BY = "a C compiler"


def format_source(model: ExportModel, prefix: str) -> str:
    """The declarations, and unless a macro omits them, the definitions."""
    sensor, macro = model.get_sensor(), prefix.upper()
    structs: dict[type, tuple[str, Any]] = {}
    state_types, state_fields, parameters, initialization = [], [], [], list[str]()
    for name, step in sensor.steps.items():
        state, type_name = step.bind_state(sensor.states[name]), f"{prefix}_{name}_state"
        structs[type(state)] = type_name, state
        capacities = {ring: f"{macro}_{ring.upper()}_ROWS" for ring in sensor.capacities}
        state_types.append(f"typedef {_format_struct(state, capacities)} {type_name};")
        state_fields.append(f"    {type_name} {name};")
        initialization += _format_initialization(name, state)
        if step.parameters:
            structs[type(step.parameters)] = f"const {name}_parameters_type", step.parameters
            values = (
                f"    .{k} = {format_literal(x)}," for k, x in get_fields(step.parameters).items()
            )
            parameters += [
                f"typedef {_format_struct(step.parameters, {})} {name}_parameters_type;\n",
                f"static const {name}_parameters_type {name}_parameters = {{",
                *map(wrap_initializer, values),
                "};\n",
            ]
    measurement = f"{macro}_NO_RECENT_ROW"
    if call := sensor.measurement:
        names = {"parameters": f"&{call.stage}_parameters", "state": f"&state->{call.stage}"}
        measurement = call.format_call(names)
    if sensor.waiting_capacity:
        state_fields += [
            "    size_t waiting_count; /* of the rows before the start values were known */",
            f"    double waiting_rows[{macro}_TRACKED_ROWS][2 + {macro}_TARGETS + {macro}_INPUTS];",
        ]
    fields = {
        "prefix": prefix,
        "PREFIX": macro,
        "model_id": f"0x{sensor.model_hash[:7]}",
        "input_count": len(model.inputs),
        "output_count": len(model.results),
        "capacities": "\n".join(
            "#ifndef {0}\n#define {0} {1}\n#endif".format(capacities[ring], count)
            for ring, count in sensor.capacities.items()
        ),
        "state_types": "\n\n".join(state_types),
        "state_fields": "\n".join(state_fields),
        "initialization": "\n".join(initialization),
        "measurement": measurement,
        "target_count": len(sensor.targets),
        "takes_start_values": int(bool(sensor.waiting_capacity)),
        "start_inputs": ", ".join(map(str, sensor.start_inputs or [-1])),
    }
    header, interface = (
        Template((files(__package__) / name).read_text(encoding="utf-8")).substitute(fields)
        for name in ("sensor.h.txt", "sensor.c.txt")
    )
    definitions = collect_definitions(sensor.functions, sensor.definitions)
    graphs = {f"static void {name}(": graph for name, graph in select_graphs(definitions).items()}
    graphs[f"static void compute_row({prefix}_state *state, "] = model.results
    parts = [
        header,
        f"#ifndef {macro}_DECLARATIONS_ONLY\n\n#include <math.h>\n#include <string.h>\n",
        *parameters,
        Translator(definitions, structs).format_definitions() + "\n",
        C().format_functions(graphs),
        f"\n{interface}\n#endif\n",
    ]
    return "\n".join(parts)


def _format_struct(values: Any, capacities: dict[str, str]) -> str:
    """`capacities` holds the number of slots of each ring buffer."""
    lines = []
    for name, value in get_fields(values).items():
        sizes: list[int | str] = [max(size, 1) for size in np.shape(value)]
        if not name.endswith("_ring") and (ring := name.partition("_")[0]) in capacities:
            sizes[0] = capacities[ring]
        c_type = get_c_type(type(values).__annotations__[name]).removeprefix("const ")
        lines.append(f"    {c_type} {name}{''.join(f'[{size}]' for size in sizes)};")
    return "\n".join(["struct {", *lines, "}"])


def _format_initialization(name: str, state: Any) -> Iterator[str]:
    for field, values in state._asdict().items():
        if values.any():
            table = f"{name}_{field}"
            yield wrap_initializer(
                f"    static const double {table}[] = {format_literal(values.ravel())};"
            )
            yield f"    memcpy(state->{name}.{field}, {table}, sizeof {table});"


def write_file(model: ExportModel, path: Path) -> list[str]:
    prefix, sensor = model.prefix or DEFAULT_PREFIX, model.get_sensor()
    usage = [
        "",
        f"Call {prefix}_initialize once for each group's state, {prefix}_step for each row, and "
        f"{prefix}_measure for each measurement. Define {prefix.upper()}_DECLARATIONS_ONLY to "
        "include this file as a header. It allocates nothing, and has no global variable.",
        f"The targets of {prefix}_measure_target, from 0: {', '.join(sensor.targets)}.",
        f"The outputs, in this order: {', '.join(model.results)}.",
        *sensor.describe_cost(len(model.inputs)),
    ]
    comment = format_block_comment([*model.format_header(0), *usage])
    path.write_text(f"{comment}\n{format_source(model, prefix)}", encoding="utf-8")
    return sensor.describe_cost(len(model.inputs))


def run_file(model: ExportModel, path: Path) -> pd.DataFrame | None:
    if not (compiler := find_c_compiler()):
        return None
    symbols = [
        f"{model.prefix or DEFAULT_PREFIX}_{x}"
        for x in ("state_size", "initialize", "step", "measure_target")
    ]
    get_size, initialize, step, measure = load_source(compiler, path, symbols)
    state, real = ctypes.create_string_buffer(get_size()), ctypes.c_double
    initialize(state)
    inputs, sensor = model.encode_inputs(model.reference.inputs), model.get_sensor()
    outputs = np.empty((len(inputs), len(model.results)))
    for index, (row, results) in enumerate(zip(inputs, outputs, strict=True)):
        for target, sample in sensor.list_measurements(index):
            measure(state, target, *map(real, sample))
        step(state, real(sensor.events[index, 0]), row.ctypes, results.ctypes)
    return pd.DataFrame(outputs, columns=list(model.results))
