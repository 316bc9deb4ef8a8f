"""Whether a correction beats its baselines by more than chance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from hybridml.data.splits import Folds

ROUNDING_ERROR = 1e-13  # relative to the measurement; a smaller difference is no gain
BOOTSTRAP_DRAWS = 2_000
BOOTSTRAP_UNITS = 2_000
MIN_BOOTSTRAP_UNITS = 5


@dataclass(frozen=True)
class Gain:
    """The drop in MAE, and the half-width of its 95% interval (None from a single cluster)."""

    mean: float
    uncertainty: float | None
    unit: str | None = None
    is_relative: bool = False  # a mean over several targets, in fractions of the baseline's MAE

    @property
    def clear(self) -> bool:
        return self.uncertainty is not None and self.mean > self.uncertainty

    def __str__(self) -> str:
        change, size = f"MAE {'falls' if self.mean >= 0 else 'rises'} by", abs(self.mean)
        if self.is_relative:
            text = f"{change} {size:.0%} on average over the targets"
            if self.uncertainty is None:
                return text
            low, high = size - self.uncertainty, size + self.uncertainty
            return (
                f"{text} (95% interval {low:.0%} to {min(high, 1) if self.mean > 0 else high:.0%})"
            )
        unit = f" {self.unit}" if self.unit else ""
        if self.uncertainty is None:
            return f"{change} {size:.3g}{unit}"
        return f"{change} {size:.3g} ± {self.uncertainty:.2g}{unit} (95%)"


def estimate_gain(
    gains: np.ndarray, clusters: np.ndarray, unit: str | None = None, is_relative: bool = False
) -> Gain:
    """A t interval of the mean of paired `gains`, with a cluster-robust standard error."""
    totals = np.bincount(np.unique(clusters, return_inverse=True)[1], gains - gains.mean())
    count, uncertainty = len(totals), None
    if count > 1:
        error = np.sqrt(count / (count - 1) * (totals**2).sum()) / len(gains)
        uncertainty = float(stdtrit(count - 1, 0.975) * error)
    return Gain(float(gains.mean()), uncertainty, unit, is_relative)


def estimate_paired_gain(
    prediction: np.ndarray, baseline: np.ndarray, truth: np.ndarray, clusters: np.ndarray
) -> Gain:
    """The drop in MAE from `baseline` to `prediction`, over the rows that have both."""
    gains = np.abs(baseline - truth) - np.abs(prediction - truth)
    gains[np.abs(gains) <= ROUNDING_ERROR * np.abs(truth)] = 0
    return estimate_gain(gains[np.isfinite(gains)], clusters[np.isfinite(gains)])


def bootstrap_gain(gains: np.ndarray, units: np.ndarray) -> tuple[float, float] | None:
    """The 95% interval of the mean of paired gains, resampling whole units; None from too few."""
    from scipy.stats import bootstrap

    units = np.unique(units, return_inverse=True)[1] % BOOTSTRAP_UNITS
    totals, sizes = np.bincount(units, gains), np.bincount(units)
    if len(sizes) < MIN_BOOTSTRAP_UNITS:
        return None
    low, high = bootstrap(
        (totals, sizes),
        lambda total, size, axis: total.sum(axis) / size.sum(axis),
        n_resamples=BOOTSTRAP_DRAWS,
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(low), float(high)


@dataclass(frozen=True)
class Refit:
    """The formula with one fitted number. Design formulas are conservative on purpose."""

    is_factor: bool
    value: float

    @classmethod
    def fit(cls, formula: np.ndarray, truth: np.ndarray, is_factor: bool) -> "Refit":
        """The factor or the offset with the least absolute error."""
        if not is_factor:
            return cls(False, float(np.median(truth - formula)))
        if not (rows := formula != 0).any():
            return cls(True, 1.0)
        ratios, weights = truth[rows] / formula[rows], np.abs(formula[rows])
        return cls(True, float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")))

    def __call__(self, formula: np.ndarray) -> np.ndarray:
        return formula * self.value if self.is_factor else formula + self.value

    def __str__(self) -> str:
        sign = "times" if self.is_factor else "plus" if self.value >= 0 else "minus"
        return f"the formula {sign} {self.value if self.is_factor else abs(self.value):.4g}"


def select_refit(
    formula: np.ndarray, out_of_fold: np.ndarray, truth: np.ndarray, folds: Folds | None
) -> tuple[Refit, np.ndarray]:
    """The better of a factor and an offset, and its out-of-fold predictions (NaN without folds).

    `out_of_fold` is the formula with the constants of the fold that scores each row.
    """
    trials = []
    for is_factor in (False, True):
        refit, predicted = Refit.fit(formula, truth, is_factor), np.full(len(truth), np.nan)
        for fold, training in enumerate([] if folds is None else folds.trains):
            scored = folds.scored_by == fold  # type: ignore[union-attr]
            predicted[scored] = Refit.fit(formula[training], truth[training], is_factor)(
                out_of_fold[scored]
            )
        error = np.nanmean(np.abs((refit(formula) if folds is None else predicted) - truth))
        trials.append((error, is_factor, refit, predicted))
    return min(trials)[2:]


@dataclass(frozen=True)
class Verdict:
    """The model's out-of-fold gain over a named baseline."""

    baseline: str
    gain: Gain | None
    reason: str = ""  # why there is no gain
    has_correction: bool = True  # something was learned besides the constants
    can_fall_back: bool = False  # the saved model could be the mechanism alone
    refit: Refit | None = None
    refit_gain: Gain | None = None  # of the refitted mechanism over the bare one
    gain_over_refit: Gain | None = None
    feedback_gain: Gain | None = None  # over the same model without feedback
    subject: str = "The correction"

    @property
    def prefers_mechanism(self) -> bool:
        return self.can_fall_back and self.gain is not None and not self.gain.clear

    @property
    def refit_is_enough(self) -> bool:
        """Whether one number improves the formula, and the correction adds nothing clear to it."""
        if self.gain is None or self.refit_gain is None or self.gain_over_refit is None:
            return False
        helps = self.refit_gain.clear or (self.gain.clear and self.refit_gain.mean > 0)
        return helps and not self.gain_over_refit.clear

    def summarize(self, corrects: bool) -> dict[str, Any]:
        """The entry in metrics.json. `corrects` is as in the saved model."""
        gain = self.gain
        return {
            "better": gain and gain.clear,
            "gain": gain and gain.mean,
            "uncertainty": gain and gain.uncertainty,
            "rival": self.baseline,
            "beats_refit": self.gain_over_refit and self.gain_over_refit.clear,
            "refit_is_enough": gain and self.refit_is_enough,
            "applied": self.has_correction and (corrects or self.feedback_gain is not None),
            "text": self.describe(corrects),
        }

    def describe(self, corrects: bool) -> str:
        if self.gain is None:
            return self.reason
        baseline = self.baseline
        if self.feedback_gain:
            baseline = f"its best simple baseline, {baseline},"
        outcome = "beats" if self.gain.clear else "does not clearly beat"
        sentences = [f"{self.subject} {outcome} {baseline} out of fold: {self.gain}."]
        if self.feedback_gain:
            sentences.append(f"Against the same model without feedback, {self.feedback_gain}.")
        if self.prefers_mechanism:
            sentences.append(f"Use {baseline} alone.")
            sentences.append(
                "The saved model applies the correction regardless."
                if corrects
                else "The saved model does so, unless you set always_correct=true."
            )
        if self.refit_is_enough and self.gain.clear:
            sentences.append(f"One number gives all of that gain: {self.refit} does as well.")
        elif self.refit_is_enough:
            sentences.append(
                f"Yet {self.refit} is clearly better than the bare one: {self.refit_gain}."
            )
        return " ".join(sentences)
