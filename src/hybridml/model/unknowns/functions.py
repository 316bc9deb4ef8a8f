"""What a `learn(...)` stands for: a small network that fades outside the data.

    learn(x) = size · gate(x) · (b + Σₖ vₖ · s(bₖ + wₖ · z(x))),    s(a) = (a + √(1 + a²) − 1) / 2

s is a smooth ramp, which suits the limits and thresholds that equations tend to leave out.
The scaling z and the gate are written as trees, so that torch and the compiled solver share them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.parts import Part
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Learn, Node, Number, make_call, rewrite_tree
from hybridml.physics.solver.compiler import count_network_weights
from hybridml.physics.solver.program import Program


class Argument(Part, tag="learn_argument"):
    """The scaling of one argument, and its range in training."""

    centre: float
    half_range: float
    floor: float | None  # the argument is taken as a logarithm, from this value up
    low: float
    high: float
    direction: int = 0  # 1 or −1 if the `learn` must rise or fall with it
    clamped: bool = False  # outside the data the `learn` is constant in it, and does not fade

    @classmethod
    def fit(cls, values: np.ndarray, may_be_logarithmic: bool) -> "Argument":
        """The values that it takes in the data are mapped to [−1, 1]."""
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        floor = None
        if may_be_logarithmic and 0 < low < high / 30:
            # Take the scale on which the median is nearer the middle of the range.
            median = np.median(values)
            positions = (median - low) / (high - low), np.log(median / low) / np.log(high / low)
            floor = low * 1e-6 if sum(positions) <= 1 else None
        a, b = np.log([low, high]).tolist() if floor else (low, high)
        return cls((a + b) / 2, (b - a) / 2 or abs(a) or 1.0, floor, low, high)

    def with_range(self, values: np.ndarray) -> "Argument":
        """The same scaling, with the range of `values`."""
        other = Argument.fit(values, may_be_logarithmic=False)
        return replace(self, low=other.low, high=other.high)

    def clamp(self, node: Node, width: float) -> Node:
        """The value, with a slope that falls from 1 to 0 over `width` outside [low, high]."""
        inside = make_call("clip", node, self.low, self.high)
        outside = make_call("clip", make_call("-", node, inside), -width, width)
        factor = make_call("-", 1, make_call("/", make_call("abs", outside), 2 * width))
        return make_call("+", inside, make_call("*", outside, factor))

    @property
    def fades(self) -> bool:
        """Whether the `learn` fades as this argument leaves the data."""
        return not (self.direction or self.clamped)

    @property
    def clamp_width(self) -> float:
        """A positive argument stays positive when it is clamped over this width."""
        width = 2 * RANGE_TOLERANCE * (self.high - self.low or 1)
        return min(width, self.low) if self.low > 0 else width

    def scale(self, node: Node) -> Node:
        node = make_call("log", make_call("max", node, self.floor)) if self.floor else node
        return make_call("*", make_call("-", node, self.centre), 1 / self.half_range)

    def build_excess(self, node: Node) -> Node:
        """How far the value lies outside the data, in ranges of the data; negative inside."""
        ends = np.array([self.low, self.high])
        ends = np.log(ends.clip(self.floor)) if self.floor else ends
        low, high = ((ends - self.centre) / self.half_range).tolist()
        value = self.scale(node)
        beyond = make_call("max", make_call("-", low, value), make_call("-", value, high))
        return make_call("*", beyond, 1 / max(high - low, 0.1))


class Unknown(Part, tag="unknown"):
    """One `learn`, without its weights. It fades over `fade` ranges, from `reach` past the data."""

    arguments: list[Argument]
    size: float
    units: int
    reach: float = 0.0
    fade: float | None = None
    # The regions within the ranges that have no data. Each is a list of affine functions of the
    # scaled arguments (the intercept, then the slopes), whose minimum is the depth in ranges.
    holes: list[list[list[float]]] = field(default_factory=list, kw_only=True)
    hole_reach: float = field(default=0.0, kw_only=True)  # the depth at which the fade starts

    @property
    def weights(self) -> int:
        """The number of weights of its network."""
        return count_network_weights(len(self.arguments), self.units)

    def build_excess(self, learn: Learn) -> list[Node]:
        return list(map(Argument.build_excess, self.arguments, learn.arguments))

    def build_hole_depth(self, learn: Learn) -> Node:
        """The depth in the deepest of `holes`, in ranges; negative outside all of them."""
        depths = (_fold("min", faces) for faces in self._build_hole_faces(learn))
        return _fold("max", depths)

    def _build_hole_faces(self, learn: Learn) -> list[list[Node]]:
        scaled = list(map(Argument.scale, self.arguments, learn.arguments))

        def build_face(face: list[float]) -> Node:
            products = (
                make_call("*", x, slope) for x, slope in zip(scaled, face[1:], strict=True) if slope
            )
            return _fold("+", [Number(face[0]), *products])

        return [list(map(build_face, hole)) for hole in self.holes]

    def build_gate(self, learn: Learn) -> Node:
        """1 within `reach` of the data, and 1/e at `reach + fade`, in the free arguments."""
        pairs = zip(self.arguments, self.build_excess(learn), strict=True)
        excess = [node for argument, node in pairs if argument.fades]
        if self.fade is None or not excess:
            return Number(1.0)
        weights, decay_rate = [], -1 / self.fade**2

        def build_weight(distances: list[Node], reach: float) -> Node:
            beyond = (make_call("max", make_call("-", node, reach), 0) for node in distances)
            return make_call(
                "exp",
                make_call("*", _fold("+", (make_call("*", x, x) for x in beyond)), decay_rate),
            )

        for faces in self._build_hole_faces(learn):  # a product is smooth, unlike their minimum
            faded = _fold(
                "*", (make_call("-", 1, build_weight([face], self.hole_reach)) for face in faces)
            )
            weights.append(make_call("-", 1, faded))
        return _fold("*", [build_weight(excess, self.reach), *weights])

    def expand(self, learn: Learn) -> Node:
        """The call as a tree, in which the `learn` that is left stands for the bare network."""
        pairs = zip(self.arguments, learn.arguments, strict=True)
        nodes = (a.scale(a.clamp(x, a.clamp_width) if a.clamped else x) for a, x in pairs)
        network = replace(learn, arguments=tuple(nodes))
        value = make_call("*", network, self.size)
        return value if self.fade is None else make_call("*", value, self.build_gate(learn))


def _fold(function: str, nodes: Iterable[Node]) -> Node:
    """Apply a binary function from left to right."""
    return reduce(partial(make_call, function), nodes)


def expand(node: Node, unknowns: Sequence[Unknown]) -> Node:
    """The tree with each `learn` scaled and gated. With no unknowns, each is zero."""

    def expand_learn(part: Node) -> Node:
        if not isinstance(part, Learn):
            return part
        return unknowns[part.index].expand(part) if len(unknowns) else Number(0.0)

    return rewrite_tree(node, expand_learn)


def compile_system(
    system: System,
    outputs: Sequence[Node],
    constants: Sequence[str],
    inputs: Sequence[str],
    unknowns: Sequence[Unknown],
) -> Program:
    terms = {name: expand(term, unknowns) for name, term in system.terms.items()}
    outputs, units = [expand(n, unknowns) for n in outputs], [u.units for u in unknowns]
    return Program(replace(system, terms=terms), outputs, constants, inputs, units)


def apply_network(weights: Tensor, arguments: list[Tensor]) -> Tensor:
    """Weights (members, size) and arguments that broadcast to (members, rows) → (members, rows)."""
    units = weights[:, 1:].reshape(len(weights), 1, -1, 2 + len(arguments))
    drive = units[..., 1] + sum(units[..., 2 + j] * z[..., None] for j, z in enumerate(arguments))
    ramps = (drive + torch.sqrt(1 + drive * drive) - 1) / 2
    return weights[:, :1] + (units[..., 0] * ramps).sum(-1)
