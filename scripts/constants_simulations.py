"""The simulated problems of bench_constants.py. Their truths come from closed forms and SciPy."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from hybridml import HybridRegressor


def generate_rates(rng: np.random.Generator) -> pd.DataFrame:
    """15 rates of an Arrhenius law."""
    temperatures = np.linspace(300, 360, 15)
    exact = 2e7 * np.exp(-55e3 / (8.314 * temperatures))
    return pd.DataFrame({"T": temperatures, "y": rng.normal(exact, 0.004)})


def generate_growth(rng: np.random.Generator) -> pd.DataFrame:
    """Six logistic runs, whose first measurements are as noisy as the other seven."""
    runs, t = np.arange(6).repeat(8), np.tile(np.arange(8.0), 6)
    exact = 10 / (1 + (10 / rng.uniform(0.8, 2, 6)[runs] - 1) * np.exp(-0.7 * t))
    return pd.DataFrame({"run": runs, "t": t, "y": rng.normal(exact, 0.2)})


def generate_batches(rng: np.random.Generator) -> pd.DataFrame:
    """Ten decays of six measurements, with a normal amplitude and a log-normal rate."""
    runs, t = np.arange(10).repeat(6), np.tile([0, 1, 2, 4, 6, 9.0], 10)
    amplitudes, rates = rng.normal(10, 1, 10)[runs], rng.lognormal(np.log(0.4), 0.3, 10)[runs]
    exact = 2 + amplitudes * np.exp(-rates * t)
    return pd.DataFrame({"run": runs, "t": t, "y": rng.normal(exact, 0.2)})


def make_overrides(mechanism: str, constants: dict, **data: str) -> dict:
    data = {"target": "y", "mechanism": mechanism, "constants": constants, **data}
    return {f"data.{key}": value for key, value in data.items()}


GROUP_CONSTANTS = {
    "a": {"start": 5, "per_group": True},
    "k": {"start": 1, "low": 0, "per_group": True},
    "c": 1,
}
# The generator, the settings and the true constants of each coverage study.
STUDIES = {
    "static": (
        generate_rates,
        make_overrides("A * exp(-E / (8.314 * T))", {"A": 1e6, "E": 4e4}),
        {"A": 2e7, "E": 55e3},
    ),
    "noisy_starts": (
        generate_growth,
        make_overrides("dy/dt = r * y * (1 - y / K)", {"r": 1, "K": 5}, time="t", group="run"),
        {"r": 0.7, "K": 10},
    ),
    "per_group": (
        generate_batches,
        make_overrides("c + a * exp(-k * t)", GROUP_CONSTANTS, group="run"),
        {"a": 10, "k": 0.4, "c": 2},
    ),
}
RATE_LAWS = {
    "saturating": lambda c: 0.8 * c / (1 + c),
    "power": lambda c: 0.5 * c**1.5,
    "inhibited": lambda c: 0.8 * c / (1 + 0.3 * c) ** 2,
}
TANK = "rate = k * CA * exp(learn(CA)); 0 = CA_in - CA - tau * rate; guess(CA) = CA_in"


def extrapolate_tank(law: str, seed: int) -> np.ndarray:
    """Relative errors at twice the longest of 60 residence times, after training on 1% noise.

    The feeds are the upper half of those in training, so that the outlets stay within the data.
    """

    def solve_outlets(rows: pd.DataFrame) -> np.ndarray:
        def compute_balance(outlet: float, feed: float, tau: float) -> float:
            return feed - outlet - tau * RATE_LAWS[law](outlet)

        return np.array([brentq(compute_balance, 0, row[0], tuple(row)) for row in rows.to_numpy()])

    rng = np.random.default_rng(seed)
    training = pd.DataFrame({"CA_in": rng.uniform(0.5, 4, 60), "tau": rng.uniform(0.5, 5, 60)})
    outlets = pd.Series(solve_outlets(training) * rng.normal(1, 0.01, 60), name="CA")
    options = {"data.constants": {"k": {"start": 1, "low": 0}}}
    estimator = HybridRegressor(mechanism=TANK, options=options).fit(training, outlets)
    test = pd.DataFrame({"CA_in": np.linspace(2.25, 4, 8), "tau": 2 * training["tau"].max()})
    return estimator.predict(test) / solve_outlets(test) - 1
