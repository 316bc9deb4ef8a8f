"""The state filter's limits and scales, and the noise levels that its fit starts from."""

import numpy as np
import pandas as pd
import torch

from hybridml.config.constants import as_constant
from hybridml.config.data import Data
from hybridml.estimation.feedback.fit import get_delay
from hybridml.estimation.head import SIGNED_UNITS
from hybridml.estimation.physics import PhysicsFit
from hybridml.estimation.result import TargetFit
from hybridml.model.stages.state_filter import StateFilter

RELAXATION_SHARE = 0.2  # of the longest run: the time constant of a passing disturbance
OUTLIER_LIMIT = 6.0  # in standard deviations
VALID_MARGIN = 10  # in magnitudes of a target, past its training range
MAX_FACTOR = 10.0  # by which the filter may move a constant
CONSTANT_SPREAD = 0.1  # relative: the prior for a constant that is not `per_group`
MIN_GROUP_SPREAD = 0.01  # relative; few groups often give an estimate of 0


def get_magnitudes(targets: list[TargetFit]) -> np.ndarray:
    return np.array([np.abs(fit.dataset.truth).max() or 1.0 for fit in targets])


def create_filter(physics: PhysicsFit, targets: list[TargetFit], data: Data) -> StateFilter:
    """A priori, each source of error alone is about as large as the free run's error."""
    stage, series = physics.stage, physics.dataset.series
    assert series is not None and data.delay
    magnitudes, frames = get_magnitudes(targets), (fit.out_of_fold for fit in targets)
    errors = np.array([(frame["hybrid"] - frame["truth"]).abs().mean() for frame in frames])
    errors = errors.clip(1e-4 * magnitudes)
    share = float(np.exp(np.log(errors / magnitudes).mean()))

    states, values = stage.system.states, physics.problem.run(stage).create_free_run().states[:, 0]
    sizes = np.nanmax(np.abs(values), 0)
    sizes[sizes == 0] = 1
    signed = [fit.head.name for fit in targets if fit.head.unit in SIGNED_UNITS]
    is_positive = (np.nanmin(values, 0) > -1e-4 * sizes) & ~np.isin(states, signed)
    shares = share * np.array([state != stage.system.clock for state in states], bool)
    constants = _describe_constants(physics, data)
    spreads = np.tile(np.r_[constants[0], errors], 2)  # the disturbances, and then their levels
    limits = np.tile(np.c_[constants[1:3], np.outer([-1, 1], np.inf * errors)], 2)

    noise = np.square([np.r_[shares * sizes, spreads], np.r_[shares, 0 * spreads]])
    ranges = np.array([[fit.dataset.truth.min(), fit.dataset.truth.max()] for fit in targets]).T
    indices = series.find_indices(physics.dataset.positions)
    spans = pd.Series(series.times[indices]).groupby(series.groups[indices]).agg(np.ptp)
    duration = max(spans.max(), series.timeline.step)
    arrays = {
        "is_logarithmic": constants[3] > 0,
        "step_floors": np.r_[0.01 * sizes, np.where(constants[3], 1, constants[0])],
        "initial_noise": noise,
        "process_noise": noise / duration,
        "measurement_noise": np.square([errors, errors / magnitudes]),
        "limits": np.c_[[np.where(is_positive, 0, -np.inf), np.inf * sizes], limits],
        "valid_ranges": ranges + VALID_MARGIN * np.outer([-1, 1], magnitudes),
        "outlier_limits": np.full(len(targets), OUTLIER_LIMIT),
        "usual_ages": np.ones(len(targets)),
        "growth": np.zeros(len(targets)),
        "fade_rates": np.zeros(len(targets)),
    }
    names = stage.groups.names if stage.groups else []
    return StateFilter(
        get_delay(data.delay, series.timeline),
        isinstance(data.delay, str),
        series.timeline.step,
        float(duration),
        float(RELAXATION_SHARE * duration),
        uncertainties=[],
        end_growth=[],
        ratio=targets[0].task.ratio,
        reported={name: list(data.constants).index(name) for name in names},
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
    )


def _describe_constants(physics: PhysicsFit, data: Data) -> np.ndarray:
    """(4, constants): each deviation's spread and two limits, and 1 if it is logarithmic."""
    groups, columns = physics.stage.groups, []
    for name, value in physics.stage.mechanism.constant_values.items():
        spread, is_logarithmic = CONSTANT_SPREAD, True
        if groups and name in groups.names:
            index = groups.names.index(name)
            is_logarithmic = groups.is_logarithmic[index]
            floor = MIN_GROUP_SPREAD * (1 if is_logarithmic else abs(value) or 1)
            spread = max(float(groups.spreads[:, index].max()), floor)
        bounds = np.array(as_constant(data.constants[name]).bounds)
        factors = np.sort(bounds / (value or 1)).clip([1 / MAX_FACTOR, 1], [1, MAX_FACTOR])
        limits = np.log(factors) if is_logarithmic else bounds - value
        columns.append([spread, *limits, is_logarithmic])
    return np.reshape(columns, (-1, 4)).T
