"""Converts a torch module of columns to an ONNX graph, with PyTorch's exporter."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from onnxscript import ir, optimizer
from onnxscript import opset18 as op
from torch import Tensor, nn

OPSET = 18


class _RowPadding(nn.Module):
    """Runs a module with one extra row, since onnxruntime's GRU aborts on zero rows."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, columns: list[Tensor]) -> list[Tensor]:
        outputs = self.module([torch.cat([x.new_zeros(1), x]) for x in columns])
        return [output[..., 1:] for output in outputs]


def convert_module(
    module: nn.Module, example: list[Tensor], input_names: list[str], output_names: list[str]
) -> onnx.ModelProto:
    """The graph of a module that takes a list of columns, for any row count."""
    if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
        module = _RowPadding(module)
    aten = torch.ops.aten
    with _suppress_warnings(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            (example,),
            dynamic_shapes=([{0: torch.export.Dim("rows")}] * len(example),),
            opset_version=OPSET,
            custom_translation_table={
                aten.scalar_tensor.default: _create_scalar,
                aten.full_like.default: _create_full_like,
                # onnxruntime has a float64 Cos only from 1.29 on, and none of the other three.
                aten.cos.default: lambda x: op.Sin(op.Add(x, _create_scalar(math.pi / 2, x.dtype))),
                aten.atan.default: _wrap_in_float32(op.Atan),
                aten.asin.default: _wrap_in_float32(op.Asin),
                aten.acos.default: _wrap_in_float32(op.Acos),
            },
            optimize=False,  # its rewrite rules treat x + 1e-9 and x * 1.000001 as x
            verbose=False,
        )
        assert program is not None
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    _rename_values(program.model.graph, input_names, output_names)
    return program.model_proto


def _create_scalar(
    value: Any, dtype: int = TensorProto.FLOAT, layout: str = "", device: str = ""
) -> Any:
    """The default translation rounds a Python float to float32 before it casts to `dtype`."""
    if isinstance(value, float):
        value = op.Constant(value=helper.make_tensor("scalar", TensorProto.DOUBLE, [], [value]))
    return op.Cast(value, to=dtype)


def _create_full_like(x: Any, value: Any, dtype: int = -1, **_options: Any) -> Any:
    return op.Expand(_create_scalar(value, x.dtype if dtype == -1 else dtype), op.Shape(x))


def _wrap_in_float32(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: op.CastLike(operator(op.Cast(x, to=TensorProto.FLOAT)), x)


def _rename_values(graph: ir.Graph, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs and outputs. A leading space keeps other names distinct from columns."""
    for value in list(graph.initializers.values()):
        value.name = f" {value.name}"
    for node in graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
        for value in node.outputs:
            value.name = f" {value.name}"
    graph.metadata_props.clear()
    names = input_names + output_names
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
