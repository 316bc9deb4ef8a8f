"""Pairwise linear combinations of the inputs, as extra features for a predictor."""

import torch
from torch import Tensor

from hybridml.model.capabilities import Capabilities
from hybridml.model.predictors import Predictor
from hybridml.parts import Part

# The sum of two cancelling columns is only rounding error. Adding this offset before the cast to
# float32 removes that error, so that no tree splits on it.
PAIR_OFFSET = 10.0


class Pairs(Part, tag="pairs"):
    """Appends x[first] + factor·x[second] for each pair: (rows, n) → (rows, n + pairs).

    Between two logarithms, such a column is the logarithm of a ratio.
    """

    first: Tensor  # (pairs,)
    second: Tensor
    factors: Tensor

    def forward(self, x: Tensor) -> Tensor:
        paired = x.index_select(1, self.first) + self.factors * x.index_select(1, self.second)
        return torch.cat([x, paired + PAIR_OFFSET], 1)


class PairwisePredictor(Predictor, tag="on_pairs"):
    """Applies `predictor` to the inputs and their pairwise combinations."""

    capabilities = Capabilities(smooth=True)

    pairs: Pairs
    predictor: Predictor

    def forward(self, x: Tensor) -> Tensor:
        return self.predictor(self.pairs(x))
