"""Calls the compiled kernels, and disables them for the process if one fails to compile."""

import warnings
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_failures: list[str] = []


class CompilationError(RuntimeError):
    """A kernel is unavailable. The caller continues with the portable implementation."""


def supports_kernels(tensor: Tensor) -> bool:
    """Whether `tensor` is float32 on the CPU, and no kernel has failed to compile."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not _failures


def run_kernel(module_name: str, function_name: str, *arguments: Any) -> Any:
    """Call a function of `hybridml.kernels.compiled`, which is compiled on its first call."""
    if not _failures:
        try:
            module = import_module(f"hybridml.kernels.compiled.{module_name}")
            return getattr(module, function_name)(*arguments)
        except Exception as error:  # a running kernel raises nothing, so numba or LLVM failed
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            _failures.append(message := f"the kernel {function_name} failed to compile ({reason})")
            if _failures[0] is message:  # several threads may fail at once
                warnings.warn(f"{message}; using PyTorch, which is slower", stacklevel=2)
    raise CompilationError(_failures[0])
