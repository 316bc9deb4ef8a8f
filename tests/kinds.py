"""One small synthetic problem for each kind of model. All have the input a and the target y."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from helpers import MODELS, fit_model, make_curved_table, make_fast_overrides
from scipy.special import lambertw


def generate_table(seed):
    return make_curved_table(60, seed)


def generate_groups(seed):
    """Twenty groups, each with its own slope."""
    frame, rng = make_curved_table(80, seed), np.random.default_rng(seed)
    slopes = rng.lognormal(np.log(2), 0.03, 20).repeat(4)
    runs = np.repeat([f"r{seed}-{number}" for number in range(20)], 4)
    return frame.assign(run=runs, y=slopes * frame["a"] + 5 + rng.normal(0, 0.02, len(frame)))


def generate_steady_states(seed):
    """y solves y exp(y) = a + sin(2 b) / 2."""
    frame, rng = make_curved_table(60, seed), np.random.default_rng(seed)
    roots = lambertw(frame["a"] + np.sin(2 * frame["b"]) / 2).to_numpy().real
    return frame.assign(y=roots + rng.normal(0, 0.003, len(frame)))


def generate_log(seed, row_count=300):
    """Hourly rows, in which y follows a with a dead time of 2 h."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(1, 3, (2, row_count + 2))
    y = 5 + 2 * a[:-2] + np.sin(2 * b[2:]) + rng.normal(0, 0.05, row_count)
    return pd.DataFrame({"t": np.arange(row_count, dtype=float), "a": a[2:], "b": b[2:], "y": y})


def generate_runs(seed, run_count=20):
    """dy/dt = a² − 0.3 y in closed form, with a constant within each run."""
    rng, t = np.random.default_rng(seed), np.arange(9.0)
    runs = []
    for number, a in enumerate(rng.permutation(np.linspace(1, 2, run_count))):
        y = a**2 / 0.3 + (rng.uniform(14, 18) - a**2 / 0.3) * np.exp(-0.3 * t)
        y += rng.normal(0, 0.05, len(t))
        runs.append(pd.DataFrame({"run": f"r{number}", "t": t, "a": a, "y": y}))
    return pd.concat(runs, ignore_index=True)


class Kind(NamedTuple):
    generate: Callable[[int], pd.DataFrame]
    overrides: dict


LEARN = {"model": "learn", "members": 3, "steps": 30}
GP = {"model": "gp", "members": 3}
LOG = {"data.time": "t", "data.units": {"t": "h"}, "data.lags": 3, "data.mechanism": "5"}
RUNS = {"data.time": "t", "data.units": {"t": "h"}, "data.group": "run", "data.constants": {"k": 1}}
PER_GROUP = {"data.constants": {"k": {"start": 1, "low": 0, "per_group": True}, "c": 1}}
IMPLICIT = "0 = y * exp(y) - a - learn(b)\nguess(y) = 1"

TABLE_KINDS = {name: Kind(generate_table, make_fast_overrides(name)) for name in MODELS} | {
    "constants": Kind(
        generate_table,
        {"model": "none", "data.mechanism": "k * a + c", "data.constants": {"k": 1, "c": 1}},
    ),
    "per_group": Kind(
        generate_groups,
        {"model": "none", "data.mechanism": "k * a + c", "data.group": "run"} | PER_GROUP,
    ),
    "learn": Kind(generate_table, LEARN | {"data.mechanism": "2 * a + 5 + learn(a, b)"}),
    "learn_with_residual": Kind(generate_table, GP | {"data.mechanism": "2 * a + 5 + learn(a)"}),
    "implicit": Kind(generate_steady_states, LEARN | {"data.mechanism": IMPLICIT}),
}
LOG_KINDS = {
    "lags": Kind(generate_log, LOG | GP),
    "feedback": Kind(generate_log, LOG | GP | {"data.delay": 2}),
    "learn_with_lags": Kind(generate_log, LOG | LEARN | {"data.mechanism": "5 + learn(a, b)"}),
}
RUN_KINDS = {
    "balances": Kind(
        generate_runs, RUNS | {"model": "none", "data.mechanism": "dy/dt = a ** 2 - k * y"}
    ),
    "balances_per_group": Kind(
        generate_runs, RUNS | LEARN | PER_GROUP | {"data.mechanism": "dy/dt = c + learn(a) - k * y"}
    ),
    "state_filter": Kind(
        generate_runs,
        RUNS | LEARN | {"data.mechanism": "dy/dt = learn(a) - k * y", "data.delay": 2},
    ),
    "balances_with_learn": Kind(
        generate_runs, RUNS | LEARN | {"data.mechanism": "dy/dt = learn(a) - k * y"}
    ),
    "balances_with_residual": Kind(
        generate_runs, RUNS | GP | {"data.mechanism": "dy/dt = 1.5 * a - k * y"}
    ),
}
KINDS = TABLE_KINDS | LOG_KINDS | RUN_KINDS


def fit_kind(name, frame):
    return fit_model(frame, KINDS[name].overrides)


@cache
def get_fit(name):
    """The kind fitted on its frame of seed 0."""
    return fit_kind(name, KINDS[name].generate(0))
