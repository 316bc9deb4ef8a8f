"""The fitted form of `model=linear`."""

from torch import Tensor

from hybridml.kernels import CHUNK_ROWS
from hybridml.model.predictors import Predictor


class Linear(Predictor, tag="linear"):
    """intercept + slopes · x."""

    chunk_rows = 4 * CHUNK_ROWS  # it has no large temporaries

    slopes: Tensor  # (n,)
    intercept: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.slopes[:, None]).T + self.intercept
