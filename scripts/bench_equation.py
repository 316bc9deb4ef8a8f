"""`model=equation` on the panel's fixed test rows, beside Operon's and gplearn's defaults.

    python scripts/bench_equation.py

The peers fit the formula's error from the same rows, for the time that model=equation took.
"""

import time
import warnings

import numpy as np
import pandas as pd
from common import Overrides, load_panel_tasks, load_split, publish_table
from gplearn.genetic import SymbolicRegressor as Gplearn
from pyoperon.sklearn import SymbolicRegressor as Operon

from hybridml.data.dataset import Dataset
from hybridml.data.features import to_numeric_tensors
from hybridml.estimation.fit import fit
from hybridml.tables.table import Table


def fit_operon(x: np.ndarray, y: np.ndarray, seconds: float) -> Operon:
    return Operon(max_time=max(round(seconds), 1), n_threads=1, random_state=0).fit(x, y)


def fit_gplearn(x: np.ndarray, y: np.ndarray, seconds: float) -> Gplearn:
    peer, deadline = Gplearn(generations=1, warm_start=True, random_state=0), time.time() + seconds
    while peer.fit(x, y) and time.time() < deadline:
        peer.generations += 1
    return peer


def evaluate_job(job: Overrides) -> dict[str, float]:
    training, test, settings = load_split(job | {"model": "equation"})
    start = time.time()
    result = fit(training, settings)
    seconds = time.time() - start

    def to_arrays(rows: Dataset) -> tuple[np.ndarray, np.ndarray]:
        formula = rows.mechanism(to_numeric_tensors(rows.frame)).numpy()
        return np.c_[rows.frame[settings.data.features], formula], rows.truth - formula

    (x, y), (new_x, new_y) = to_arrays(result.targets[0].dataset), to_arrays(test)
    errors = result.model.compute_outputs(Table(test.frame))["prediction"] - test.truth
    scores = {"formula": np.abs(new_y).mean(), "equation": errors.abs().mean()}
    rows = np.random.default_rng(0).permutation(len(y))[: settings.model.max_rows]
    centre, spread = x.mean(0), x.std(0)
    for fit_peer in (fit_operon, fit_gplearn):
        with warnings.catch_warnings(action="ignore"):
            model = fit_peer(((x - centre) / spread)[rows], y[rows] / y.std(), seconds)
            predicted = y.std() * model.predict((new_x - centre) / spread)
        scores[fit_peer.__name__.removeprefix("fit_")] = np.abs(predicted - new_y).mean()
    return scores | {"seconds": seconds}


if __name__ == "__main__":
    jobs = {name: job for name, job in load_panel_tasks().items() if job["data.mechanism"]}
    table = pd.DataFrame([{"task": name, **evaluate_job(job)} for name, job in jobs.items()])
    publish_table("accuracy/equation", table)
