"""Synthetic tables for the speed benchmark, each with the settings that use one feature."""

import numpy as np
import pandas as pd
from common import Overrides

from hybridml.config.presets import make_settings
from hybridml.data.balances.reactor import fed_batch_runs

RATE_LAW = "k = k0 * exp(-E * (1 / T - 1 / 340)); order = CA ** 1.5; k * order"
STEADY_STATE = "0 = CA_in - y - tau * k * y * exp(learn(y)); guess(y) = CA_in / 2"


def make_static_table(row_count: int, feature_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(row_count + feature_count)
    x = rng.normal(size=(row_count, feature_count)).round(5)
    y = 2 * x[:, 0] + np.sin(2 * x[:, 1]) + np.abs(x[:, 2:]).mean(1) + rng.normal(0, 0.1, row_count)
    return pd.DataFrame(x).add_prefix("x").assign(y=y.round(5))


def make_static_case(name: str, scale: int) -> tuple[pd.DataFrame, Overrides]:
    has_time = name in ("lags", "feedback")
    frame = make_static_table((4_000 if has_time else 500) * scale, 3)
    if has_time:  # y follows one input five rows late, and drifts
        frame = frame.assign(t=frame.index, x1=frame["x1"].shift(-5, fill_value=0))
        frame["y"] += np.sin(frame.index / 200)
    return frame, {"data.target": "y", "data.mechanism": "2*x0"} | {
        "lags": {"model": "rpcate", "data.time": "t", "data.lags": "auto"},
        "feedback": {"model": "rpcate", "data.time": "t", "data.delay": 8},
        "learn": {"model": "learn", "data.mechanism": "2*x0 + learn(x1, x2)"},
        "equation": {"model": "equation"},
    }[name]


def make_reactor_case(name: str, scale: int) -> tuple[pd.DataFrame, Overrides]:
    data = make_settings({"data": "reactor"}).data
    keys = ("group", "time", "target", "constants", "mechanism")
    settings = {"model": "learn"} | {f"data.{key}": getattr(data, key) for key in keys}
    if name == "state filter":
        mechanism = data.mechanism.replace(" * exp(learn(S, T))", "")
        settings |= {"model": "none", "data.mechanism": mechanism, "data.delay": 1}
    return fed_batch_runs(15 * scale), settings


def make_rate_case(name: str, scale: int) -> tuple[pd.DataFrame, Overrides]:
    rng, row_count = np.random.default_rng(scale), 200 * scale
    T, CA = rng.uniform(310, 370, row_count), rng.uniform(0.2, 3, row_count)
    y = 2 * np.exp(-4_000 * (1 / T - 1 / 340)) * CA**1.5 * rng.normal(1, 0.02, row_count)
    frame, constants = pd.DataFrame({"T": T, "CA": CA, "y": y}), {"k0": 1, "E": 3_000}
    settings = {"model": "none", "data.target": "y", "data.mechanism": RATE_LAW}
    if name == "per_group":
        lots = np.arange(row_count) // 20
        frame = frame.assign(lot=lots, y=y * rng.lognormal(0, 0.2, row_count)[lots])
        constants["k0"] = {"start": 1, "low": 0, "per_group": True}
        settings["data.group"] = "lot"
    elif name in ("auto", "term search"):
        frame["y"] /= 1 + 0.4 * CA
        settings |= {"model": "auto", "model.term_search": name == "term search"}
    return frame, settings | {"data.constants": constants}


def make_implicit_case(_name: str, scale: int) -> tuple[pd.DataFrame, Overrides]:
    rng, row_count = np.random.default_rng(scale), 200 * scale
    outlet, tau = rng.uniform(0.2, 3, row_count), rng.uniform(0.5, 4, row_count)
    feed = outlet + tau * outlet / (1 + 0.5 * outlet)
    frame = pd.DataFrame({"CA_in": feed, "tau": tau, "y": outlet * rng.normal(1, 0.01, row_count)})
    settings = {"data.mechanism": STEADY_STATE, "data.constants": {"k": {"start": 1, "low": 0}}}
    return frame, {"model": "learn", "data.target": "y"} | settings


# Each takes the feature's name, and a multiple of the usual size.
CASE_FACTORIES = {
    **dict.fromkeys(("lags", "feedback", "learn", "equation"), make_static_case),
    **dict.fromkeys(("balances", "state filter"), make_reactor_case),
    **dict.fromkeys(("constants", "per_group", "auto", "term search"), make_rate_case),
    "implicit": make_implicit_case,
}
