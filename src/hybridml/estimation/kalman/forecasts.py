"""Replays the training runs out of fold, and calibrates the filter's band on those forecasts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from hybridml.errors import InputError
from hybridml.estimation.head import summarize_errors
from hybridml.estimation.kalman.folds import Fold, get_samples
from hybridml.estimation.result import TargetFit
from hybridml.evaluation.baselines import DelayedMeasurements
from hybridml.model.kalman import layout
from hybridml.model.stages.state_filter import (
    StateFilter,
    compute_error_scales,
    fade_to_free_run,
    weigh_run_end,
)
from hybridml.model.uncertainty import Uncertainty
from hybridml.stats.sampling import subsample_evenly

ORIGINS = (0.1, 0.3, 0.5, 0.7)  # of the forecasts, as fractions of a run
GROWTH_EXPONENTS = np.linspace(-0.4, 1, 71)  # a random walk's band stops growing at −0.5
END_GROWTHS, TRIAL_GROWTH = np.linspace(0, 3, 13), 0.5
PRIOR_RUN_COUNT = 5  # the growth towards the end is shrunk to 0 as if by this many further runs
FADE_RATES = np.array([0, 0.5, 1, 2, 4, 8, 16, 32, 64])  # per duration of a run
FADE_TOLERANCE = 0.03  # the slowest fade is chosen whose MAE exceeds the best by at most this
MAX_SCORES, HORIZON_COUNT = 5_000, 8


def replay_fold(stage: StateFilter, fold: Fold) -> list[pd.DataFrame]:
    """For each target, its measurements in one replay of each run, and in one for each origin.

    A replay with an origin uses no measurement that was sampled after that origin.
    """
    step, target_count, cutoffs = fold.create_step(stage), len(stage.growth), []
    runs = [run for run in fold.runs for _ in range(1 + len(ORIGINS))]
    for run in fold.runs:
        times = run[:, layout.RUN_TIME]
        cutoffs += [np.inf, *(times[0] + np.multiply(ORIGINS, np.ptp(times)))]
    rows, replays = np.vstack(runs), np.repeat(np.arange(len(runs)), list(map(len, runs)))
    is_forecast, inputs = rows[:, layout.RUN_TIME] > np.array(cutoffs)[replays], rows.copy()
    get_samples(inputs, target_count)[is_forecast, :, layout.SAMPLE_VALUE] = np.nan
    outputs, edges = np.empty((len(rows), step.output_count)), np.flatnonzero(np.diff(replays)) + 1
    for arrays in zip(np.split(inputs, edges), np.split(outputs, edges), strict=True):
        step.run_rows({}, *arrays)
    results = stage.split_outputs(torch.from_numpy(outputs))
    values, offsets, known_at, status = get_samples(rows, target_count).transpose(2, 0, 1)
    common = {"position": rows[:, layout.ROW_POSITION], "table_time": rows[:, layout.TABLE_TIME]}
    common |= {"replay": replays, "is_forecast": is_forecast}
    common["is_complete"] = np.isinf(cutoffs)[replays]
    columns = {
        "truth": values,
        "hybrid": results.outputs[:, :target_count].numpy() + offsets,
        "variance": results.variances.numpy(),
        "age": results.ages.numpy(),
        "known_at": np.where(status == layout.START_VALUE, np.inf, known_at),
    }
    positions, elapsed = (
        np.concatenate([np.tile(x, 1 + len(ORIGINS)) for x in arrays])
        for arrays in (fold.positions, fold.elapsed)
    )
    common["progress"] = elapsed / stage.duration
    return [
        pd.DataFrame(common | {name: x[:, index] for name, x in columns.items()}, positions).dropna(
            subset="truth"
        )
        for index in range(target_count)
    ]


def score_replays(
    stage: StateFilter, fit: TargetFit, frame: pd.DataFrame, corrects: bool
) -> pd.DataFrame:
    """Set the target's usual age and fade rate, and put the filter and its baselines into `fit`.

    Returns the rows of the replays that are scored, with those columns.
    """
    static, guard = fit.out_of_fold.loc[frame.index], fit.head.guard
    mechanism, is_complete = static["mechanism"].to_numpy(), frame["is_complete"].to_numpy()
    free_run = guard.clip(static["hybrid" if corrects else "mechanism"].to_numpy(), mechanism)
    hybrid = guard.clip(np.where(frame["hybrid"].isna(), free_run, frame["hybrid"]), mechanism)
    truth, position, time, ages = frame[["truth", "position", "table_time", "age"]].to_numpy().T
    is_scored = (is_complete | frame["is_forecast"].to_numpy()) & ~np.isinf(
        frame["known_at"].to_numpy()
    )
    if not is_scored.any():
        raise InputError(
            f"data.delay needs measurements of '{fit.head.target}' after a run's start"
        )

    usual_age = max(float(np.median(ages[is_scored & is_complete])), 1e-3 * stage.step)
    rates = FADE_RATES[:, None] / stage.duration
    trials = fade_to_free_run(hybrid, free_run, ages, usual_age, rates)
    errors = np.abs(trials - truth)[:, is_scored].mean(1)
    best = int((errors <= (1 + FADE_TOLERANCE) * errors.min()).argmax())
    stage.usual_ages[guard.target_index] = usual_age
    stage.fade_rates[guard.target_index] = rates[best, 0]

    # The baselines know a start value from the start, as the filter does.
    known_at = frame["known_at"].replace(np.inf, -np.inf).mask(frame["is_forecast"], np.inf)
    replays = frame["replay"].ne(frame["replay"].shift()).cumsum().to_numpy()
    delayed = DelayedMeasurements.from_rows(
        truth, replays, position, stage.delay, time, known_at.to_numpy()
    )
    fit.bias_gain = delayed.choose_gain(free_run, is_complete)
    constant = float(np.median(fit.dataset.truth))
    columns = {"hybrid": trials[best]} | delayed.predict_run_baselines(
        free_run, constant, fit.bias_gain
    )
    fit.out_of_fold = static.assign(**columns)[is_complete]
    fit.head.validation = summarize_errors((trials[best] - truth)[is_complete])

    frame = frame.assign(**columns)[is_scored]
    by_row = frame[list(columns)].sub(frame["truth"], axis=0).abs().assign(horizon=frame["age"])
    bins = (frame["age"].rank(method="min").to_numpy() - 1) * HORIZON_COUNT // len(frame)
    fit.details["horizons"] = by_row.groupby(bins).mean().to_dict("list")
    return frame


def calibrate_band(
    stage: StateFilter, fit: TargetFit, frame: pd.DataFrame, level: float, run_count: int
) -> Uncertainty:
    """Set the target's growths, so that `level` holds next, in forecasts, and at a run's end."""
    index = fit.head.guard.target_index
    usual_age = float(stage.usual_ages[index])
    frame = frame.assign(
        error=frame["truth"] - frame["hybrid"],
        end_weight=weigh_run_end(frame["age"].to_numpy(), usual_age, frame["progress"].to_numpy()),
        is_end=frame["replay"].ne(frame["replay"].shift(-1)) & ~frame["is_complete"],
    )
    stage.end_growth.append(_fit_end_growth(frame, usual_age, level, run_count))
    stage.growth[index], scores = _fit_growth(frame, usual_age, level, stage.end_growth[index])
    rows = subsample_evenly(np.arange(len(frame)), MAX_SCORES)
    clusters = fit.dataset.plan.get_clusters(frame.index.to_numpy()[rows])
    assert fit.head.interval.uncertainty is not None
    return replace(
        fit.head.interval.uncertainty,
        scores=torch.from_numpy(scores[rows]),
        groups=torch.from_numpy(clusters).int(),
        times=None,
    )


def _fit_growth(
    frame: pd.DataFrame, usual_age: float, level: float, end_growth: float
) -> tuple[float, np.ndarray]:
    """The exponent at which forecasts and next measurements have one quantile, and the scores."""
    is_next = frame["is_complete"].to_numpy()
    errors, variances, ages, weights = (
        frame[["error", "variance", "age", "end_weight"]].to_numpy().T
    )
    scales = compute_error_scales(variances, ages, usual_age, GROWTH_EXPONENTS[:, None])
    scales *= np.exp(end_growth * weights)
    scores, mismatch = errors / scales, np.zeros(1)
    if not is_next.all():
        near, far = (np.quantile(np.abs(scores[:, x]), level, 1) for x in (is_next, ~is_next))
        # A forecast's band must be no narrower than that of the same row with all measurements.
        sources = frame.index[is_next].get_indexer(frame.index[~is_next])
        ratios = np.quantile(scales[:, ~is_next] / scales[:, is_next][:, sources], 0.05, 1)
        is_allowed = (ratios >= 1 - 1e-9) | (GROWTH_EXPONENTS > -1e-9)
        mismatch = np.where(is_allowed, np.abs(near - far), np.inf)
    best = (mismatch + 1e-9 * np.abs(GROWTH_EXPONENTS)).argmin()
    return float(GROWTH_EXPONENTS[best]), scores[best]


def _fit_end_growth(frame: pd.DataFrame, usual_age: float, level: float, run_count: int) -> float:
    """The least at which the band covers the forecasts of the runs' last measurements.

    Each run has one end, so their level has the conformal correction for `run_count` scores.
    Those few may miss by chance, so it is 0 unless TRIAL_GROWTH lowers the loss on all rows.
    """
    ends = frame.index[frame["is_end"] & (frame["end_weight"] > 0)]
    if not len(ends) or run_count < 2:
        return 0.0
    plain, grown = (_fit_growth(frame, usual_age, level, x)[1] for x in (0, TRIAL_GROWTH))
    if _compute_quantile_loss(grown, level) >= _compute_quantile_loss(plain, level):
        return 0.0
    rows = frame.index[frame["is_complete"]].to_numpy()
    rows = subsample_evenly(rows, MAX_SCORES // (1 + len(ORIGINS)))
    sample = frame[frame.index.isin([*rows, *ends])]
    is_sampled, is_end = sample.index.isin(rows), sample["is_end"].to_numpy()
    end_level = min(level * (1 + 1 / run_count), (2 + level) / 3)
    for growth in END_GROWTHS:
        sizes = np.abs(_fit_growth(sample, usual_age, level, growth)[1])
        if np.quantile(sizes[is_end], end_level) <= np.quantile(sizes[is_sampled], level):
            break
    return float(growth * (run_count - 1) / (run_count - 1 + PRIOR_RUN_COUNT))


def _compute_quantile_loss(scores: np.ndarray, level: float) -> float:
    """The pinball loss of the scores' logarithmic sizes around their quantile."""
    sizes = np.log(np.abs(scores).clip(1e-12))
    excess = sizes - np.quantile(sizes, level)
    return float((excess * (level - (excess < 0))).mean())
