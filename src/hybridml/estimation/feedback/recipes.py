"""The recursive regressions from which the feedback is selected."""

from typing import NamedTuple

import torch

from hybridml.model.feedback.filter import Regression, RegressorLayout

BIAS_GAINS = (0.01, 0.05, 0.2, 0.6)


class RegressionConfig(NamedTuple):
    """A candidate. Variances are relative to the noise, and drifts are per measurement."""

    label: str
    on_static: bool
    columns: list[int]
    prior: float
    forgetting: float = 1.0
    drift: float = 0.0
    bias_drift: float = 0.0

    def create_regression(self) -> Regression:
        size = 1 + len(self.columns)
        bias_prior = max(10, self.prior) if self.prior else 0
        prior = torch.tensor([bias_prior] + [self.prior] * (size - 1), dtype=torch.float64)
        drift = torch.tensor([self.bias_drift] + [self.drift] * (size - 1), dtype=torch.float64)
        return Regression(
            self.label,
            self.on_static,
            torch.tensor([0, *self.columns]),
            prior,
            drift,
            self.forgetting,
            weights=torch.zeros_like(prior),
            covariance=prior.diag(),
            noise=torch.tensor([0.5, 0], dtype=torch.float64),
        )


def list_regression_configs(
    layout: RegressorLayout, present_count: int, has_mechanism: bool, has_few_measurements: bool
) -> list[RegressionConfig]:
    """The first `present_count` inputs are the static model's, and the rest are lags."""
    mechanism, static = layout.offsets
    present = [*layout.inputs[:present_count], *[mechanism] * has_mechanism]
    lagged = [*layout.inputs, *[mechanism] * has_mechanism]
    curves, values, residuals = map(
        list, (layout.curves, layout.past_values, layout.past_residuals)
    )
    bias, inputs = "a filtered bias", "recursive least squares"
    baseline = "the formula with a running bias" if has_mechanism else "the latest measurements"
    past = "recursive least squares with past measurements"
    # With few measurements the result is sensitive to the prior, so more priors are tried.
    ridges = [
        RegressionConfig(inputs, False, present, prior, bias_drift=drift)
        for prior in ((0.02, 0.4) if has_few_measurements else ())
        for drift in (0.002, 0.02, 0.3)
    ]
    return [
        RegressionConfig("the static model", True, [], prior=0),
        # A random walk of this size makes the Kalman gain settle at `gain`.
        *(
            RegressionConfig(bias, True, [], 1, bias_drift=gain**2 / (1 - gain))
            for gain in BIAS_GAINS
        ),
        # The baselines themselves, so that the blend can fall back to them.
        *(RegressionConfig(baseline, False, [], 1, bias_drift=drift) for drift in (0.01, 1e3)),
        RegressionConfig(past, True, residuals, 0.05, forgetting=0.999),
        RegressionConfig(inputs, True, [*present, static], 0.01, drift=1e-4, bias_drift=1e-3),
        RegressionConfig(inputs, False, present, 0.1, drift=1e-5, bias_drift=0.002),
        RegressionConfig(inputs, False, present, 0.1, drift=1e-5, bias_drift=0.1),
        RegressionConfig(inputs, False, present, 3, drift=1e-5, bias_drift=0.002),
        RegressionConfig(inputs, False, present, 3, drift=1e-5, bias_drift=0.1),
        RegressionConfig(inputs, False, present, 10, drift=1e-4, bias_drift=1),
        RegressionConfig(inputs, False, present, 1, drift=1e-3, bias_drift=0.02),
        RegressionConfig(inputs, False, present + curves, 10, forgetting=0.998, bias_drift=1e-3),
        RegressionConfig(inputs, False, present + curves, 1, drift=1e-3, bias_drift=0.01),
        RegressionConfig(past, False, lagged + values, 0.3, forgetting=0.999),
        RegressionConfig(past, False, lagged + values, 300, forgetting=0.999),
        RegressionConfig(past, False, lagged + curves + values, 30, forgetting=0.999),
        RegressionConfig(past, True, [*lagged, static, *values, *residuals], 1, forgetting=0.9995),
        RegressionConfig(
            past, True, present + curves + residuals, 0.1, forgetting=0.998, drift=1e-5
        ),
        RegressionConfig(inputs, True, [*present, static, *curves], 1, drift=1e-4, bias_drift=0.01),
        RegressionConfig(inputs, True, [*lagged, static], 0.1, forgetting=0.996),
        RegressionConfig(
            past, True, [*present, static, *curves, *values, *residuals], 10, forgetting=0.996
        ),
        *ridges,
    ]
