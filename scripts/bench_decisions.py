"""The studies of `optimize` and `suggest`, against known truths, published pools and BoTorch.

    python scripts/bench_decisions.py [reactor limits hybrid botorch speed design barrel arylation]

The pools are read from $HYBRIDML_BENCHMARKS/reference. `botorch` and `speed` need BoTorch.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import joblib
import numpy as np
import pandas as pd
import torch
from common import BENCHMARK_DATA, OUTPUTS, publish_table
from scipy.integrate import solve_ivp
from scipy.optimize import differential_evolution
from scipy.stats import qmc

from hybridml import HybridRegressor, InputError
from hybridml.config.presets import make_settings
from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.estimation.fit import create_dataset, fit
from hybridml.estimation.observations import collect_observations
from hybridml.tables.table import Table

Ranges = dict[str, tuple[float, float]]
Row = dict[str, float]


def sample_hypercube(ranges: Ranges, count: int, rng: np.random.Generator) -> pd.DataFrame:
    units = qmc.LatinHypercube(len(ranges), rng=rng).random(count)
    return pd.DataFrame(qmc.scale(units, *zip(*ranges.values(), strict=True)), columns=[*ranges])


# The batch reactor A → B → C.

TIMES = np.linspace(0, 1, 21)
BALANCES = "k1 = a1 * exp(-E1 / T)\ndA/dt = -k1 * A ** 2\ndB/dt = k1 * A ** 2 - k2 * B\n"
BALANCES += "A(0) = 1\nB(0) = 0\n"
SECOND_RATES = {
    "fitted constants": ("none", "k2 = a2 * exp(-E2 / T)", {"a2": 1e5, "E2": 4500}),
    "one rate learned": ("learn", "k2 = a2 * exp(learn(T))", {"a2": 0.5}),
}


def simulate_reactor(temperatures: np.ndarray) -> np.ndarray:
    """A and B (times, 2), for the temperature that is held from each of `TIMES` on."""
    states = [np.array([1.0, 0.0])]
    for temperature in temperatures[:-1]:
        k1, k2 = 4000 * np.exp(-2500 / temperature), 620000 * np.exp(-5000 / temperature)

        def compute_rates(_: float, x: np.ndarray, k1: float = k1, k2: float = k2) -> list[float]:
            return [-k1 * x[0] ** 2, k1 * x[0] ** 2 - k2 * x[1]]

        states.append(
            solve_ivp(compute_rates, TIMES[:2], states[-1], rtol=1e-8, atol=1e-10).y[:, -1]
        )
    return np.array(states)


def study_reactor(seed: int) -> Row:
    """The true final B of the best profile, from 12 isothermal runs with noise of 0.01."""
    rng, runs, row = np.random.default_rng(seed), [], {}
    for number, temperature in enumerate(np.linspace(298, 398, 12)):
        states = simulate_reactor(np.full(len(TIMES), temperature))[::2]
        a, b = rng.normal(states, 0.01).T
        runs.append(
            pd.DataFrame({"run": number, "t": TIMES[::2], "T": temperature, "A": a, "B": b})
        )
    frame = pd.concat(runs, ignore_index=True)
    for name, (model, rate, constants) in SECOND_RATES.items():
        options = {"data.time": "t", "data.constants": {"a1": 1000, "E1": 2000} | constants}
        estimator = HybridRegressor(model, BALANCES + rate, options=options)
        estimator.fit(frame[["t", "T"]], frame[["A", "B"]], frame["run"])
        best = estimator.model_.optimize(
            pd.DataFrame({"t": TIMES}), maximize="B", vary={"T": (298, 398)}, profile=["T"]
        )
        row[name] = simulate_reactor(best["T"].to_numpy())[-1, 1]
    return row


# Made-up processes. Each seed draws its own truth, of which the equations know only a part.

RANGES = {"T": (320.0, 400.0), "tau": (1.0, 10.0), "c": (0.5, 2.0), "pH": (4.0, 9.0)}
SERIES_KINETICS = """
    k1 = a1 * c * exp(-5000 * (1 / T - 1 / 360))
    k2 = a2 * exp(-9000 * (1 / T - 1 / 360))
    product = k1 * tau / (1 + k1 * tau) / (1 + k2 * tau)
    impurity = k2 * tau * product
"""
SERIES_CONSTANTS = {"a1": {"start": 0.5, "low": 0}, "a2": {"start": 0.05, "low": 0}}
NOISE = 0.005


def create_process(rng: np.random.Generator) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """A stirred tank with other activation energies, a saturating catalyst and a best pH."""
    a1, a2, e1, e2 = np.array([1, 0.05, 5000, 9000]) * rng.lognormal(0, [0.3, 0.3, 0.15, 0.15])
    best_ph, saturation, order = rng.uniform([5, 0.2, 0.3], [8, 0.8, 1])

    def simulate(x: pd.DataFrame) -> pd.DataFrame:
        temperature, tau, c, ph = (np.asarray(x[name]) for name in RANGES)
        inverse = 1 / temperature - 1 / 360
        k1 = a1 * c / (1 + saturation * c) * np.exp(-e1 * inverse - ((ph - best_ph) / 3) ** 2)
        k2 = a2 * c**order * np.exp(-e2 * inverse)
        product = k1 * tau / (1 + k1 * tau) / (1 + k2 * tau)
        return pd.DataFrame({"product": product, "impurity": k2 * tau * product})

    return simulate


def find_true_maximum(objective: Callable[[pd.DataFrame], pd.Series]) -> float:
    result = differential_evolution(
        lambda x: -objective(dict(zip(RANGES, x, strict=True))).to_numpy(),
        list(RANGES.values()),
        vectorized=True,
        updating="deferred",
        tol=1e-5,
        polish=False,
        rng=0,
    )
    return float(-result.fun)


def study_limits(seed: int) -> Row:
    """The most product with an impurity of at most 0.05, from 40 runs."""
    rng = np.random.default_rng(seed)
    simulate, x = create_process(rng), sample_hypercube(RANGES, 40, rng)
    y, options = (
        simulate(x) + rng.normal(0, NOISE, (len(x), 2)),
        {"data.constants": SERIES_CONSTANTS},
    )
    model = HybridRegressor("gp", SERIES_KINETICS, options=options).fit(x, y).model_
    try:
        best = model.optimize(maximize="product", vary=RANGES, subject_to=["impurity <= 0.05"])
    except InputError:
        return {"refused": 1}
    truth = simulate(best).iloc[0]
    maximum = find_true_maximum(lambda x: simulate(x).eval("product - 9 * (impurity > 0.05)"))
    share = truth["product"] / maximum
    return {"refused": 0, "limit holds": truth["impurity"] <= 0.05, "share of the best": share}


def suggest_with_botorch(x: pd.DataFrame, y: np.ndarray, count: int) -> pd.DataFrame:
    """The default Gaussian process and qLogEI, with the search settings of BoTorch's tutorials."""
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    bounds = torch.tensor(list(RANGES.values()), dtype=torch.float64).T
    inputs, outputs = torch.tensor(x.to_numpy()), torch.tensor(y)[:, None]
    model = SingleTaskGP(inputs, outputs, input_transform=Normalize(len(RANGES), bounds=bounds))
    with warnings.catch_warnings(action="ignore"):
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = qLogExpectedImprovement(model, outputs.max())
        points = optimize_acqf(acquisition, bounds, count, num_restarts=10, raw_samples=512)[0]
    return pd.DataFrame(points.numpy(), columns=x.columns)


def suggest_with_equations(x: pd.DataFrame, y: np.ndarray, count: int) -> pd.DataFrame:
    estimator = HybridRegressor(
        "gp", SERIES_KINETICS + "product", options={"data.constants": SERIES_CONSTANTS}
    )
    model = estimator.fit(x, pd.Series(y, name="y")).model_
    return model.suggest(count, maximize="y", vary=RANGES)[list(RANGES)]


def run_campaign(seed: int, suggest: Callable, budget: int) -> Row:
    """The regret of the best experiment, after 4 of a Latin hypercube and each further 4."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    simulate, x = create_process(rng), sample_hypercube(RANGES, 4, rng)
    noise, maximum = (
        rng.normal(0, NOISE, budget),
        find_true_maximum(lambda x: simulate(x)["product"]),
    )
    while len(x) < budget:
        y = simulate(x)["product"].to_numpy() + noise[: len(x)]
        x = pd.concat([x, suggest(x, y, 4)], ignore_index=True)
    regrets = maximum - simulate(x)["product"].cummax()
    return {f"regret after {count}": regrets[count - 1] for count in range(8, budget + 1, 4)}


def study_hybrid(seed: int) -> Row:
    return run_campaign(seed, suggest_with_equations, 16)


def study_botorch(seed: int) -> Row:
    return run_campaign(seed, suggest_with_botorch, 24)


def study_speed(seed: int) -> Row:
    """Seconds of CPU time for a fit to 100 rows and five suggestions."""
    rng = np.random.default_rng(seed)
    simulate, x = create_process(rng), sample_hypercube(RANGES, 100, rng)
    y, row = simulate(x)["product"].to_numpy() + rng.normal(0, NOISE, len(x)), {}
    for name, suggest in {
        "hybridml": suggest_with_equations,
        "BoTorch": suggest_with_botorch,
    }.items():
        if not seed:
            suggest(x[:10], y[:10], 1)  # imports and compilation
        start = time.process_time()
        suggest(x, y, 5)
        row[name] = time.process_time() - start
    return row | {"ratio": row["hybridml"] / row["BoTorch"]}


# The constants of a rate law.

RATE_LAW = "k * exp(-E * (1 / T - 1 / 350)) * a * b / (1 + Ka * a + Kb * b) ** 2"
RATE_RANGES = {"T": (320.0, 380.0), "a": (0.1, 5.0), "b": (0.1, 5.0)}
RATE_CONSTANTS = {"k": 4.0, "E": 4000.0, "Ka": 1.0, "Kb": 0.5}


def compute_rate(x: pd.DataFrame, constants: np.ndarray) -> np.ndarray:
    (k, energy, ka, kb), (temperature, a, b) = constants, x[list(RATE_RANGES)].to_numpy().T
    return k * np.exp(-energy * (1 / temperature - 1 / 350)) * a * b / (1 + ka * a + kb * b) ** 2


def study_design(seed: int) -> Row:
    """The confidence region's volume at the true constants, after 8 first runs and 8 more."""
    rng, truth = np.random.default_rng(seed), np.array([*RATE_CONSTANTS.values()])
    first, hypercube = (sample_hypercube(RATE_RANGES, 8, rng) for _ in range(2))
    y = pd.Series(compute_rate(first, truth) + rng.normal(0, 0.02, 8), name="rate")
    constants = {name: {"start": x / 2, "low": 0} for name, x in RATE_CONSTANTS.items()}
    model = (
        HybridRegressor("none", RATE_LAW, options={"data.constants": constants})
        .fit(first, y)
        .model_
    )

    def compute_volume(added: pd.DataFrame) -> float:
        x = pd.concat([first, added])
        slopes = np.array([compute_rate(x, truth * (1 + 1e-9j * e)).imag * 1e9 for e in np.eye(4)])
        return float(np.linalg.det(slopes @ slopes.T) ** -0.5)

    suggested = model.suggest(8, vary=RATE_RANGES)
    return {"volume over the hypercube's": compute_volume(suggested) / compute_volume(hypercube)}


# Published pools of measured experiments.


@cache
def load_pool(name: str) -> tuple[pd.DataFrame, Dataset, Settings]:
    problem = json.loads((BENCHMARK_DATA / "reference" / "pools.json").read_text())[name]
    data = {f"data.{key}": problem[key] for key in ("target", "features", "categorical")}
    settings = make_settings({"model": "gp", "split": "none", "validation": "none", **data})
    pool = pd.read_csv(BENCHMARK_DATA / "reference" / problem["file"])
    return pool, create_dataset(Table.from_frame(pool), settings, problem["target"])[0], settings


def search_pool(
    name: str, seed: int, start_count: int, batch_size: int, is_done: Callable[[pd.Series], bool]
) -> pd.Series:
    """The results of the experiments, in order.

    Without equations, `suggest` depends on a model through its observations alone. So each round
    replaces those, which takes a tenth of the time of a new fit.
    """
    pool, dataset, settings = load_pool(name)
    target, done = dataset.target, pool.sample(start_count, random_state=seed).index.to_numpy()
    model = fit(dataset.select_rows(done), settings).model
    while not is_done(pool[target][done]):
        model = replace(model, observations=collect_observations(dataset.select_rows(done)))
        candidates = pool.drop(index=done, columns=target)
        batch = model.suggest(batch_size, maximize=target, candidates=candidates)
        done = np.append(done, batch.index)
    return pool[target][done]


def study_barrel(seed: int) -> Row:
    threshold = load_pool("crossed_barrel")[0]["toughness"].nlargest(30).min()
    results = search_pool("crossed_barrel", seed, 2, 1, lambda y: (y >= threshold).sum() >= 24)
    return {"experiments to find 24 of the best 30": len(results)}


def study_arylation(seed: int) -> Row:
    results = search_pool("direct_arylation", seed, 5, 5, lambda y: len(y) >= 30)
    return {f"best yield after {count}": results.iloc[:count].max() for count in (20, 30)}


STUDIES = {name[6:]: study for name, study in globals().items() if name.startswith("study_")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=30)
    arguments, memory = parser.parse_args(), joblib.Memory(OUTPUTS / "cache", verbose=0)
    torch.set_num_threads(1)
    for name in arguments.studies:
        study = STUDIES[name] if name == "speed" else memory.cache(STUDIES[name])
        results = pd.DataFrame(map(study, range(arguments.seeds)), dtype=float)
        summary = results.agg(["mean", "sem", "median", "min", "max"]).T.map("{:.4g}".format)
        publish_table(f"decisions/{name}", summary.reset_index(names="figure"))


if __name__ == "__main__":
    main()
