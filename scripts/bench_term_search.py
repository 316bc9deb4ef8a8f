"""Whether `model=auto` finds a planted wrong term, and what that gains outside the data.

python scripts/bench_term_search.py [planted exact]
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import publish_table
from planted_systems import SYSTEMS, PlantedSystem
from scipy.stats import gmean

from hybridml.config.presets import make_settings
from hybridml.estimation.fit import create_dataset, fit
from hybridml.estimation.result import FitResult
from hybridml.learners.task import Monitor
from hybridml.tables.table import Table

ROW_COUNT, RUN_COUNT = 120, 12
EXACT_DRAWS = 5
# The test for naming a term compares it with the formula alone, so one small candidate suffices.
AUTO = make_settings({"model": "auto", "data.target": "y"}).model.model_dump()
ONE_CANDIDATE = dict.fromkeys(AUTO["candidates"]) | {"small": {"model": "linear"}}


def fit_system(
    system: PlantedSystem, seed: int, is_planted: bool, options: dict, directory: Path | None = None
) -> FitResult:
    """With relative noise of 1 to 2%, from start values that are up to 30% off."""
    rng, targets = np.random.default_rng(seed), system.states or ["y"]
    frame = system.simulate(RUN_COUNT if system.states else ROW_COUNT, rng, is_planted)
    frame[targets] *= rng.normal(1, rng.uniform(0.01, 0.02), frame[targets].shape)
    overrides = {
        "model": "auto",
        "split": "none",
        "data.target": targets,
        "data.mechanism": system.text + "".join(f"; {x}(0) = {x}0" for x in system.states),
        "data.constants": {n: x * rng.uniform(0.7, 1.3) for n, x in system.constants.items()},
        **({"data.time": "t", "data.group": "run"} if system.states else {}),
    }
    settings = make_settings(overrides | options)
    dataset = create_dataset(Table.from_frame(frame), settings, targets[0])[0]
    return fit(dataset, settings, Monitor(checkpoints=directory, profiles=False))


def measure_outside_error(result: FitResult, system: PlantedSystem, seed: int) -> float:
    """The MAE in percent of the mean of the true values, averaged over the targets."""
    rng, targets = np.random.default_rng([seed, 1]), system.states or ["y"]
    frame = system.simulate(5 if system.states else 200, rng, True, is_outside=True)
    outputs = result.model.predict(frame.drop(columns=targets)).filter(regex="prediction$")
    truth = frame[targets].to_numpy()
    return float(100 * np.mean(np.abs(outputs.to_numpy() - truth).mean(0) / truth.mean(0)))


def run_planted() -> None:
    rows = []
    for seed, (name, system) in enumerate(SYSTEMS.items(), 1000):
        row: dict = {"system": name, "planted": system.term}
        # The second fit reads the blend's candidates from the checkpoints of the first.
        with TemporaryDirectory() as directory:
            for label, term_search in {"off": False, "on": True}.items():
                start, options = time.process_time(), {"model.term_search": term_search}
                result = fit_system(system, seed, True, options, Path(directory))
                row[f"CPU seconds, search {label}"] = time.process_time() - start
                row[f"error %, search {label}"] = measure_outside_error(result, system, seed)
        findings = result.wrong_term
        first = [findings.ranking[0].term, *findings.ranking[0].equivalent] if findings else []
        row |= {"first": " or ".join(first), "is right": system.term in first}
        rows.append(row | {"applied": bool(findings and findings.applied)})
        print(rows[-1], flush=True)
    table = pd.DataFrame(rows)
    table["ratio"] = table["error %, search on"] / table["error %, search off"]
    publish_table("term_search/planted", table)
    print(f"right: {table['is right'].mean():.0%}; geometric mean: {gmean(table['ratio']):.3f}")


def run_exact() -> None:
    rows, options = [], {"model.candidates": ONE_CANDIDATE}
    for index, (name, system) in enumerate(SYSTEMS.items()):
        seeds = range(2000 + index * EXACT_DRAWS, 2000 + (index + 1) * EXACT_DRAWS)
        named = [bool(fit_system(system, seed, False, options).wrong_term) for seed in seeds]
        rows.append({"system": name, "draws": len(named), "a term is named": sum(named)})
    publish_table("term_search/exact", table := pd.DataFrame(rows))
    print(f"a term is named in {table['a term is named'].sum()} of {table['draws'].sum()} draws")


PARTS = {"planted": run_planted, "exact": run_exact}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        PARTS[part_name]()
