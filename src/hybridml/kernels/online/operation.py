"""The steps of the stages that check the plant's operation."""

from typing import NamedTuple

import numpy as np

from hybridml.kernels.online.arrays import Floats, MutableFloats

MAX_GAP_FRACTION = 0.25  # of an input's limit; a longer time without a reading restarts its count
LAST_VALUE, FIRST_TIME, LAST_TIME = range(3)


class ConditionState(NamedTuple):
    result: MutableFloats  # (1,)


def advance_condition(
    parameters: None, state: ConditionState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """Replace a result that is NaN by the previous one."""
    if not np.isnan(inputs[0]):
        state.result[0] = inputs[0]
    outputs[0] = state.result[0]
    return False


class FrozenParameters(NamedTuple):
    limits: Floats  # (columns,), in the unit of the timeline


class FrozenState(NamedTuple):
    readings: MutableFloats  # (columns, 3): the last value, and its first and last time


def advance_frozen_inputs(
    parameters: FrozenParameters, state: FrozenState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """The time and the columns → 1 for each frozen column. A blank neither ends nor extends it."""
    time = inputs[0]
    for i in range(len(parameters.limits)):
        value, reading, limit = inputs[1 + i], state.readings[i], parameters.limits[i]
        if not np.isnan(value):
            if value != reading[LAST_VALUE] or time - reading[LAST_TIME] > MAX_GAP_FRACTION * limit:
                reading[FIRST_TIME] = time
            reading[LAST_VALUE], reading[LAST_TIME] = value, time
        outputs[i] = reading[LAST_TIME] - reading[FIRST_TIME] > limit
    return False
