"""Imports a function or class that a setting names. Loading a saved model never calls this."""

import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from hybridml.errors import InputError

FUNCTION_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def import_object(name: str) -> Any:
    """The object called `module:name` or `module.name`."""
    _add_cwd_to_path()
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"cannot import {name}: {type(error).__name__}: {error}") from error


def read_module_source(name: str) -> bytes:
    """The source of the module that defines `name`, for the job's hash."""
    _add_cwd_to_path()
    module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return b""  # `import_object` reports the error
    return Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else b""


def _add_cwd_to_path() -> None:
    # `python -m` does this automatically; the `hybridml` script and a sweep's workers do not.
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)
