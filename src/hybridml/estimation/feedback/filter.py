"""Selects the feedback's regressions by replaying the training rows in time order."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from hybridml.data.scaling import compute_centre_and_spread
from hybridml.estimation.feedback.recipes import BIAS_GAINS, list_regression_configs
from hybridml.kernels.online.feedback import FIRST_CANDIDATE_OUTPUT
from hybridml.kernels.online.records import CENTRE, ERROR_SIZE, MEASURED
from hybridml.model.feedback.filter import FeedbackFilter, RegressorLayout
from hybridml.model.feedback.records import FeedbackRows, schedule_measurements

TANH_UNIT_COUNT = 48
MAX_EXTRA_REGRESSIONS = 4  # besides the static prediction and the best filtered bias
MIN_SELECTION_COUNT = 300  # with fewer measurements, every regression is retained
# The fraction of the MAE that a regression must gain, and the further fraction at 100 regressors.
# The latter is quadratic in their number, as the run time is.
FIXED_PENALTY, SIZE_PENALTY = 0.001, 0.004
NO_BAND = (-np.inf, np.inf, 0)


@dataclass
class FilterFit:
    """Arrays follow the rows of `groups`, concatenated."""

    feedback: FeedbackFilter
    prediction: np.ndarray  # in the user's units, each from earlier rows only
    scores: np.ndarray  # errors divided by their expected sizes
    shares: dict[str, float]  # each kind of regression's mean share of the blend


def fit_filter(
    groups: list[FeedbackRows],
    present_count: int,
    delay: float,
    *,
    ratio: bool,
    has_mechanism: bool,
    seed: int,
) -> FilterFit:
    """Fit on measured rows, whose static predictions are out of fold, or NaN where there is none.

    Each group starts from what the regressions learned in the groups before it.
    """
    rows = FeedbackRows(*map(np.concatenate, zip(*groups, strict=True)))
    is_scored = np.isfinite(rows.static)
    compression_penalty = 0.005 + 0.5 / is_scored.sum() ** 0.5  # a relative gain that may be noise
    attempts = []
    for knee in _list_knees(rows.measured, ratio):
        trial = _create_filter(groups, rows, present_count, delay, knee, has_mechanism, seed)
        selected, error = _select_regressions(
            _replay_groups(trial, groups), rows.measured, is_scored
        )
        attempts.append((error * (1 + compression_penalty * bool(knee)), trial, selected))
    _, trial, selected = min(attempts, key=lambda attempt: attempt[0])
    # The blend is replayed again, since the widths depend on which regressions are in it.
    regressions = [trial.regressions[k] for k in selected]
    trial = replace(trial, regressions=regressions, errors=trial.errors[:, selected].contiguous())
    replay = _replay_groups(trial, groups)

    weights = replay.weights[is_scored] / replay.weights[is_scored].sum(1, keepdims=True)
    shares = dict.fromkeys((regression.label for regression in regressions), 0.0)
    for regression, share in zip(regressions, weights.mean(0), strict=True):
        shares[regression.label] += float(share)
    prediction, scores = np.where(is_scored, [replay.prediction, replay.scores], np.nan)
    prediction = trial.restore_target(torch.from_numpy(prediction)).numpy()
    return FilterFit(replay.trained, prediction, scores, shares)


def _list_knees(measured: np.ndarray, ratio: bool) -> list[float | None]:
    """The compressions to try. A concentration often responds multiplicatively to its inputs."""
    if ratio:
        return [1e-30 * float(np.abs(measured).max())]  # a plain logarithm, which stays positive
    low, middle, high = np.quantile(measured, [0.02, 0.5, 0.98]).tolist()
    return [None, 0.05 * middle, 0.7 * middle] if 0 <= 1.5 * low < high and middle > 0 else [None]


def _create_filter(
    groups: list[FeedbackRows],
    rows: FeedbackRows,
    present_count: int,
    delay: float,
    knee: float | None,
    has_mechanism: bool,
    seed: int,
) -> FeedbackFilter:
    truth, static = (np.arcsinh(x / knee) if knee else x for x in (rows.measured, rows.static))
    centre, spread = compute_centre_and_spread(truth)
    low, high = (np.quantile(truth, [0.001, 0.999]) - centre) / spread
    margin = 2 * max(high - low, 1)
    errors = np.abs(truth - static)[np.isfinite(truth - static)] / spread
    static_error = max(compute_centre_and_spread(errors)[0], 1e-9)

    moments = np.array([compute_centre_and_spread(column) for column in rows.inputs.T]).reshape(
        -1, 2
    )
    minima, maxima = rows.inputs.min(0), rows.inputs.max(0)
    input_scale = np.vstack([moments.T, 2 * minima - maxima, 2 * maxima - minima])
    curves = np.random.default_rng(seed).normal(size=(present_count + 1, TANH_UNIT_COUNT))
    curves *= np.append(np.full(present_count, max(present_count, 1) ** -0.5), 0.7)[:, None]

    steps = np.concatenate([np.diff(group.clock) for group in groups])
    spacing = float(np.quantile(steps, 0.75)) if len(steps) else 1.0
    ages = np.concatenate([_compute_ages(group, delay) for group in groups])
    age = float(np.median(ages)) if len(ages) else spacing
    layout = RegressorLayout.from_counts(rows.inputs.shape[1], TANH_UNIT_COUNT)
    candidates = list_regression_configs(
        layout, present_count, has_mechanism, len(errors) < MIN_SELECTION_COUNT
    )
    running_errors = np.zeros((4, len(candidates)))
    running_errors[[0, 2]] = static_error
    return FeedbackFilter(
        delay=delay,
        spacing=spacing,
        usual_age=age + 1.5 * spacing,
        knee=knee,
        has_mechanism=has_mechanism,
        target_scale=torch.tensor(
            [centre, spread, low - margin, high + margin], dtype=torch.float64
        ),
        input_scale=torch.from_numpy(input_scale),
        curves=torch.from_numpy(curves),
        regressions=[config.create_regression() for config in candidates],
        forecast_errors=torch.tensor([1, 1, 1, 1, 0], dtype=torch.float64),
        errors=torch.from_numpy(running_errors),
        static_error=static_error,
        # With many measurements pending at once, a large step would make the width oscillate.
        width_rate=min(0.05, 0.5 * spacing / age),
    )


def _compute_ages(group: FeedbackRows, delay: float) -> np.ndarray:
    """The age of the latest known measurement, at the rows that have one."""
    due = group.position + delay, group.known_at
    order, known_counts = schedule_measurements(*due, group.position, group.time)
    latest = np.maximum.accumulate(group.clock[order])[known_counts - 1]
    return np.asarray(group.clock - latest)[known_counts > 0]


class _ReplayResult(NamedTuple):
    trained: FeedbackFilter
    candidates: np.ndarray
    weights: np.ndarray
    prediction: np.ndarray
    scores: np.ndarray


def _replay_groups(feedback: FeedbackFilter, groups: list[FeedbackRows]) -> _ReplayResult:
    parts, step = [], feedback.create_step(NO_BAND, training_keys=np.empty(0), horizon=0)
    for rows in groups:
        keys, targets = np.zeros(len(rows.time)), (rows.measured, rows.mechanism, rows.static)
        inputs = rows.time, rows.position, rows.clock, keys, rows.known_at, *targets, rows.inputs
        state = feedback.create_state()
        parts.append(np.empty((len(keys), step.output_count)))
        step.run_rows(state, np.ascontiguousarray(np.column_stack(inputs), float), parts[-1])
        feedback = feedback.with_initial_state(state)
    outputs = np.vstack(parts)
    candidates, weights = np.hsplit(outputs[:, FIRST_CANDIDATE_OUTPUT:], 2)
    scores = (outputs[:, MEASURED] - outputs[:, CENTRE]) / outputs[:, ERROR_SIZE]
    return _ReplayResult(feedback, candidates, weights, outputs[:, CENTRE], scores)


def _select_regressions(
    replay: _ReplayResult, measured: np.ndarray, is_scored: np.ndarray
) -> tuple[list[int], float]:
    """The static prediction, the best bias and a greedy selection of the rest, with their MAE."""
    candidates = replay.candidates[is_scored]
    weights = replay.weights[is_scored]
    feedback = replay.trained
    all_indices = list(range(candidates.shape[1]))

    def compute_mae(selected: list[int]) -> float:
        blend = np.nansum(candidates[:, selected] * weights[:, selected], 1)
        blend /= weights[:, selected].sum(1)
        prediction = feedback.restore_target(torch.from_numpy(blend)).numpy()
        return float(np.abs(prediction - measured[is_scored]).mean())

    def compute_cost(selected: list[int]) -> float:
        sizes = np.array([len(feedback.regressions[k].columns) for k in selected])
        return compute_mae(selected) * (
            1 + (FIXED_PENALTY + SIZE_PENALTY * (sizes / 100) ** 2).sum()
        )

    if is_scored.sum() < MIN_SELECTION_COUNT:
        return all_indices, compute_mae(all_indices)
    selected = min(([0, 1 + k] for k in range(len(BIAS_GAINS))), key=compute_mae)
    for _ in range(MAX_EXTRA_REGRESSIONS):
        selected = min(
            [selected, *([*selected, k] for k in all_indices if k not in selected)],
            key=compute_cost,
        )
    return selected, compute_mae(selected)
