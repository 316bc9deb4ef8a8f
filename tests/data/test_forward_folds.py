import numpy as np
import pandas as pd
import pytest
from helpers import make_curved_table, make_dataset
from plants import SENSOR, add_dates, make_plant

from hybridml import InputError
from hybridml.data.neighbours import describe_autocorrelation


def make_sensor_dataset(frame, overrides=None):
    return make_dataset(frame, SENSOR | (overrides or {}))[0]


@pytest.mark.parametrize(("delay", "gap"), [(None, 1), (7, 7), ("2h", 12)])
def test_each_fold_and_the_test_follow_their_training_rows_by_the_delay(delay, gap):
    frame = add_dates(make_plant(300)).sample(frac=1, random_state=0)
    dataset = make_sensor_dataset(frame, {"data.delay": delay, "data.lags": 0})
    training, test = dataset.split_rows(*dataset.plan.tests)
    assert test.times.min() - training.times.max() == 600 * gap

    folds, times = training.create_folds(5), training.times
    assert len(folds) == 5
    assert (folds.scored_by >= 0).mean() == pytest.approx(0.7, abs=0.01)
    for fold, training_mask in enumerate(folds.trains):
        np.testing.assert_array_equal(
            training_mask, times <= times[folds.scored_by == fold].min() - 600 * gap
        )


def make_grouped_dataset(count, offset):
    parts = [make_plant(40, k).assign(run=k, t=np.arange(40) + offset * k) for k in range(count)]
    return make_sensor_dataset(pd.concat(parts), {"data.group": "run"})


@pytest.mark.parametrize(("count", "offset"), [(12, 100), (2, 0)])
def test_successive_runs_and_parallel_lines_are_validated_forward(count, offset):
    dataset = make_grouped_dataset(count, offset)
    folds = dataset.create_folds(3)
    for fold, training_mask in enumerate(folds.trains):
        assert dataset.times[training_mask].max() < dataset.times[folds.scored_by == fold].min()
    assert len(folds) == 3


def test_batches_with_separate_time_origins_are_held_out_whole():
    dataset = make_grouped_dataset(12, offset=0)
    assert (
        pd.Series(dataset.create_folds(3).scored_by).groupby(dataset.groups).nunique().eq(1).all()
    )


def test_the_order_of_the_rows_can_be_the_time():
    dataset = make_sensor_dataset(make_plant(100).drop(columns="t"), {"data.time": "row"})
    assert dataset.split_rows(*dataset.plan.tests)[1].positions.tolist() == list(range(80, 100))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data.time": None}, "data.lags needs data.time"),
        ({"data.delay": "2h"}, "needs dates"),
        ({"data.delay": 0}, "rows from 1"),
        ({"data.lags": "soon"}, "should be auto"),
        ({"split": "random"}, "use split=time"),
        ({"data.features": ["a", "lag(y, 1)"]}, "set data.delay"),
        ({"data.features": ["lag(c, 1)"]}, "'c'"),
        ({"data.features": ["lag(a, 99999)"]}, "limit"),
        (
            {"data.time": None, "data.lags": 0, "data.delay": None, "data.mechanism": "lag(a, 1)"},
            r"lag\(a, 1\) needs data.time",
        ),
    ],
)
def test_invalid_settings_raise_input_error(overrides, cause):
    with pytest.raises(InputError, match=cause):
        make_sensor_dataset(make_plant(50), overrides)


def test_only_a_log_that_is_split_at_random_is_warned_of():
    walks = np.random.default_rng(0).normal(size=(400, 3)).cumsum(0)
    log = pd.DataFrame(walks, columns=["a", "b", "y"])
    assert "data.time" in describe_autocorrelation(make_dataset(log)[0])
    assert describe_autocorrelation(make_dataset(log, {"data.time": "row"})[0]) is None
    for frame in (make_curved_table(400), make_curved_table(400, noise=0).sort_values("a")):
        assert describe_autocorrelation(make_dataset(frame)[0]) is None
