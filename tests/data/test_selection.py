"""Which columns become features, and which leak the target."""

import numpy as np
import pytest
from helpers import make_curved_table, make_dataset, read_metrics

from hybridml import HybridRegressor
from hybridml.errors import InputError

DERIVED = {
    "copy": lambda y, m: y,
    "rounded": lambda y, m: y.round(1),
    "milli": lambda y, m: 1000 * y,
    "kelvin": lambda y, m: y + 273.15,
    "y in lb": lambda y, m: 2.20462 * y,
    "log_y": lambda y, m: np.log(y),
    "difference": lambda y, m: (m - y).round(3),
    "size": lambda y, m: (m - y).abs(),
    "ratio": lambda y, m: (y / m).round(3),
    "inverse": lambda y, m: m / y,
    "percent": lambda y, m: (100 * (m - y) / y).round(1),
}


@pytest.mark.parametrize("name", DERIVED)
def test_a_column_computed_from_the_target_is_left_out_or_refused(name):
    frame = make_curved_table(60)
    frame[name] = DERIVED[name](frame["y"], 2 * frame["a"] + 5)
    frame["y"] = frame["y"].round(4)
    dataset, _ = make_dataset(frame)
    assert (
        list(dataset.selection.formulas) == ["a", "b"] and "target" in dataset.unused_columns[name]
    )
    for feature in (name, f"2 * `{name}`"):
        with pytest.raises(InputError, match=f"'{name}' cannot be a feature"):
            make_dataset(frame, {"data.features": ["a", feature]})


def test_a_close_sensor_and_the_input_of_an_exact_law_stay_features():
    frame = make_curved_table(60).assign(y=lambda f: 3 * f["b"] + 1)
    frame["analyser"] = frame["y"] + np.random.default_rng(0).normal(0, 0.005, 60)
    assert list(make_dataset(frame, {"data.mechanism": None})[0].selection.formulas) == [
        "a",
        "b",
        "analyser",
    ]


def test_the_estimator_excludes_a_copy_of_the_target_with_a_note():
    frame = make_curved_table(40)
    estimator = HybridRegressor("gp").fit(frame.rename(columns={"y": "z"}), frame["y"])
    assert estimator.model_.pipeline.inputs.columns == ["a", "b"]
    assert estimator.notes_ == ["left out 'z': it is a copy of the target"]


def test_train_lists_every_column_that_it_does_not_use(cli, on_curved):
    frame = make_curved_table(200).assign(
        Number=np.arange(200) + 1, Remarks=["ok"] * 17 + [""] * 183
    )
    frame.assign(**{"Run time": np.arange(200) * 7 % 31}).to_csv("runs.csv", index=False)
    printed = cli("train", *on_curved, "model=gp", "out=run").out
    metrics = read_metrics("run")
    assert metrics["features"] == ["a", "b", "Run time"] and metrics["rows"]["left_out"] == 0
    assert "Not used: 'Number'" in printed and "Not used: 'Remarks'" in printed


def test_too_many_features_are_refused_before_any_is_read():
    frame = make_curved_table(20).assign(**{f"x{i}": "unreadable 1,234" for i in range(3)})
    with pytest.raises(InputError, match="501 features are over the limit"):
        make_dataset(frame, {"data.features": [f"x{i}" for i in range(501)]})


@pytest.mark.parametrize("header", ["T (K)", "T [K]", "t"])
def test_a_python_mechanism_reads_the_column_that_its_argument_names(header):
    frame = make_curved_table(20).rename(columns={"a": header})
    dataset, _ = make_dataset(frame, {"data.features": ["b"]}, function=lambda T: 2 * T)
    assert dataset.mechanism.columns == [header] and not dataset.mechanism.takes_frame
