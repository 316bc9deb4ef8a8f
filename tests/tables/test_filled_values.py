"""Lab samples are recovered from held or interpolated columns, and real signals are unchanged."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from hybridml.tables.filled_values import recover_samples
from hybridml.tables.options import TableOptions
from hybridml.tables.table import Table

ROWS = np.arange(1_500)


def recover(values, inputs=None, **options):
    inputs = np.random.default_rng(9).normal(size=len(values)) if inputs is None else inputs
    table = Table(pd.DataFrame({"t": np.arange(len(values)), "x": inputs, "y": values}))
    table, methods = recover_samples(table, TableOptions(["y"], "t", **options))
    return pd.Series(table.read_numbers("y")).dropna(), methods.get("y")


def make_samples(seed, interval, is_regular):
    rng = np.random.default_rng(seed)
    times = np.arange(interval, len(ROWS) - interval, interval, dtype=float)
    if not is_regular:
        times += rng.uniform(-0.2, 0.2, len(times)) * interval
    return times, rng.normal(20, 2, len(times)).round(2)


@pytest.mark.parametrize("decimals", [2, 3, 12])
@pytest.mark.parametrize(
    ("interval", "is_regular"), [(3, True), (12, True), (12, False), (48, False)]
)
@pytest.mark.parametrize("seed", range(2))
def test_interpolated_samples_are_recovered(seed, interval, is_regular, decimals):
    times, values = make_samples(seed, interval, is_regular)
    samples, method = recover(np.interp(ROWS, times, values).round(decimals))
    nearest = np.abs(samples.index.to_numpy()[:, None] - times).argmin(axis=1)
    is_correct = (np.abs(samples.index - times[nearest]) < 2) & (
        np.abs(samples - values[nearest]) < 0.06
    )
    assert method == "interpolated" and len(samples) <= 1.05 * len(times)
    assert is_correct.sum() >= (0.99 if decimals == 12 else 0.8) * len(times)


@pytest.mark.parametrize(("is_regular", "scale"), [(True, 1), (False, 1), (True, 0.005)])
def test_held_samples_are_recovered(is_regular, scale):
    times, values = make_samples(0, 12, is_regular)
    expected = pd.Series((scale * values).round(2), np.ceil(times).astype(int))
    samples, method = recover(expected.reindex(ROWS).ffill().fillna(-1).to_numpy())
    assert method == "held" and samples.to_dict() == expected[expected.diff() != 0].to_dict()


def test_a_short_table_is_recovered_only_if_training_showed_the_method():
    values = np.interp(np.arange(30), [-5, 8, 20], [1, 3, 2.5])
    assert recover(values)[1] is None
    samples, _ = recover(values, fill_methods={"y": "interpolated"})
    assert samples.to_dict() == pytest.approx({8: 3, 20: 2.5})


def make_signals(seed):
    rng = np.random.default_rng(seed)
    slow = lfilter([0.05], [1, -0.995], rng.normal(size=len(ROWS)))
    setpoints = rng.normal(size=30).repeat(50)
    return {
        "sine": np.sin(ROWS / (30 + 70 * seed)),
        "ramp": ROWS / 700,
        "decay": np.exp(-(ROWS % 150) / 60),
        "random walk": slow,
        "smooth": lfilter([0.001], np.poly([0.97, 0.97]), 8 * rng.normal(size=len(ROWS))),
        "clipped": np.maximum(slow - np.quantile(slow, 0.7), 0),
        "step response": lfilter([0.1], [1, -0.9], setpoints),
        "alarm": (slow > np.median(slow)) * 1.0,
    }


@pytest.mark.parametrize("step", [1e-9, 1e-4, 1e-3, 0.01, 0.0244, 0.1, 0.5])
@pytest.mark.parametrize("seed", range(2))
def test_online_signals_are_unchanged(seed, step):
    methods = {
        name: recover(np.round(10 + step * np.round(signal / step), 10))[1]
        for name, signal in make_signals(seed).items()
    }
    assert {name: method for name, method in methods.items() if method} == {}


def test_designed_steps_and_ramps_are_unchanged():
    levels = np.random.default_rng(0).normal(size=30)
    for inputs in (levels.repeat(50), np.interp(ROWS, ROWS[::50], levels)):
        assert recover(2 * inputs + 1, inputs)[1] is None
