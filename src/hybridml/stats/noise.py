"""Whether the errors of a target are additive, or grow with its value."""

import numpy as np

FLOORS = np.array([3, 1, 0.3, 0.1, 0.03])  # in spreads of a target; above it, noise is relative
MIN_DEVIANCE_GAIN = 10.0  # in −2 log likelihood, for a noise model other than the additive one


def fit_noise_floor(errors: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray, float]:
    """The most likely of `FLOORS` for errors whose standard deviation ∝ hypot(values, floor).

    `values` (rows,) are in spreads of the target. The result also has those standard deviations,
    with a geometric mean of 1, and the gain in −2 log likelihood over additive errors.
    """
    sizes = np.hypot(values, FLOORS[:, None])
    sizes /= np.exp(np.log(sizes).sum(1, keepdims=True) / max(len(errors), 1))
    squares = np.square(errors / sizes).sum(1) + 1e-300
    gain = len(errors) * np.log((np.square(errors).sum() + 1e-300) / squares.min())
    return FLOORS[squares.argmin()], sizes[squares.argmin()], gain
