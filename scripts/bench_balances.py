"""The time to fit balances with learned terms, against Diffrax and torchdiffeq.

    python scripts/bench_balances.py [peers scaling]

peers:   each tool starts from the same equations, networks and weights in a fresh process on one
         core, and stops at the same training loss. Compilation counts, and imports do not.
scaling: one step of the fit, as the runs grow in number and in length
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from balance_peers import PEERS, Race
from bench_dynamics import load_dynamic_tasks
from common import load_split, publish_table

from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.experiment import Experiment
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.networks import draw_weights, make_unknowns
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.parameters import fit_parameters
from hybridml.estimation.equations.ridge_path import MIN_CONSTANT_RIDGE, PRECISION
from hybridml.estimation.physics import DynamicProblem
from hybridml.learners.base import make_learner
from hybridml.physics.solver.program import Runs

TIMEOUT_SECONDS = 20  # after which a tool is stopped
GOALS = {
    "tanks": 1 / 10,
    "reactor": 1 / 200,
}  # the loss to reach, over that of the fitted equations
ONE_THREAD = {"OMP_NUM_THREADS": "1", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}


def truncate_runs(experiment: Experiment) -> Experiment:
    """Cut every run to the row count of the shortest, since the peers batch runs as one array."""
    times, inputs, edges = experiment.runs.times, experiment.runs.inputs, experiment.runs.edges
    row_count = np.diff(edges).min()
    rows = (edges[:-1, None] + np.arange(row_count)).ravel()
    runs = Runs(times[rows], inputs[rows], np.arange(len(edges)) * row_count)
    arrays = {name: getattr(experiment, name)[rows] for name in ("measured", "measured_states")}
    # The peers fit no start values, so each run starts at its first measurements.
    return replace(experiment, runs=runs, run_parameters=[], sigma=None, **arrays)


def prepare_task(name: str):
    """hybridml's objective, its start, and the same task in plain arrays for the peers."""
    overrides = {"data": name} if name == "reactor" else load_dynamic_tasks()[name]
    training, _, settings = load_split(overrides)
    experiment, _ = DynamicProblem(training, settings.data).create_experiment(settings, None)
    experiment = truncate_runs(experiment)
    cells = MeasuredCells(experiment, np.isfinite(experiment.measured))
    physics = Likelihood(cells, experiment.compile([]), make_learner(settings.model).tolerance)
    constants = fit_parameters(physics, settings).values
    unknowns = make_unknowns(physics, constants, None)
    weights = draw_weights(unknowns, np.random.default_rng(0))
    objective = replace(physics, program=experiment.compile(unknowns))

    run_count = len(experiment.runs.edges) - 1
    race = Race(
        system=name,
        times=experiment.runs.times.reshape(run_count, -1).T,
        inputs={
            symbol: column.reshape(run_count, -1).T
            for symbol, column in zip(experiment.inputs, experiment.runs.inputs.T, strict=True)
        },
        measured=experiment.measured.reshape(run_count, -1, len(experiment.targets)).swapaxes(0, 1),
        spreads=cells.compute_spreads(cells.measured),
        constants=experiment.start_values,
        weights=weights.reshape(len(unknowns), -1),
        centres=np.array([[a.centre for a in u.arguments] for u in unknowns]),
        half_ranges=np.array([[a.half_range for a in u.arguments] for u in unknowns]),
        sizes=np.array([u.size for u in unknowns]),
        goal=GOALS[name] * compute_loss(physics, constants),
        seconds=TIMEOUT_SECONDS,
    )
    return objective, np.r_[race.constants, weights], race


def compute_loss(objective, parameters: np.ndarray) -> float:
    errors = objective.compute_errors(objective.predict(parameters)[objective.cells.mask])[0]
    return float(np.mean(errors**2))


def time_hybridml(objective, start: np.ndarray, race: Race) -> tuple[float, float]:
    import numba  # noqa: F401  (an import is not timed)

    start_time = time.perf_counter()
    optimizer = LevenbergMarquardt(objective, start).set_regularization(MIN_CONSTANT_RIDGE, 1.0)
    final_loss = compute_loss(objective, start)
    while final_loss > race.goal and not optimizer.converged:
        optimizer.step(PRECISION)
        final_loss = compute_loss(objective, optimizer.parameters)
    return time.perf_counter() - start_time, final_loss


def time_in_subprocess(tool: str, task: Path, cache: Path) -> tuple[float, float]:
    environment = os.environ | ONE_THREAD | {"NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, __file__, "--run", tool, str(task)]
    stdout = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    seconds, final_loss = map(float, stdout.split()[-2:])
    return seconds, final_loss


def run_peers() -> None:
    rows = []
    for name in GOALS:
        with tempfile.TemporaryDirectory() as directory:
            task, prepared = Path(directory, "task"), prepare_task(name)
            task.write_bytes(pickle.dumps(prepared))
            for tool in ("hybridml, first use", "hybridml, compiled before", *PEERS):
                seconds, final_loss = time_in_subprocess(tool, task, Path(directory, "cache"))
                rows.append([name, tool, seconds, final_loss / prepared[2].goal])
                print(*rows[-1], sep="\t", flush=True)
    table = pd.DataFrame(rows, columns=["system", "tool", "seconds", "loss / goal"])
    table["time / first use"] = table["seconds"] / table.groupby("system")["seconds"].transform(
        "first"
    )
    publish_table("bench/balances", table)
    print(f"A tool whose loss is above the goal was stopped after {TIMEOUT_SECONDS} s, or gave up.")


def run_scaling() -> None:
    objective, start, _ = prepare_task("tanks")
    experiment, rows = objective.experiment, []
    for run_count, length in ((1, 1), (4, 1), (16, 1), (1, 4), (1, 16)):
        copies, row_count = (run_count * length, 1), len(experiment.measured) * length
        times = np.tile(np.arange(row_count) * np.diff(experiment.runs.times).mean(), run_count)
        longer = replace(
            experiment,
            runs=Runs(
                times, np.tile(experiment.runs.inputs, copies), np.arange(run_count + 1) * row_count
            ),
            measured=np.tile(experiment.measured, copies),
            measured_states=np.tile(experiment.measured_states, copies),
        )
        larger = replace(
            objective, cells=MeasuredCells(longer, np.tile(objective.cells.mask, copies))
        )
        durations = []
        for _ in range(5):
            start_time = time.perf_counter()
            jacobian = larger.evaluate(start).jacobian
            jacobian.T @ jacobian
            durations.append(time.perf_counter() - start_time)
        rows.append([run_count, row_count, min(durations)])
    table = pd.DataFrame(rows, columns=["runs", "rows in a run", "time / first"])
    table["time / first"] /= table["time / first"][0]
    publish_table("bench/balances_scaling", table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        prepared = pickle.loads(Path(sys.argv[3]).read_bytes())
        print(
            *(PEERS[sys.argv[2]](prepared[2]) if sys.argv[2] in PEERS else time_hybridml(*prepared))
        )
    else:
        for part in sys.argv[1:] or ["peers", "scaling"]:
            {"peers": run_peers, "scaling": run_scaling}[part]()
