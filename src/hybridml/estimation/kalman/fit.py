"""Fits the state filter to the runs that each fold's physics has not seen."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from hybridml.config.settings import Settings
from hybridml.estimation.kalman.folds import Fold, create_folds
from hybridml.estimation.kalman.forecasts import calibrate_band, replay_fold, score_replays
from hybridml.estimation.kalman.noise_levels import (
    Noises,
    RunLinearization,
    fit_noise_levels,
    linearize_run,
)
from hybridml.estimation.kalman.prior import create_filter
from hybridml.estimation.physics import PhysicsFit
from hybridml.estimation.result import TargetFit
from hybridml.kernels import map_parallel
from hybridml.learners.task import Monitor
from hybridml.model.stages.state_filter import StateFilter
from hybridml.stats.sampling import subsample_evenly

LINEARIZATION_COUNT = 3  # the first is along the free run
MAX_ROWS = 20_000  # of the runs that the noise levels are fitted to


def fit_state_filter(
    physics: PhysicsFit,
    targets: list[TargetFit],
    corrects: bool,
    settings: Settings,
    monitor: Monitor,
) -> StateFilter:
    """Also puts the filter and its baselines into each target's `out_of_fold`."""
    assert settings.data.delay
    stage = create_filter(physics, targets, settings.data)
    folds = create_folds(physics, targets, corrects, settings.data.delay)
    share = MAX_ROWS / sum(len(run) for fold in folds for run in fold.runs)
    prior = Noises.from_stage(stage)

    def refit(stage: StateFilter, by_fold: list[list[RunLinearization]]) -> StateFilter:
        runs = [run for fold_runs in by_fold for run in fold_runs]
        noises = fit_noise_levels(runs, Noises.from_stage(stage), prior)._asdict()
        changes: dict[str, Any] = {name: torch.tensor(noise) for name, noise in noises.items()}
        return replace(stage, **changes)

    hidden = None if monitor.progress_bar else True  # None hides it unless on a terminal
    total = LINEARIZATION_COUNT + len(folds)
    with tqdm(desc="state filter", total=total, leave=False, disable=hidden) as bar:
        for number in range(LINEARIZATION_COUNT):
            runs = map_parallel(partial(_linearize_fold, stage, share, number > 0), folds)
            stage = refit(stage, runs)
            bar.update()

        def replay_with_other_folds_noise(index: int) -> list[pd.DataFrame]:
            others = runs[:index] + runs[index + 1 :]
            frames = replay_fold(refit(stage, others or runs), folds[index])
            bar.update()
            return frames

        replays = map_parallel(replay_with_other_folds_noise, range(len(folds)))
    series, uncertainties = physics.dataset.series, []
    assert series is not None
    run_count = len(np.unique(series.groups[series.find_indices(physics.dataset.positions)]))
    for fit, frames in zip(targets, zip(*replays, strict=True), strict=True):
        frame = score_replays(stage, fit, pd.concat(frames), corrects)
        uncertainties.append(calibrate_band(stage, fit, frame, settings.level, run_count))
    return replace(stage, uncertainties=uncertainties)


def _linearize_fold(
    stage: StateFilter, share: float, is_filtered: bool, fold: Fold
) -> list[RunLinearization]:
    """A `share` of the fold's runs, with each measurement known at once, or else never."""
    indices = subsample_evenly(np.arange(len(fold.runs)), int(np.ceil(share * len(fold.runs))))
    parameters = fold.create_step(stage).parameters
    return [linearize_run(parameters, fold.runs[index], is_filtered) for index in indices]
