"""Fits the constants of reference problems with default settings, and checks their intervals.

    python scripts/bench_constants.py [STUDY ...] [PROBLEM ...]

The studies are nist, ode, implicit, groups, coverage, rate_law and speed. The published problems
are read from $HYBRIDML_BENCHMARKS/reference. speed needs lmfit and casadi.
"""

import json
import sys
import time
from collections.abc import Iterator

import constants_peers
import constants_simulations
import numpy as np
import pandas as pd
from common import BENCHMARK_DATA, publish_table

from hybridml.config.presets import make_settings
from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.parameters import fit_parameters
from hybridml.estimation.fit import create_dataset
from hybridml.estimation.physics import PhysicsFit, create_problem, fit_physics
from hybridml.learners.task import Monitor
from hybridml.tables.table import Table

REFERENCE = BENCHMARK_DATA / "reference"
DRAW_COUNT, TIMED_REPEATS = 200, 3
MAX_REPEATED_SECONDS = 0.2


def is_selected(name: str) -> bool:
    return name in (set(sys.argv[1:]) - set(STUDIES) or [name])


def list_problems(study: str) -> Iterator[tuple[str, dict, pd.DataFrame]]:
    for name, problem in json.loads((REFERENCE / f"{study}.json").read_text()).items():
        if problem["mechanism"] and is_selected(name):
            yield name, problem, pd.read_csv(REFERENCE / problem["file"])


def define_problem(problem: dict, frame: pd.DataFrame, **entry: bool) -> tuple[Dataset, Settings]:
    """A published sum of squares of several targets is unweighted, so they get equal `sigma`."""
    data = {key: problem[key] for key in ("target", "mechanism", "time", "group") if key in problem}
    data["constants"] = {}
    for name, start in problem["constants"].items():
        low, high = problem.get("bounds", {}).get(name, (None, None))
        data["constants"][name] = {"start": start, "low": low, "high": high, **entry}
    if "reference_sse" in problem:
        data["sigma"] = 1
    elif f"{problem['target'][0]}_sd" in frame:
        data["sigma"] = {target: f"{target}_sd" for target in problem["target"]}
    overrides = {f"data.{key}": value for key, value in data.items()}
    settings = make_settings({"model": "none", "split": "none", **overrides})
    return create_dataset(Table.from_frame(frame), settings, settings.data.target[0])[0], settings


def fit_constants(dataset: Dataset, settings: Settings) -> PhysicsFit:
    """Without the folds, on which neither the constants nor their intervals depend."""
    return fit_physics(dataset, None, settings, Monitor(), {})


def count_digits(values: list[float | None], certified: dict[str, float]) -> float:
    """The fewest correct significant digits."""
    errors = np.abs(np.array(values, float) / list(certified.values()) - 1)
    return float(-np.log10(errors.max() + 1e-11))


def run_nist() -> Iterator[dict]:
    for name, problem, frame in list_problems("nist"):
        for start in ("start1", "start2"):
            fit = fit_constants(*define_problem(problem | {"constants": problem[start]}, frame))
            estimates = fit.equations.estimates.values()
            errors = [estimate.standard_error for estimate in estimates]
            yield {
                "problem": name,
                "start": start,
                "digits": count_digits([x.value for x in estimates], problem["certified"]),
                "digits of standard errors": count_digits(errors, problem["certified_sd"]),
            }


def compare_scores(study: str) -> Iterator[dict]:
    for name, problem, frame in list_problems(study):
        dataset, settings = define_problem(problem, frame)
        fit = fit_constants(dataset, settings)
        predicted = np.stack([columns["mechanism"] for columns in fit.predictions], 1)
        squares = (predicted - dataset.measured) ** 2
        variances = np.nanmean(squares, 0) if dataset.sigma is None else dataset.sigma**2
        scores = {
            "sse": np.nansum(squares),
            "rmse": np.sqrt(np.nanmean(squares)),
            "nll": np.nansum(squares / variances + np.log(2 * np.pi * variances)) / 2,
        }
        kind = next(kind for kind in scores if f"reference_{kind}" in problem)
        reached, published = f"{scores[kind]:.7g}", str(problem[f"reference_{kind}"])
        yield {"problem": name, "score": kind, "reached": reached, "published": published}


def run_groups() -> Iterator[dict]:
    """nlme's published fits assume additive errors, which is not always the default's choice."""
    for name, problem, frame in list_problems("groups"):
        dataset, settings = define_problem(problem, frame, per_group=True)
        for correction in ("auto", "additive"):
            fit = fit_constants(dataset, settings.model_copy(update={"correction": correction}))
            for constant, estimate in fit.equations.estimates.items():
                yield {
                    "problem": name,
                    "correction": correction,
                    "constant": constant,
                    "value": f"{estimate.value:.3f}",
                    "nlme's value": str(problem["published"]["fixed"][constant]),
                    "spread": estimate.group_sd,
                    "nlme's spread": problem["published"]["random_sd"][constant],
                }


def run_coverage() -> Iterator[dict]:
    for name, (generate, problem, truth) in constants_simulations.STUDIES.items():
        if not is_selected(name):
            continue
        hits = []
        for seed in range(DRAW_COUNT):
            frame = generate(np.random.default_rng(seed))
            settings = make_settings({"model": "none", "split": "none", **problem})
            dataset = create_dataset(Table.from_frame(frame), settings, settings.data.target[0])[0]
            estimates = fit_constants(dataset, settings).equations.estimates
            hits.append(
                {
                    constant: (x.lower or -np.inf) <= truth[constant] <= (x.upper or np.inf)
                    for constant, x in estimates.items()
                }
            )
            print(f"{name}: {seed + 1} of {DRAW_COUNT}", end="\r", file=sys.stderr)
        for constant, share in pd.DataFrame(hits).mean().items():
            yield {"study": name, "constant": constant, "covered, %": 100 * share}


def run_rate_law() -> Iterator[dict]:
    for name in constants_simulations.RATE_LAWS:
        for seed in range(3 * is_selected(name)):
            errors = 100 * np.abs(constants_simulations.extrapolate_tank(name, seed))
            yield {"law": name, "seed": seed, "mean, %": errors.mean(), "worst, %": errors.max()}


def time_search(problem: dict, frame: pd.DataFrame) -> float:
    """Seconds from the parsed equations to the optimum, without intervals."""
    dataset, settings = define_problem(problem, frame)
    experiment = create_problem(dataset, settings.data).create_experiment(settings, None)[0]
    seconds = []
    while len(seconds) < TIMED_REPEATS and sum(seconds) < MAX_REPEATED_SECONDS:
        start_time = time.perf_counter()
        cells = MeasuredCells(experiment, np.isfinite(experiment.measured))
        fit_parameters(Likelihood(cells, experiment.compile([]), 1e-5), settings)
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def run_speed() -> Iterator[dict]:
    line = {"target": "y", "mechanism": "k * x", "constants": {"k": 1}}
    time_search(line, pd.DataFrame({"x": [1.0, 2, 3], "y": [2.0, 4, 7]}))  # loads the solver
    for name, problem, frame in list_problems("nist"):
        for start in ("start1", "start2"):
            seconds, values = constants_peers.time_lmfit(problem, problem[start], frame)
            yield {
                "problem": f"{name}, {start}",
                "hybridml, s": time_search(problem | {"constants": problem[start]}, frame),
                "peer": "lmfit",
                "peer, s": seconds,
                "peer reached it": count_digits(values, problem["certified"]) >= 6,
            }
    for name, problem, frame in list_problems("ode"):
        search_seconds = time_search(problem, frame) if name in ("pinene", "boehm") else None
        for method in ("collocation", "shooting") if search_seconds else ():
            seconds, has_reached = constants_peers.time_ipopt(problem, frame, method)
            yield {
                "problem": name,
                "hybridml, s": search_seconds,
                "peer": f"CasADi with Ipopt, {method}",
                "peer, s": seconds,
                "peer reached it": has_reached,
            }


STUDIES = {
    "nist": run_nist,
    "ode": lambda: compare_scores("ode"),
    "implicit": lambda: compare_scores("implicit"),
    "groups": run_groups,
    "coverage": run_coverage,
    "rate_law": run_rate_law,
    "speed": run_speed,
}

if __name__ == "__main__":
    for study in [name for name in STUDIES if name in sys.argv] or STUDIES:
        if rows := list(STUDIES[study]()):
            publish_table(f"bench/constants_{study}", pd.DataFrame(rows))
