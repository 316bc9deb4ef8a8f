"""How the physics and the learned part make a prediction, in float64 and the user's units."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import torch
from torch import Tensor

from hybridml.data.scaling import Residual, Scaler
from hybridml.model.capabilities import ALL_CAPABILITIES, Capabilities
from hybridml.model.predictors import Predictor
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values


def append_mechanism(features: Tensor, mechanism: Tensor) -> Tensor:
    return torch.cat([features.T, mechanism[None]]).T


class Coupling(Part):
    """The base class of couplings."""

    @property
    def capabilities(self) -> Capabilities:
        """What all the predictors inside it can do."""
        predictors = (part for part in self.modules() if isinstance(part, Predictor))
        return reduce(and_, (predictor.capabilities for predictor in predictors), ALL_CAPABILITIES)

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        """Features (rows, n), the mechanism (rows,) and the columns by name → (members, rows)."""
        raise NotImplementedError

    def compute_attentions(self, features: Tensor, mechanism: Tensor) -> list[Tensor]:
        """The attention weights (members, n, rows) of each block that has any."""
        return []


class Corrector(Coupling, tag="corrector"):
    """f + g, or f · exp g, where g is one predictor between its scalers."""

    scaler: Scaler
    reads_mechanism: bool  # as one more feature
    predictor: Predictor
    residual: Residual
    kept: Tensor | None  # the members to use, if some failed to train
    # Under constraints the predictor rises with the mechanism, and this much of its scaled value
    # is taken off again. The prediction can then be flatter than the mechanism, but never reversed.
    discount: float = 0.0

    def scale_inputs(self, features: Tensor, mechanism: Tensor) -> Tensor:
        return self.scaler(
            append_mechanism(features, mechanism) if self.reads_mechanism else features
        )

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        x = self.scale_inputs(features, mechanism)
        scaled = (
            self.predictor(x) - self.discount * x[:, -1] if self.discount else self.predictor(x)
        )
        return self.residual(scaled if self.kept is None else scaled[self.kept], mechanism)

    def compute_attentions(self, features: Tensor, mechanism: Tensor) -> list[Tensor]:
        return self.predictor.compute_attentions(self.scale_inputs(features, mechanism))


class Blend(Coupling, tag="blend"):
    """A weighted mean of couplings, as one member. The bare mechanism has the remaining weight."""

    correctors: Sequence[Coupling]
    weights: Tensor
    constant: Tensor  # stands in for an absent mechanism

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        prediction = (1 - self.weights.sum()) * (mechanism + self.constant)
        for weight, corrector in zip(self.weights, self.correctors, strict=True):
            prediction = prediction + weight * corrector(features, mechanism, values).mean(0)
        return prediction[None]


class WithoutMechanism(Coupling, tag="without_mechanism"):
    """A coupling that was fitted as if there were no mechanism."""

    coupling: Coupling

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        return self.coupling(features, torch.zeros_like(mechanism), values)
