"""Fitted learners. Each maps scaled float64 features (rows, n) to scaled residuals (members, rows).

A row's result depends on that row alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from hybridml.kernels import CHUNK_ROWS
from hybridml.kernels.bulk import BulkNetwork, Lookup
from hybridml.kernels.dispatch import CompilationError
from hybridml.kernels.search import count_smaller_values, find_leaves
from hybridml.model.capabilities import Capabilities
from hybridml.networks.members import Members
from hybridml.networks.rpcate import RPCATE, Context
from hybridml.parts import Part
from hybridml.stats.matern import compute_matern_kernel

# Below this many (row, weight) pairs, loading the compiled loops takes longer than it saves.
MIN_COMPILED_PRODUCTS = 1e9


class Predictor(Part):
    capabilities: ClassVar[Capabilities] = Capabilities(smooth=True, printable=True)
    sorts_rows: ClassVar[bool] = False  # it reads the training rows in the order of one feature
    chunk_rows: ClassVar[int] = CHUNK_ROWS

    def compute_attentions(self, x: Tensor) -> list[Tensor]:
        """The attention weights (members, n, rows) of each block that has any."""
        return []

    def optimise_for_rows(self, row_count: int) -> "Predictor":
        """The fastest equivalent predictor for `row_count` rows. It may lack gradients."""
        return self


class RowNetwork(Predictor, tag="row_network"):
    network: Members
    members: int

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.float().T.expand(self.members, -1, -1))

    def optimise_for_rows(self, row_count: int) -> Predictor:
        if not _should_compile(self.network, row_count):
            return self
        compiled = cache(partial(BulkNetwork, self.network.forward))
        return _CompiledPredictor(lambda x: compiled(x.shape[1])(x.float()), self.forward)


class ContextNetwork(Predictor, tag="context_network"):
    """RP-CATE. A row takes its context from its position in the training sequence.

    The context is interpolated between the two nearest training values of the sort feature, and
    constant beyond the ends.
    """

    capabilities = Capabilities()
    sorts_rows = True

    network: RPCATE
    sort_feature: int
    knots: Tensor  # (knots,) ascending; at least two
    contexts: Tensor  # (knots, members, channels): all blocks' contexts, side by side
    sizes: list[int]  # the channels of each field of each block's Context

    def forward(self, x: Tensor) -> Tensor:
        return self.network(*self._build_network_inputs(x))

    def optimise_for_rows(self, row_count: int) -> Predictor:
        if not _should_compile(self.network, row_count):
            return self

        def forward_concatenated(inputs: Tensor) -> Tensor:
            psd, *fields = inputs.split([feature_count, *self.sizes], 1)
            return self.network.forward(psd, _group_by_block(fields))

        feature_count = self.network.prediction.layers[0].fan_in
        compiled = BulkNetwork(forward_concatenated, feature_count + sum(self.sizes))
        return _CompiledPredictor(
            lambda x: compiled(x.float(), self._build_lookup(x)), self.forward
        )

    def compute_attentions(self, x: Tensor) -> list[Tensor]:
        traces = self.network.iterate_traces(*self._build_network_inputs(x))
        return [trace.attentions for trace in traces if trace.attentions is not None]

    def _build_network_inputs(self, x: Tensor) -> tuple[Tensor, list[Context]]:
        psd = x.float().T.contiguous().expand(self.contexts.shape[1], -1, -1)
        return psd, _group_by_block(self._build_lookup(x).values().split(self.sizes, 1))

    def _build_lookup(self, x: Tensor) -> Lookup:
        key = x[:, self.sort_feature]
        inner_knots = self.knots[1:-1]
        left = (
            count_smaller_values(inner_knots, key)
            if len(inner_knots)
            else torch.zeros_like(key, dtype=torch.long)
        )
        start, width = self.knots.index_select(0, left), self.knots.diff().index_select(0, left)
        return Lookup(self.contexts, left, ((key - start) / width).clamp(0, 1).float())


def _group_by_block(fields: Sequence[Tensor]) -> list[Context]:
    return [Context(*fields[i : i + 3]) for i in range(0, len(fields), 3)]


def _should_compile(network: Members, row_count: int) -> bool:
    product_count = row_count * sum(weight.numel() for weight in network.parameters())
    return product_count >= MIN_COMPILED_PRODUCTS and network.supports_compilation()


class _CompiledPredictor(Predictor):
    chunk_rows = 4 * CHUNK_ROWS  # the compiled kernels do their own cache blocking

    function: Callable[[Tensor], Tensor]
    fallback: Callable[[Tensor], Tensor]  # no submodule, whose `chunk_rows` would count

    def forward(self, x: Tensor) -> Tensor:
        try:
            return self.function(x)
        except CompilationError:
            return torch.cat([self.fallback(chunk) for chunk in x.split(CHUNK_ROWS)], 1)


def build_windows(x: Tensor, insertion_indices: Tensor, sequence: Tensor, w: int) -> Tensor:
    """Each row's window, (members, w, n, rows): the w − 1 preceding sequence rows, then the row.

    x is (members, n, rows) and `sequence` (members, n, length). `insertion_indices` (members, rows)
    counts the sequence rows with a smaller sort value. Short windows repeat the first sequence row.
    """
    member_count, n, _ = x.shape
    positions = (
        insertion_indices[:, None] + torch.arange(1 - w, 0, device=x.device)[:, None]
    ).clamp(min=0)
    previous_rows = sequence.gather(2, positions.flatten(1)[:, None].expand(member_count, n, -1))
    previous_rows = previous_rows.reshape(member_count, n, w - 1, x.shape[2]).transpose(1, 2)
    return torch.cat([previous_rows, x[:, None]], 1)


class WindowNetwork(Predictor, tag="window_network"):
    """A network over windows of the sorted training rows that end at the row being predicted."""

    capabilities = Capabilities(differentiable=False)  # its window jumps at each training row
    sorts_rows = True

    network: Members
    sort_feature: int
    w: int
    keys: Tensor  # (members, length) ascending
    sequence: Tensor  # (members, n, length)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().T.expand(len(self.keys), -1, -1)
        return self.network(
            build_windows(rows, self._find_insertion_indices(x), self.sequence, self.w)
        )

    def optimise_for_rows(self, row_count: int) -> Predictor:
        if not _should_compile(self.network, row_count * self.w):
            return self

        def run_network(inputs: Tensor) -> Tensor:
            current, *earlier = inputs.chunk(self.w, 1)
            return self.network.forward(torch.stack([*earlier, current], 1))

        # Entry i holds the w − 1 rows before position i. The last entry is never weighted.
        members, features, length = self.sequence.shape
        positions = torch.arange(length + 2).clamp(max=length).expand(members, -1)
        blank = self.sequence.new_zeros(members, features, length + 2)
        windows = build_windows(blank, positions, self.sequence, self.w)
        table = windows[:, :-1].flatten(1, 2).permute(2, 0, 1).contiguous()
        compiled = BulkNetwork(run_network, self.w * features)
        return _CompiledPredictor(
            lambda x: compiled(
                x.float(), Lookup(table, self._find_insertion_indices(x), torch.zeros(len(x)))
            ),
            self.forward,
        )

    def _find_insertion_indices(self, x: Tensor) -> Tensor:
        """How many rows of each member's sequence sort before each row: (members, rows)."""
        return torch.stack(
            [count_smaller_values(keys, x[:, self.sort_feature]) for keys in self.keys]
        )


class GaussianProcess(Predictor, tag="gaussian_process"):
    """A posterior mean: a constant, plus weighted Matérn kernels at training rows."""

    smoothness: int
    lengths: Tensor  # (n,)
    centres: Tensor  # (centres, n), in units of the length scales
    weights: Tensor  # (centres,)
    mean: Tensor

    def forward(self, x: Tensor) -> Tensor:
        kernel = compute_matern_kernel(x / self.lengths, self.centres, self.smoothness)
        return (kernel @ self.weights[:, None]).T + self.mean


class Forest(Predictor, tag="forest"):
    """A linear model plus a sum of decision trees, whose nodes share one set of arrays."""

    capabilities = Capabilities(differentiable=False)

    slopes: Tensor  # (n,)
    intercept: Tensor
    roots: Tensor  # (trees,)
    feature: Tensor  # (nodes,)
    threshold: Tensor
    branches: Tensor  # (nodes, 2); a leaf is its own child
    value: Tensor
    depth: int

    def forward(self, x: Tensor) -> Tensor:
        leaves = find_leaves(
            x.float(), self.roots, self.feature, self.threshold, self.branches, self.depth
        )
        trees = self.value[leaves].double().sum(0, keepdim=True)
        return trees + (x @ self.slopes[:, None]).T + self.intercept


def optimise_predictors(module: nn.Module, row_count: int) -> Any:
    """A shallow copy of `module`, with each predictor optimised for `row_count` rows."""
    if isinstance(module, Predictor):
        return module.optimise_for_rows(row_count)
    if not any(isinstance(part, Predictor) for part in module.modules()):
        return module
    if isinstance(module, nn.ModuleList):
        return [optimise_predictors(item, row_count) for item in module]
    changes = {name: optimise_predictors(x, row_count) for name, x in module.named_children()}
    return replace(cast(Part, module), **changes)
