"""Runs torch code on one symbolic row, and records its arithmetic as a graph.

An export thus holds what the model's modules compute, without a second copy of their logic.
A symbolic tensor holds an integer for each item, which names a node and an index in it.
Reshaping, slicing and joining are then torch operations on those integers.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridml.graph.composed import COMPOSED, select_rows
from hybridml.graph.dispatch import (
    Symbolic,
    find_decomposition,
    find_symbolic,
    get_operator_name,
)
from hybridml.graph.nodes import POINTWISE, REDUCTIONS, Graph, Node, StepCall, UnprintableError

MIN_VECTOR_SIZE = 8  # fewer items are written out one by one
ITEM_STRIDE = 1 << 24  # an item's integer is its node's number times this, plus its index

REARRANGING = {
    *("view", "_unsafe_view", "reshape", "expand", "permute", "transpose", "t", "squeeze"),
    *("unsqueeze", "slice", "select", "split", "split_with_sizes", "unbind", "alias", "detach"),
    *("clone", "repeat", "flip", "index", "index_select", "gather", "broadcast_in_dim"),
}
SYNONYMS = {
    **{"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"},
    **{f"{kind}_{name}": name for kind in ("bitwise", "logical") for name in ("and", "or", "not")},
}


def trace_graph(
    function: Callable[[list[Tensor]], Mapping[str, Tensor]], levels: Sequence[int]
) -> dict[str, Node]:
    """The graph of each result of a row-wise function of columns, all of shape (rows,).

    `levels` gives each column's count of labels, or 0 for a numeric one.
    """
    tracer = Tracer()
    columns = [tracer.create_input(index, count) for index, count in enumerate(levels)]
    try:
        with torch.no_grad():
            results = function(columns)
    except (RuntimeError, TypeError, ValueError) as error:  # a user's network can do anything
        raise UnprintableError(str(error)) from error
    return {name: tracer.get_nodes(result)[0] for name, result in results.items()}


def trace_call(call: StepCall, inputs: Tensor) -> Tensor:
    """Record a step function's call on symbolic float64 `inputs` (1, inputs)."""
    assert isinstance(inputs, Symbolic)
    return inputs.handler(call, [inputs], {})


class Tracer:
    def __init__(self) -> None:
        self.graph = Graph()
        self._nodes: list[Node] = []
        self._node_ids: dict[Node, int] = {}

    def create_input(self, index: int, levels: int) -> Tensor:
        """An input. A category's code is `levels` for an unlisted number, and one more for NaN."""
        graph, node = self.graph, self.graph.create_node("input", value=index)
        if levels:
            is_listed = graph.fold("or", (graph.apply("eq", node, k) for k in range(levels)))
            code = graph.apply("where", is_listed, node, levels)
            node = graph.apply("where", graph.apply("isnan", node), levels + 1, code)
        return self._create_tensor(
            [self._encode_items(node, 1)], (1,), torch.long if levels else torch.float64
        )

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(func, StepCall):
            count, inputs = func.step.output_count, self.get_nodes(args[0])
            # A node of size 1 would be a scalar.
            node = self.graph.create_node("call", *inputs, value=func, size=max(count, 2))
            return self._create_tensor([self._encode_items(node, count)], (1, count), torch.float64)
        name = get_operator_name(func)
        if name.endswith("_"):  # in place, which views of the tensor must see too
            if not isinstance(args[0], Symbolic):
                raise UnprintableError(name)
            result = (
                args[1] if name == "copy_" else getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            )
            args[0].items.copy_(self._cast(result, args[0].dtype).items)
            return args[0]
        if name in REARRANGING:
            return self._rearrange(func, name, args, kwargs)
        if name in ("cat", "stack"):
            dtype = _promote_types(args[0])
            parts = [self._cast(part, dtype).items for part in args[0]]
            return Symbolic(func(parts, *args[1:], **kwargs), dtype, self.dispatch)
        if name in ("_to_copy", "convert_element_type"):
            return self._cast(args[0], kwargs.get("dtype", [args[0].dtype, *args[1:]][-1])).clone()
        if name.endswith("_like") or name.startswith("new_"):
            zeros = torch.zeros(args[0].shape, dtype=args[0].dtype)
            return self._as_symbolic(func(zeros, *args[1:], **kwargs))
        if name in ("mm", "bmm"):
            return self._matmul(*args)
        if name in ("max", "min") and len(args) == 1:
            return self._reduce("maximum" if name == "max" else "minimum", *args)
        if reduction := {"sum": "sum", "amin": "minimum", "amax": "maximum"}.get(name):
            return self._reduce(reduction, *args, **kwargs)
        if name in COMPOSED:
            return COMPOSED[name](*args, **kwargs)
        operation = SYNONYMS.get(name, name)
        plain = not any(kwargs.values()) and (operation not in ("max", "min") or name in SYNONYMS)
        if operation in POINTWISE and plain:
            return self._apply_pointwise(operation, args)
        if decomposition := find_decomposition(func):
            return decomposition(*args, **kwargs)
        raise UnprintableError(name)

    def get_nodes(self, tensor: Tensor) -> list[Node]:
        return [self._get_node(item) for item in self._as_symbolic(tensor).items.flatten().tolist()]

    def _get_node(self, item: int) -> Node:
        return self.graph.create_element(self._nodes[item // ITEM_STRIDE], item % ITEM_STRIDE)

    def _encode_items(self, node: Node, count: int) -> np.ndarray:
        """The integers that name a vector's items, or one number `count` times."""
        if node.operation == "table":
            return np.concatenate(
                [self._encode_items(self.graph.create_constant(x), 1) for x in node.value]
            )
        if node not in self._node_ids:
            self._node_ids[node] = len(self._nodes)
            self._nodes.append(node)
        return self._node_ids[node] * ITEM_STRIDE + np.arange(count) * (node.size > 1)

    def _create_tensor(
        self, segments: list[np.ndarray], shape: Sequence[int], dtype: torch.dtype
    ) -> Symbolic:
        items = np.concatenate([np.empty(0, np.int64), *segments])
        return Symbolic(torch.from_numpy(items).view(tuple(shape)), dtype, self.dispatch)

    def _as_symbolic(self, tensor: Tensor) -> Symbolic:
        if isinstance(tensor, Symbolic):
            return tensor
        segments = [
            self._encode_items(self.graph.create_constant(x), 1) for x in tensor.flatten().tolist()
        ]
        return self._create_tensor(segments, tensor.shape, tensor.dtype)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        """A graph is float64 throughout, so only a change to or from booleans creates nodes."""
        if tensor.is_floating_point() and dtype in (torch.long, torch.int):
            raise UnprintableError("rounding to a whole number")
        if (tensor.dtype == torch.bool) != (dtype == torch.bool):
            tensor = tensor != 0 if dtype == torch.bool else torch.where(tensor, 1.0, 0.0)
        return Symbolic(self._as_symbolic(tensor).items, dtype, self.dispatch)

    def _rearrange(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        source, *rest = args
        if name == "index_select" and not isinstance(source, Symbolic) and rest[0] == 0:
            return select_rows(source.reshape(len(source), -1), rest[1]).view(-1, *source.shape[1:])
        if find_symbolic(rest):
            raise UnprintableError("an index that depends on the row")
        rearranged = func(source.items, *rest, **kwargs)
        if isinstance(rearranged, Tensor):
            return Symbolic(rearranged, source.dtype, self.dispatch)
        return [Symbolic(items, source.dtype, self.dispatch) for items in rearranged]

    def _split_segments(self, columns: Sequence[np.ndarray]) -> Iterator[tuple[int, list[Node]]]:
        """Split operands of equal length into segments, with each operand's node on each.

        An operand holds items' integers, or else constant values as floats.
        """
        symbolic = [column for column in columns if column.dtype.kind == "i"]
        node_ids = np.stack(symbolic) // ITEM_STRIDE
        starts = (np.diff(node_ids) != 0).any(0) | (np.diff(np.stack(symbolic)) < 0).any(0)
        for start, end in pairwise([0, *(np.flatnonzero(starts) + 1), len(columns[0])]):
            parts = [column[start:end] for column in columns]
            vectors = (
                [self._find_segment_node(part) for part in parts]
                if end - start >= MIN_VECTOR_SIZE
                else [None]
            )
            if all(vectors):
                yield end - start, vectors  # type: ignore[misc]
                continue
            for row in zip(*(part.tolist() for part in parts), strict=True):
                yield (
                    1,
                    [
                        self._get_node(x) if isinstance(x, int) else self.graph.create_constant(x)
                        for x in row
                    ],
                )

    def _find_segment_node(self, part: np.ndarray) -> Node | None:
        """A segment's node, if it is one repeated scalar or one complete vector."""
        if part.dtype.kind == "f":
            return self.graph.create_constant(part)
        if (part == part[0]).all():
            return self._get_node(int(part[0]))
        node = self._nodes[part[0] // ITEM_STRIDE]
        return node if np.array_equal(part, self._encode_items(node, node.size)) else None

    def _apply_pointwise(self, operation: str, operands: Sequence[Any]) -> Tensor:
        dtype = _promote_types(operands[1:] if operation == "where" else operands)
        if operation == "where" and dtype == torch.bool:
            test, yes, no = operands
            return (test & yes) | (~test & no)
        if operation == "div" and not dtype.is_floating_point:
            dtype = torch.float64
        logical = operation in ("and", "or", "not")
        dtypes = [torch.bool if logical else torch.float64] * len(operands)
        dtypes[0] = torch.bool if operation == "where" else dtypes[0]
        arrays = np.broadcast_arrays(*map(self._as_array, operands, dtypes))
        segments = [
            self._encode_items(self.graph.apply(operation, *nodes), count)
            for count, nodes in self._split_segments([array.ravel() for array in arrays])
        ]
        is_boolean = logical or operation in ("lt", "le", "eq", "isnan")
        return self._create_tensor(segments, arrays[0].shape, torch.bool if is_boolean else dtype)

    def _as_array(self, operand: Any, dtype: torch.dtype = torch.float64) -> np.ndarray:
        if isinstance(operand, Symbolic):
            return self._cast(operand, dtype).items.numpy()
        return torch.as_tensor(operand, dtype=torch.float64).detach().numpy()

    def _reduce(
        self, reduction: str, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any
    ) -> Tensor:
        axes = tuple(np.atleast_1d(dim) % x.ndim if dim else range(x.ndim))
        shape = np.zeros(x.shape).sum(axes, keepdims=keepdim).shape
        items = np.moveaxis(self._as_array(x), axes, range(-len(axes), 0))
        segments = []
        for line in items.reshape(math.prod(shape), -1):
            terms = [
                self._reduce_segment(reduction, *segment)
                for segment in self._split_segments([line])
            ]
            total = self.graph.fold(
                REDUCTIONS[reduction][0], terms or [self.graph.create_constant(0)]
            )
            segments.append(self._encode_items(total, 1))
        return self._create_tensor(
            segments, shape, x.dtype if x.is_floating_point() else torch.float64
        )

    def _reduce_segment(self, reduction: str, count: int, nodes: list[Node]) -> Node:
        (node,) = nodes
        if node.size > 1:
            return self.graph.create_node(reduction, node)
        return self.graph.apply("mul", node, count if reduction == "sum" else 1)

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if isinstance(left, Symbolic) and isinstance(right, Symbolic):
            return (left[..., None] * right[..., None, :, :]).sum(-2)
        if isinstance(right, Symbolic):
            return self._matmul(right.mT, left.mT).mT
        items, weights = self._as_array(left), self._as_array(right)
        segments = [
            segment
            for index in np.ndindex(items.shape[:-1])
            for segment in self._multiply_row(items[index], weights[index[:-1]])
        ]
        return self._create_tensor(segments, (*items.shape[:-1], weights.shape[-1]), left.dtype)

    def _multiply_row(self, items: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        """items (n,) times weights (n, m), as one vector if m is large."""
        graph, width = self.graph, weights.shape[1]
        if 1 < width < MIN_VECTOR_SIZE:
            return [self._multiply_row(items, weights[:, [j]])[0] for j in range(width)]
        total, start = graph.create_constant(0), 0
        for count, (node,) in self._split_segments([items]):
            block, start = weights[start : start + count], start + count
            if not block.any():
                continue
            if node.size == 1:
                term = graph.apply("mul", graph.create_constant(block.sum(0)), node)
            elif width == 1:
                term = graph.create_node(
                    "sum", graph.apply("mul", graph.create_constant(block[:, 0]), node)
                )
            else:
                term = graph.create_product(block.T, node)
            total = graph.apply("add", total, term)
        return [self._encode_items(total, width)]


def _promote_types(operands: Sequence[Any]) -> torch.dtype:
    dtypes = [torch.as_tensor(x).dtype for x in operands]
    if floats := [kind for kind in dtypes if kind.is_floating_point]:
        return max(floats, key=lambda kind: kind.itemsize)
    return torch.bool if set(dtypes) == {torch.bool} else torch.long
