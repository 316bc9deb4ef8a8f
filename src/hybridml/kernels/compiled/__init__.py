"""The networks' numba kernels. Arrays are float32, shaped (channels, rows), for one member.

Each channel is padded to a multiple of the vector length. The padding holds arbitrary values and
zero gradients, so that most loops need no remainder handling.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer]

# These are compiled into the kernels, whose cache key covers only the files of this directory.
Kind = IntEnum(
    "Kind",
    "DENSE SCAN CARRY WAVES MAX MEAN SOFTMAX ACTIVATION PRODUCT SUM MAXIMUM SHIFT LAYER_NORM "
    "WEIGHT_NORM GAUSSIANS CLEAR",
)
# A dense layer supports only the first four.
Activation = IntEnum("Activation", "IDENTITY SIGMOID RELU TANH SILU ELU LEAKY_RELU", start=0)
LAYER_NORM_EPSILON = 1e-5
MIN_CORRELATION_NORM = 1e-4  # a constant column has the correlation 0


class LossConfig(NamedTuple):
    squared: bool  # the squared error instead of smooth L1
    beta: float
    l2: float
    clip: float  # the maximum gradient norm; infinite disables clipping
    correlation_weight: float  # of DINN's correlation term; the error has 1 minus this
