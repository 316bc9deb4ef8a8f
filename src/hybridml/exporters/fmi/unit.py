"""An FMI 2.0 co-simulation unit: its archive, its binaries, and a simulation that verifies it."""

import ctypes
import io
import platform
import sys
import zipfile
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.exporters.compilers import (
    build_library,
    find_c_compiler,
    find_zig,
    get_library_suffix,
)
from hybridml.exporters.description import ExportModel
from hybridml.exporters.fmi.sources import (
    compute_guid,
    format_description,
    format_source,
    get_identifier,
    get_output_references,
    get_time,
)

CHECKED_BY = "a C compiler"
MACROS = ["FMI2_OVERRIDE_FUNCTION_PREFIX"]  # a shared library exports the names without a prefix
CO_SIMULATION = 1


def write_file(model: ExportModel, path: Path) -> list[str]:
    """Write the archive, and return sentences on its time unit and its binaries."""
    source, identifier = path.with_suffix(".c"), get_identifier(model)
    source.write_text(format_source(model), encoding="utf-8")
    binaries, messages = {}, []
    if time := get_time(model):
        messages.append(f"Time is in {time.unit or f'the unit of the column {time.name!r}'}.")
    messages += model.sensor.describe_cost(len(model.inputs)) if model.sensor else []
    if compiler := find_c_compiler():
        library = path.with_suffix(get_library_suffix())
        binaries[get_platform_directory()] = build_library(compiler, source, library, MACROS)
    if "win64" not in binaries and (zig := find_zig()):
        command, library = [*zig, "-target", "x86_64-windows-gnu", "-s"], path.with_name("w.dll")
        try:
            binaries["win64"] = build_library(command, source, library, MACROS)
        except InputError:
            messages.append("The ziglang package failed to build the win64 binary.")
    elif "win64" not in binaries:
        messages.append("For a win64 binary, run pip install ziglang and export again.")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("modelDescription.xml", format_description(model))
        archive.write(source, f"sources/{identifier}.c")
        for directory, library in binaries.items():
            archive.write(library, f"binaries/{directory}/{identifier}{library.suffix}")
    path.write_bytes(content.getvalue())
    if binaries:
        return [f"It holds its C source and binaries for: {', '.join(binaries)}.", *messages]
    return ["It holds no binary, only C source, which the importing tool must compile.", *messages]


def get_platform_directory() -> str:
    """FMI 2.0.5 reserves names such as linux64 for x86, and uses FMI 3.0's tuples otherwise."""
    system, machine = sys.platform.removesuffix("32"), platform.machine().lower()
    bits = 8 * ctypes.sizeof(ctypes.c_void_p)
    if machine in ("x86_64", "amd64", "x86", "i386", "i686"):
        return f"{system}{bits}"
    architecture = f"aarch{bits}" if machine.startswith(("arm", "aarch")) else machine
    return f"{architecture}-{'windows' if system == 'win' else system}"


def run_file(model: ExportModel, path: Path) -> pd.DataFrame | None:
    """The binary's outputs on the reference rows, each of which holds for one step."""
    if not (library := path.with_suffix(get_library_suffix())).exists():
        return None
    inputs = model.encode_inputs(model.reference.inputs)
    outputs = np.full((len(inputs), len(model.results)), np.nan)
    # Python handles Ctrl-C only between foreign calls, so those run in another thread.
    thread = Thread(target=_simulate, args=(model, library, inputs, outputs), daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)
    return pd.DataFrame(outputs, columns=list(model.results))


def _simulate(model: ExportModel, library: Path, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Fill `outputs` (rows, results)."""
    fmi, real, size = ctypes.CDLL(str(library)), ctypes.c_double, ctypes.c_size_t
    times = model.sensor.events[:, 0] if model.sensor else np.arange(len(inputs))
    if model.sensor:
        inputs = np.hstack([inputs, model.sensor.events[:, 1:]])
    steps = np.diff(times, append=times[-1])
    fmi.fmi2Instantiate.restype = ctypes.c_void_p
    guid = compute_guid(model).encode()
    instance = ctypes.c_void_p(fmi.fmi2Instantiate(b"", CO_SIMULATION, guid, b"", None, 0, 0))
    fmi.fmi2SetupExperiment(instance, 0, real(0), real(times[0]), 0, real(0))
    input_references = np.arange(inputs.shape[1], dtype=np.uintc)
    output_references = np.array(get_output_references(model), np.uintc)
    for index, (row, results) in enumerate(zip(inputs, outputs, strict=True)):
        fmi.fmi2SetReal(instance, input_references.ctypes, size(len(row)), row.ctypes)
        if index == 0:
            fmi.fmi2ExitInitializationMode(instance)
        fmi.fmi2GetReal(instance, output_references.ctypes, size(len(results)), results.ctypes)
        fmi.fmi2DoStep(instance, real(times[index]), real(steps[index]), 1)
    fmi.fmi2FreeInstance(instance)
