"""Noise models: additive or relative errors, and weights estimated from an earlier fit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hybridml.stats.noise import MIN_DEVIANCE_GAIN, fit_noise_floor

MIN_PERSISTENCE, MAX_PERSISTENCE = 0.5, 0.9  # autocorrelations


def transform(values: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values on the scale where the noise is additive, and the derivative of that mapping.

    A floor of inf is the identity, 0 is log |value|, and any other is asinh(value / floor).
    """
    is_additive = np.isinf(floors)
    if is_additive.all():
        return values, np.ones(values.shape)
    relative = np.where(floors == 0, np.log(np.abs(values)), np.arcsinh(values / floors))
    slopes = 1 / np.where(floors == 0, values, np.hypot(values, floors))
    return np.where(is_additive, values, relative), np.where(is_additive, 1, slopes)


@dataclass(frozen=True)
class Noise:
    """Each array is over the cells of an objective.

    Autocorrelated errors come from disturbances, which a learned term would overfit, so only
    their innovations count. Independent errors may grow with the target.
    """

    sizes: np.ndarray  # with a geometric mean of 1 within a target
    previous: np.ndarray  # the preceding cell of the same run and target, or the cell itself
    persistence: np.ndarray  # the autocorrelation, or 0 if it is below MIN_PERSISTENCE

    @classmethod
    def fit(
        cls, errors: np.ndarray, values: np.ndarray, targets: np.ndarray, previous: np.ndarray
    ) -> Self:
        """`errors` and the predicted `values` are in spreads of their target."""
        sizes, persistence = np.ones(len(errors)), np.zeros(len(errors))
        linked = (previous != np.arange(len(errors))) & np.isfinite(errors + errors[previous])
        for target in np.unique(targets):
            cells = (targets == target) & np.isfinite(errors)
            _, sizes[cells], gain = fit_noise_floor(errors[cells], values[cells])
            scaled = errors / sizes
            now, before = scaled[cells & linked], scaled[previous[cells & linked]]
            correlation = now @ before / (np.linalg.norm(now) * np.linalg.norm(before) + 1e-300)
            if correlation > MIN_PERSISTENCE:
                sizes[cells], persistence[cells] = 1, min(correlation, MAX_PERSISTENCE)
            elif gain < MIN_DEVIANCE_GAIN:
                sizes[cells] = 1
        return cls(sizes, previous, persistence)

    def whiten(self, errors: np.ndarray) -> np.ndarray:
        """Errors (cells, k), or their derivatives, as independent errors of equal variance."""
        errors = errors / self.sizes[:, None]
        if not self.persistence.any():
            return errors
        is_first = self.previous == np.arange(len(errors))
        factors = np.where(is_first, 1 - np.sqrt(1 - self.persistence**2), self.persistence)
        return errors - factors[:, None] * errors[self.previous]
