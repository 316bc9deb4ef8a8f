import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

from hybridml.kernels.online import feedback
from hybridml.kernels.online.screening import OUTLIER_INNOVATION, replace_outlier
from hybridml.model.feedback.filter import FeedbackFilter, Regression


def run_regression(x, y, delay, *, prior=1.0, drift=0.0, forgetting=1.0, noise=1e6, duration=1.0):
    """The predictions, weights and covariance of a regression whose typical error is `noise`.

    A huge one switches Huber's weights off, as the huge `static_error` does the outlier screen.
    """
    size, ticks = x.shape[1], np.arange(len(x)) * duration
    ones = torch.ones(size, dtype=torch.float64)
    noise = torch.tensor([noise, 1e9], dtype=torch.float64)
    state = 0 * ones, prior * ones.diag(), noise
    columns = 3 + torch.arange(size)
    regression = Regression("", False, columns, prior * ones, drift * ones, forgetting, *state)
    stage = FeedbackFilter(
        *(delay * ticks[1], 1.0, 1e9, None, False),
        target_scale=torch.tensor([0, 1, -1e9, 1e9], dtype=torch.float64),
        input_scale=torch.stack([0 * ones, ones, -1e9 * ones, 1e9 * ones]),
        curves=torch.zeros(1, 0, dtype=torch.float64),
        regressions=[regression],
        forecast_errors=torch.full([5], torch.inf, dtype=torch.float64),
        errors=torch.ones(4, 1, dtype=torch.float64),
        static_error=np.inf,
        width_rate=0.05,
    )
    step, state = stage.create_step([-np.inf, np.inf, 0], np.empty(0), 0), stage.create_state()
    state["covariances"][0] = prior
    zeros = np.zeros(len(x))
    inputs = np.column_stack([ticks, ticks, ticks, zeros, zeros + np.nan, y, zeros, zeros, x])
    outputs = np.empty((len(x), step.output_count))
    step.run_rows(state, inputs, outputs)
    covariance = stage.with_initial_state(state).regressions[0].covariance
    return outputs[:, feedback.FIRST_CANDIDATE_OUTPUT], state["weights"], covariance


def test_without_forgetting_each_prediction_is_a_ridge_fit_on_the_rows_known_by_then():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 4)), rng.normal(size=60)
    predictions, *_ = run_regression(x, y, delay=5, prior=0.5)
    for row in (5, 20, 59):
        ridge = Ridge(alpha=2, fit_intercept=False).fit(x[: row - 4], y[: row - 4])
        assert predictions[row] == pytest.approx(ridge.predict(x[[row]])[0], rel=1e-9)
    assert not predictions[:5].any()


def test_a_random_walk_intercept_is_an_exponential_filter():
    y, gain = np.random.default_rng(0).normal(size=200), 0.2
    predictions, *_ = run_regression(np.ones((200, 1)), y, delay=1, drift=gain**2 / (1 - gain))
    expected = pd.Series(y).ewm(alpha=gain, adjust=False).mean().shift()
    np.testing.assert_allclose(predictions[120:], expected[120:], atol=1e-9)


def test_forgetting_follows_a_change_and_does_not_wind_up_while_an_input_is_steady():
    x = np.random.default_rng(0).normal(size=(20_000, 2)) * [1, 0]
    y = x[:, 0] * np.where(np.arange(len(x)) < 19_000, 1, 3)
    _, weights, covariance = run_regression(x, y, delay=1, forgetting=0.99, prior=10.0)
    assert weights[0] == pytest.approx(3, abs=0.02)
    assert covariance[1, 1] < 12


def test_forgetting_follows_the_duration_and_not_the_measurement_count():
    def compute_weight(duration):
        """100 units of time after the slope has changed from 1 to 3."""
        times = np.arange(0, 1_100, duration)
        x = np.where(np.arange(len(times)) % 2, 1.0, -1.0)[:, None]
        y = x[:, 0] * np.where(times < 1_000, 1, 3)
        options = {"forgetting": 0.99, "prior": 1e3, "noise": 1e60, "duration": duration}
        return run_regression(x, y, delay=1, **options)[1][0]

    for duration in (0.25, 1.0, 1.5):
        assert compute_weight(duration) == pytest.approx(3 - 2 * 0.99**100, abs=0.04)


def screen_values(values):
    memory, errors = np.array([np.nan, np.nan, np.nan, 0, np.nan]), np.array([1.0, 1, 1, 1, 0])
    results = [
        (replace_outlier(value, 0.0, row > 0, 1.0, memory, errors), memory[OUTLIER_INNOVATION])
        for row, value in enumerate(values)
    ]
    clean, innovations = np.transpose(results)
    return clean, np.isfinite(innovations)


def test_an_outlier_is_replaced_and_a_step_is_accepted_at_its_second_value():
    values = np.random.default_rng(0).normal(0, 0.1, 400)
    values[200] = 1e6
    values[300:] += 5
    clean, is_outlier = screen_values(values)
    assert np.flatnonzero(is_outlier).tolist() == [200, 300]
    assert abs(clean[200]) < 0.5
    np.testing.assert_array_equal(clean[~is_outlier], values[~is_outlier])
