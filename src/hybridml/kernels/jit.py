"""The numba adapter: compilation options, the disk cache, and every use of numba's internals.

pyproject.toml bounds numba's version for this file. The options minimise compilation time.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core import cgutils as cgutils

Kernel = Callable[..., Any]
_compile: Kernel = numba.njit

# Most kernels allocate nothing, so they are compiled without reference counting.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def jit_entry_point(function: Kernel, **options: Any) -> Kernel:
    """Compile a function that Python calls. It is cached on disk together with its callees."""
    # numba tracks only the file that defines the function, but its name is part of the cache key.
    function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename).parent)}"
    compiled = _compile(function, nogil=True, **OPTIONS | options)
    with suppress(RuntimeError):  # neither the package nor the user's cache directory is writable
        compiled._cache = _RecoveringCache(function)
    return compiled


def jit(function: Kernel) -> Kernel:
    """Compile an entry point that allocates arrays and may reorder sums. NaN still propagates."""
    return jit_entry_point(function, _nrt=True, fastmath={"contract", "reassoc", "nsz"})


def inner(function: Kernel) -> Kernel:
    """Compile a function that only compiled code calls."""
    compiled: Any = _compile(function, no_cpython_wrapper=True, **OPTIONS)
    if get_template := getattr(compiled, "get_call_template", None):
        # By default, each literal argument, such as 0 or True, is a separate compilation.
        compiled.get_call_template = lambda argument_types, keyword_types: get_template(
            tuple(map(numba.types.unliteral, argument_types)), keyword_types
        )
    return compiled


def inline(function: Kernel) -> Kernel:
    """Compile a function that returns array views, which requires inlining without `_nrt`."""
    return _compile(function, inline="always")


@cache
def _hash_sources(directory: Path) -> str:
    sources = sorted({*directory.glob("*.py"), Path(__file__)})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class _ChecksumSerializer(caching.CompileResultCacheImpl):
    """Adds a checksum, because LLVM aborts the process on corrupt object code."""

    def reduce(self, compile_result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(compile_result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, target_context: Any, record: tuple[bytes, bytes]) -> Any:
        checksum, payload = record
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("the checksum of the cached kernel does not match")
        return super().rebuild(target_context, pickle.loads(payload))


class _RecoveringCache(caching.FunctionCache):
    """Treats an unreadable entry as a cache miss, and ignores a failed write."""

    _impl_class = _ChecksumSerializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling corrupt bytes can raise any exception type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(Exception):  # a full disk, or a corrupt index that cannot be replaced
            super().save_overload(signature, compile_result)
