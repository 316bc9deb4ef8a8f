"""Compiles exported source, and calls it."""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.exporters.description import ExportModel


def find_tool(*names: str) -> str | None:
    return next(filter(None, map(shutil.which, names)), None)


def find_zig() -> list[str] | None:
    """The command of the C compiler in the `ziglang` package, which can cross-compile."""
    return [sys.executable, "-m", "ziglang", "cc"] if find_spec("ziglang") else None


def find_c_compiler() -> list[str] | None:
    """The command of a C compiler for this system."""
    compiler = find_tool("gcc", "cc", "clang", *(["cl"] if sys.platform == "win32" else []))
    return [compiler] if compiler else find_zig()


def run_tool(command: Sequence[str | Path], working_directory: Path | None = None) -> None:
    process = subprocess.run(
        command,
        cwd=working_directory,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if process.returncode:
        raise InputError(
            f"{Path(command[0]).name} failed on the export, so no file was written: "
            f"{(process.stderr.strip() or process.stdout.strip())[:300]}"
        )


def build_library(
    compiler: Sequence[str], source: Path, library: Path, macros: Sequence[str] = ()
) -> Path:
    """Compile one source file to a shared library, which is for Windows if its suffix is .dll."""
    definitions = [f"-D{macro}" for macro in macros]
    if Path(compiler[0]).stem.lower() == "cl":
        arguments = ["/nologo", "/utf-8", "/O1", "/LD", str(source), f"/Fe{library}"]
    else:
        arguments = ["-O1", "-shared", "-o", str(library), str(source)]
        arguments += ["-std=c99"] * (source.suffix == ".c")
        arguments += [] if library.suffix == ".dll" else ["-fPIC", "-lm"]
    run_tool([*compiler, *definitions, *arguments], source.parent)
    return library


def get_library_suffix() -> str:
    return {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def load_source(compiler: Sequence[str], source: Path, symbols: Sequence[str]) -> list[Any]:
    """Compile a source file, and return these functions of it."""
    library = source.with_suffix(get_library_suffix())
    if Path(compiler[0]).stem.lower() == "cl":  # it exports only the symbols that are named
        lines = [f'#pragma comment(linker, "/export:{symbol}")' for symbol in symbols]
        text, source = (
            "\n".join([*lines, f'#include "{source.name}"\n']),
            source.with_name("check.c"),
        )
        source.write_text(text, encoding="utf-8")
    handle = ctypes.CDLL(str(build_library(compiler, source, library)))
    return [handle[symbol] for symbol in symbols]


def run_function(function: Any, model: ExportModel) -> pd.DataFrame:
    """The results of `void function(const double *inputs, double *outputs)` on the reference."""
    function.restype, function.argtypes = None, [np.ctypeslib.ndpointer(float, flags="C")] * 2
    inputs = model.encode_inputs(model.reference.inputs)
    outputs = np.zeros((len(inputs), len(model.results)))
    for row, results in zip(inputs, outputs, strict=True):
        function(row, results)
    return pd.DataFrame(outputs, columns=list(model.results))
