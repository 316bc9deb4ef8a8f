"""The split plan, and the replicates that it keeps together."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_batch_table, make_curved_table, make_dataset

from hybridml.data.replicates import find_replicates


def make_experiment_table():
    return make_curved_table(200).assign(
        g=np.arange(200) % 20, t=np.random.default_rng(0).permutation(200) // 4
    )


def compute_tests_and_folds(frame, overrides):
    dataset, _ = make_dataset(frame, {"data.features": ["a", "b"], **overrides})
    return dataset.plan.tests, dataset.create_folds(5).scored_by


def test_a_group_column_selects_the_group_split_and_folds():
    frame = make_experiment_table()
    (test,), folds = compute_tests_and_folds(frame, {"data.group": "g"})
    assert test.sum() == 40
    assert (frame.assign(test=test, fold=folds).groupby("g")[["test", "fold"]].nunique() == 1).all(
        axis=None
    )


def test_a_time_column_selects_the_time_split_and_contiguous_folds():
    frame = make_experiment_table()
    (test,), folds = compute_tests_and_folds(frame, {"data.time": "t"})
    assert frame["t"][test].min() > frame["t"][~test].max()
    assert (np.diff(folds[frame["t"].argsort()]) >= 0).all() and folds.max() == 4


@pytest.mark.parametrize(("side", "sign"), [("top", 1), ("bottom", -1)])
def test_extrapolate_holds_out_one_end(side, sign):
    frame = make_experiment_table()
    (test,), _ = compute_tests_and_folds(
        frame, {"split": "extrapolate", "split.column": "b", "split.side": side}
    )
    assert (sign * frame["b"])[test].min() > (sign * frame["b"])[~test].max()


def test_kfold_tests_each_row_once():
    tests, _ = compute_tests_and_folds(make_experiment_table(), {"split": "kfold"})
    assert len(tests) == 5 and (np.sum(tests, axis=0) == 1).all()


def test_identical_inputs_share_a_partition_and_row_order_never_matters():
    frame = pd.concat([make_curved_table(50)] * 3, ignore_index=True).assign(y=np.arange(150.0))
    (test,), folds = compute_tests_and_folds(frame, {})
    assert (test.reshape(3, 50) == test[:50]).all() and (folds.reshape(3, 50) == folds[:50]).all()
    assert (compute_tests_and_folds(frame[::-1], {})[0][0] == test[::-1]).all()
    assert (compute_tests_and_folds(frame, {"split.seed": 1})[0][0] != test).any()


def test_the_plan_ignores_the_features_the_mechanism_and_the_rows_that_they_cannot_use():
    frame = make_curved_table(200).assign(
        machine=list("ABCD") * 50, c=np.random.default_rng(1).normal(size=200)
    )
    frame.loc[::7, "c"] = np.nan
    parts = []
    for overrides in (
        {"data.features": ["a", "b"]},
        {"data.features": ["machine"], "data.mechanism": None},
        {"data.features": ["c"], "data.mechanism": "sqrt(a - 1.2)"},
    ):
        dataset, _ = make_dataset(frame, overrides)
        training, test = dataset.split_rows(*dataset.plan.tests)
        folds = pd.Series(training.create_folds(5).scored_by, training.positions)
        parts.append(pd.concat([folds, pd.Series(-1, test.positions)]))
    assert len(parts[2]) < len(parts[1]) == 200
    for other in parts[1:]:
        assert other.equals(parts[0][other.index])
    assert frame["machine"].groupby(parts[1]).nunique().eq(4).all()


def test_a_table_of_categories_alone_is_split_within_them():
    frame = make_curved_table(160)[["y"]].assign(machine=list("ABCDEFGH") * 20)
    (test,) = make_dataset(frame, {"data.mechanism": None})[0].plan.tests
    assert test.sum() == 32 and frame["machine"][~test].nunique() == 8


@pytest.mark.parametrize("scatter", [0, 1e-6, 1e-3, 1e-2])
@pytest.mark.parametrize("unrelated_column", [False, True])
def test_replicates_stay_together_by_default(scatter, unrelated_column):
    for seed in range(5):
        frame = make_batch_table(seed, scatter)
        if unrelated_column:
            frame["room"] = np.random.default_rng(seed + 50).normal(20, 2, 100)
        dataset, _ = make_dataset(frame, {"data.features": ["a", "b"]})
        for labels in (*dataset.plan.tests, dataset.create_folds(5).scored_by):
            assert (labels.reshape(20, 5) == labels[::5, None]).all()
        assert "100 rows are replicates" in dataset.plan.notes[0]


def test_replicates_give_no_spurious_gain_and_their_intervals_hold_for_new_batches():
    fits = [fit_model(make_batch_table(seed)) for seed in range(6)]
    assert not any(fit.gain.clear for fit in fits)
    fresh = pd.concat(fit.model.predict(make_batch_table(99, count=200)) for fit in fits)
    assert fresh["y"].between(fresh["lower"], fresh["upper"]).mean() > 0.87


@pytest.mark.parametrize("columns", [1, 2, 3, 10])
def test_scattered_rows_are_not_replicates(columns):
    rng = np.random.default_rng(columns)
    for rows in (30, 200, 1500):
        for draw in (rng.uniform, rng.normal, rng.lognormal):
            labels = find_replicates(pd.DataFrame(draw(size=(rows, columns))), np.zeros(rows))
            assert len(set(labels)) == rows


def test_a_factorial_design_and_sweeps_on_a_few_machines_are_not_replicates():
    design = pd.MultiIndex.from_product([np.arange(5.0)] * 3).to_frame(index=False)
    sweeps = pd.MultiIndex.from_product([np.arange(6.0), np.linspace(0, 1, 80)]).to_frame(
        index=False
    )
    for frame in (design, sweeps):
        assert len(set(find_replicates(frame, np.zeros(len(frame))))) == len(frame)
