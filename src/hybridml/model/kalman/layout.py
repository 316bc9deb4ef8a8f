"""The state filter's parameters and state, and the items of its flat records.

The filter's vector has n components: the states, the disturbances, and for each disturbance a
level, towards which it relaxes. The disturbances are a deviation of each constant and a bias of
each target, so a run may differ from the others permanently or temporarily.

An estimate is what is known on a row before the row's own measurements. It holds each member's
mean (members, n), their shared covariance (n, n), the outputs (members, outputs) whose first are
the targets with their biases, the targets' gradients (targets, n), and for each target the sign
of its latest outlier and the time of the latest measurement that was used.
"""

from typing import Any, NamedTuple

import numpy as np

from hybridml.kernels.online.arrays import Floats, Integers, MutableFloats, MutableIntegers

# A row. RUN_TIME is the time of the equations, TABLE_TIME that of the reports, and ROW_POSITION is
# in the delay's unit. One sample for each target follows, the inputs, and the free run's states.
RUN_TIME, HAS_EVENTS, TABLE_TIME, ROW_POSITION, IS_AFTER_START, FIRST_SAMPLE = range(6)
# A sample. Its offset is the residual learner's correction, and a blank report time is NaN.
SAMPLE_VALUE, SAMPLE_OFFSET, REPORT_TIME, SAMPLE_STATUS, SAMPLE_SIZE = range(5)
# A status. The run starts from a START_VALUE, so that it never becomes due.
NOT_DUE, START_VALUE, DUE = range(3)
# A point of the equations: the first two items of a row, the inputs, the constants and the states.
FIRST_POINT_INPUT = 2
# `FilterState.progress`. STALE_COUNT counts the newest rows whose estimates are out of date. The
# last three describe a start value that was sampled after the start, and are NaN without one.
STALE_COUNT, HAS_LOST_SAMPLE, LATE_START_TIME, LATE_START_POSITION, LATE_START_REPORT = range(5)
# The step's outputs, after HAS_LOST_SAMPLE. Each target's variance, then the age and the outlier
# sign of its latest measurement follow, and the members' means of the outputs and the constants.
IS_BEFORE_START, FIRST_VARIANCE = 0, 2


class FilterParameters(NamedTuple):
    """A noise has two rows, and its variance at the value x is `noise[0] + noise[1] * x**2`."""

    initial_noise: Floats  # (2, n)
    process_noise: Floats  # (2, n), per unit of time
    measurement_noise: Floats  # (2, targets)
    limits: Floats  # (2, n): no update moves a component below the first or above the second
    valid_ranges: Floats  # (2, targets): a measurement outside its range is never used
    outlier_limits: Floats  # (targets,), in standard deviations of the innovation
    step_floors: Floats  # (states + constants,): added to a component's size for its difference
    is_logarithmic: Floats  # (constants,): 1 for the value c · exp(deviation), 0 for c + deviation
    constants: Floats  # (members, constants)
    state_indices: Integers  # among the outputs
    relaxation_time: float
    step: float  # the usual time between rows, over which the process noise is discretized
    delay: float
    horizon: float  # the time for which a row is retained for `add_sample`
    size: int  # n
    member_count: int
    state_count: int
    target_count: int
    input_count: int
    output_count: int
    # In a row.
    first_input: int
    first_free_state: int
    row_size: int
    # In an estimate.
    first_covariance: int
    first_output: int
    first_slope: int
    first_sign: int
    first_time: int
    estimate_size: int
    solver: Any  # what the compiled `solve_span` needs; an export omits it


class FilterState(NamedTuple):
    progress: MutableFloats
    tracked_ring: MutableIntegers  # the rows that a measurement may still change
    tracked_rows: MutableFloats
    tracked_estimates: MutableFloats
    # The others are scratch space.
    vectors: MutableFloats  # (2, n)
    prior_means: MutableFloats  # (members × n,)
    jacobian: MutableFloats  # (n × n,): of the latest step, or of the start
    product: MutableFloats  # (n × n,)
    points: MutableFloats  # (2, point size)
    solutions: MutableFloats  # (2, outputs)
    substeps: MutableFloats  # (2, row size)


def create_filter_state(parameters: FilterParameters, capacity: int = 4) -> FilterState:
    n = parameters.size
    return FilterState(
        np.array([0, 0, np.nan, np.nan, np.nan]),
        np.zeros(2, np.int64),
        np.zeros((capacity, parameters.row_size)),
        np.zeros((capacity, parameters.estimate_size)),
        np.zeros((2, n)),
        np.zeros(parameters.member_count * n),
        np.zeros(n * n),
        np.zeros(n * n),
        np.zeros((2, FIRST_POINT_INPUT + parameters.input_count + len(parameters.step_floors))),
        np.zeros((2, parameters.output_count)),
        np.zeros((2, parameters.row_size)),
    )
