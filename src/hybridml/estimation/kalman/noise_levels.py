"""Fits the state filter's noise levels by the likelihood of its innovations.

The equations are linearized along the filter's own estimates, which leaves a linear filter. A
smoother's backward pass then gives the score of every variance at once, as the difference of an
observed and an expected square. Each variance is multiplied by the ratio of the two until they
agree.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hybridml.estimation.kalman.folds import get_samples
from hybridml.model.kalman import layout
from hybridml.model.kalman.transition import count_substeps
from hybridml.model.stages.state_filter import StateFilter

MAX_ITERATIONS = 20
MIN_SCORE = 0.5  # about in standard errors; the search stops when no score is larger
MAX_STEP, MAX_EXPONENT = 3.0, 5.0  # in the logarithm of a variance; on the ratio of the squares
# Of a variance to its prior mode. The linearization would not hold for a larger disturbance.
MIN_RATIO, MAX_RATIO = 1e-8, 25.0
# Each standard deviation has a prior that vanishes at 0, worth this many innovations. A few runs
# would otherwise set most of them to 0, and the filter could not follow a run that differs there.
PRIOR_WEIGHT = 1.0
ROBUST_LIMIT = 4.0  # in standard deviations; a larger innovation counts as one of this size


class Noises(NamedTuple):
    """As in `FilterParameters`."""

    initial_noise: np.ndarray
    process_noise: np.ndarray
    measurement_noise: np.ndarray

    @classmethod
    def from_stage(cls, stage: StateFilter) -> Self:
        return cls(*(getattr(stage, name).numpy() for name in cls._fields))


class RunLinearization(NamedTuple):
    """One run in deviations from its estimates, or several runs stacked on a second axis."""

    jacobians: np.ndarray  # (rows, n, n): from the previous row; on the first, that of the start
    shifts: np.ndarray  # (rows, n): the update that the previous row's measurements made
    durations: np.ndarray  # (rows,): since the previous row
    means: np.ndarray  # (rows, n)
    slopes: np.ndarray  # (rows, targets, n)
    predictions: np.ndarray  # (rows, targets)
    innovations: np.ndarray  # (rows, targets)
    is_measured: np.ndarray  # (rows, targets)


def linearize_run(
    parameters: layout.FilterParameters, rows: np.ndarray, is_filtered: bool
) -> RunLinearization:
    """Along the estimates that use each measurement at once, or else along the free run."""
    from hybridml.model.kalman.compiled import linearize_rows  # it loads numba

    n, targets, members = parameters.size, parameters.target_count, parameters.member_count
    rows = _insert_substeps(parameters, rows)
    values, offsets, _, status = get_samples(rows, targets).transpose(2, 0, 1)
    is_measured = np.isfinite(values) & (status != layout.START_VALUE)
    status[is_measured & is_filtered] = layout.DUE
    priors, posteriors = np.zeros((2, len(rows), parameters.estimate_size))
    jacobians, state = np.zeros((len(rows), n * n)), layout.create_filter_state(parameters)
    linearize_rows(parameters, state, rows, priors, posteriors, jacobians)
    means, updated = (
        x[:, : members * n].reshape(-1, members, n).mean(1) for x in (priors, posteriors)
    )
    edges = parameters.first_output, parameters.first_slope, parameters.first_sign
    _, outputs, slopes, _ = np.hsplit(priors, edges)
    predictions = outputs.reshape(len(rows), members, -1)[..., :targets].mean(1)
    innovations, times = values - offsets - predictions, rows[:, layout.RUN_TIME]
    arrays = (
        jacobians.reshape(-1, n, n),
        np.vstack([0 * means[:1], (updated - means)[:-1]]),
        np.diff(times, prepend=times[0]),
        means,
        slopes.reshape(-1, targets, n),
        predictions,
        innovations,
        is_measured & np.isfinite(innovations),
    )
    return RunLinearization(*map(np.nan_to_num, arrays))


def _insert_substeps(parameters: layout.FilterParameters, rows: np.ndarray) -> np.ndarray:
    """A copy with a row for each of the filter's substeps, since each has its own Jacobian."""
    spans = np.append(np.diff(rows[:, layout.RUN_TIME]), 0)
    counts = np.array([count_substeps(span, parameters.step) for span in spans.tolist()])
    sources = np.repeat(np.arange(len(rows)), counts)
    numbers = np.arange(len(sources)) - (counts.cumsum() - counts)[sources]
    rows = rows[sources]
    rows[:, layout.RUN_TIME] += numbers * (spans / counts)[sources]
    rows[numbers > 0, layout.HAS_EVENTS] = 0
    get_samples(rows, parameters.target_count)[numbers > 0, :, layout.SAMPLE_VALUE] = np.nan
    return rows


def fit_noise_levels(runs: Sequence[RunLinearization], start: Noises, prior: Noises) -> Noises:
    """The noises of `prior` are the modes of their priors, and their zeros stay."""
    length, parameters = max(len(run.durations) for run in runs), start
    stacked = RunLinearization(*(_stack(arrays, length) for arrays in zip(*runs, strict=True)))
    noises, modes = np.hstack(start), np.hstack(prior)
    exponents, previous = np.full_like(noises, 0.7), np.zeros_like(noises)
    edges = np.cumsum([noise.shape[1] for noise in start[:2]])
    for _ in range(MAX_ITERATIONS):
        observed, expected = noises * np.concatenate(_compute_squares(stacked, parameters), 2)
        ratios = np.divide(noises, modes, out=np.ones_like(noises), where=modes > 0)
        observed, expected = (
            observed + PRIOR_WEIGHT,
            expected + PRIOR_WEIGHT * 2 * ratios / (1 + ratios),
        )
        # A variance that keeps its direction takes longer steps, and one that turns shorter ones.
        steps = np.log(observed / expected)
        exponents = (exponents * np.where(steps * previous < 0, 0.5, 1.3)).clip(max=MAX_EXPONENT)
        factors, earlier = np.exp((exponents * steps).clip(-MAX_STEP, MAX_STEP)), noises
        noises = (noises * factors).clip(MIN_RATIO * modes, MAX_RATIO * modes)
        parameters = Noises(*np.hsplit(noises, edges))
        previous = steps
        scores = np.abs(observed - expected) / expected**0.5
        if scores[noises != earlier].max(initial=0) < MIN_SCORE:
            break
    return parameters


def _stack(arrays: Sequence[np.ndarray], length: int) -> np.ndarray:
    stacked = np.zeros((length, len(arrays), *arrays[0].shape[1:]), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[: len(array), index] = array
    return stacked


def _compute_variance(noise: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(noise[0] + noise[1] * values**2)


def _compute_squares(runs: RunLinearization, parameters: Noises) -> list[np.ndarray]:
    """For each of the three noises, the observed and the expected squares (2, 2, components)."""
    (length, count, n), diagonal = runs.means.shape, np.arange(runs.means.shape[2])
    noises = _compute_variance(parameters.measurement_noise, runs.predictions)
    # The trapezoidal rule adds half of a step's noise before it, and half after it.
    after, before = runs.durations[..., None] / 2, np.roll(runs.durations, -1, 0)[..., None] / 2
    rates = _compute_variance(parameters.process_noise, runs.means)
    added_after, added_before = rates * after, rates * before
    targets = [np.flatnonzero(mask).tolist() for mask in np.any(runs.is_measured, axis=1)]

    deviation, covariance = np.zeros((count, n, 1)), np.zeros((count, n, n))
    covariance[:, diagonal, diagonal] = _compute_variance(parameters.initial_noise, runs.means[0])
    updates = []
    for row, jacobian in enumerate(runs.jacobians):
        deviation = jacobian @ (deviation - runs.shifts[row, ..., None])
        covariance = jacobian @ covariance @ jacobian.mT
        covariance = (covariance + covariance.mT) / 2
        covariance[:, diagonal, diagonal] += added_after[row]
        for target in targets[row]:
            slope = runs.slopes[row, :, target, None]
            cross = covariance @ slope.mT
            innovation = runs.innovations[row, :, target, None, None] - slope @ deviation
            variance = (slope @ cross).clip(0) + noises[row, :, target, None, None]
            variance = np.maximum(variance, (innovation / ROBUST_LIMIT) ** 2)
            precision = runs.is_measured[row, :, target, None, None] / variance
            gain = cross * precision
            deviation, covariance = deviation + gain * innovation, covariance - gain * cross.mT
            updates.append((slope, gain, precision, precision * innovation))
        covariance[:, diagonal, diagonal] += added_before[row]

    score, information = np.zeros((count, n, 1)), np.zeros((count, n, n))
    process, measurement = np.zeros((2, length, count, n)), np.zeros((2, *noises.shape))
    for row in reversed(range(length)):
        process[:, row] = before[row] * [score[..., 0] ** 2, information[:, diagonal, diagonal]]
        for target in reversed(targets[row]):
            slope, gain, precision, weighted = updates.pop()
            product = information @ gain
            error, weight = weighted - gain.mT @ score, precision + gain.mT @ product
            measurement[:, row, :, target] = error[:, 0, 0] ** 2, weight[:, 0, 0]
            score, change = score + slope.mT * error, (weight / 2 * slope.mT - product) * slope
            information = information + change + change.mT
        process[:, row] += after[row] * [score[..., 0] ** 2, information[:, diagonal, diagonal]]
        jacobian = runs.jacobians[row]
        score, information = jacobian.mT @ score, jacobian.mT @ information @ jacobian
        information = (information + information.mT) / 2
    initial = np.array([score[..., 0] ** 2, information[:, diagonal, diagonal]])[:, None]
    pairs = (initial, runs.means[:1]), (process, runs.means), (measurement, runs.predictions)
    return [np.stack([x.sum((1, 2)), (x * size**2).sum((1, 2))], 1).clip(0) for x, size in pairs]
