"""A correction in closed form, evaluated from the same text that is printed."""

from collections.abc import Sequence
from dataclasses import field

import torch
from torch import Tensor

from hybridml.data.scaling import Scaler
from hybridml.model.coupling import Coupling, append_mechanism
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.mechanisms.formula import Formula


def append_terms(features: Tensor, terms: Sequence[Formula], values: Values) -> Tensor:
    """(rows, n) → (rows, n + terms). A term of an inactive branch may be NaN, and is then 0."""
    columns = [x.where(~x.isnan(), 0.0)[None] for x in (term(values) for term in terms)]
    return torch.cat([features.T, *columns]).T


class Equation(Coupling, tag="equation"):
    """f + g, or f · exp g, where g is `text`. The inputs of g are clamped to `limits`."""

    text: str
    symbols: list[str]  # of the features, then of `terms`, and then of the mechanism
    ratio: bool
    has_mechanism: bool
    origins: Tensor  # (n + 1,): a logarithm in `text` is of (input − origin)
    limits: Scaler  # clamps (input − origin)
    terms: Sequence[Formula] = field(default_factory=list)  # named terms of the mechanism

    def __post_init__(self) -> None:
        self.expression = Expression(self.text)

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        limits, features = self.limits, append_terms(features, self.terms, values)
        x = limits(append_mechanism(features, mechanism) - self.origins)
        x = x * limits.spread + limits.centre
        if limits.logged is not None:
            x = x.where(~limits.logged, x.where(limits.logged, 0).exp())
        g = self.expression(dict(zip(self.symbols, (x + self.origins).unbind(1), strict=True)))
        base = mechanism if self.has_mechanism else mechanism + float(self.ratio)
        return (base * g.exp() if self.ratio else base + g)[None]
