"""`model=auto` against stock regressors on the panel's fixed test rows, and its intervals.

    python scripts/bench_accuracy.py [panel trust noise newton]

The peers' scores are read from peers.csv, if the benchmark data has one. Otherwise four peers are
fitted to the additive residual, and cached under outputs/cache/. hybridml's scores never are.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from common import BENCHMARK_DATA, Overrides, load_panel_tasks, load_split, publish_table, run_jobs
from scipy.stats import gmean
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hybridml import HybridRegressor
from hybridml.data.dataset import Dataset
from hybridml.data.features import to_numeric_tensors
from hybridml.estimation.fit import fit
from hybridml.estimation.threads import limit_threads
from hybridml.tables.table import Table

GP_FROM_ROWS, GP_ROWS = 2_500, 2_000
MIN_BAND_ROWS = 30


def compute_peer_errors(job: Overrides) -> dict[str, float]:
    from catboost import CatBoostRegressor
    from pytabkit import RealMLP_TD_Regressor

    training, test, settings = load_split(job)
    (x, y), (new_x, new_y) = (
        (rows.frame[settings.data.features].to_numpy(), compute_residual(rows))
        for rows in (training, test)
    )
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    peers = {
        "extra trees": ExtraTreesRegressor(300, random_state=0),
        "CatBoost": CatBoostRegressor(verbose=0, thread_count=1, allow_writing_files=False),
        "GP": make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True)),
        "RealMLP": RealMLP_TD_Regressor(random_state=0, device="cpu", n_threads=1, verbosity=0),
    }
    errors = {}
    with limit_threads(1), warnings.catch_warnings(action="ignore"):
        for name, peer in peers.items():
            rows = np.arange(len(y))
            if name == "GP" and len(y) > GP_FROM_ROWS:
                rows = np.random.default_rng(0).choice(len(y), GP_ROWS, replace=False)
            errors[name] = float(np.abs(peer.fit(x[rows], y[rows]).predict(new_x) - new_y).mean())
    return errors


def compute_residual(rows: Dataset) -> np.ndarray:
    return rows.truth - rows.mechanism(to_numeric_tensors(rows.frame)).numpy()


def evaluate_job(job: Overrides) -> dict:
    training, test, settings = load_split(job)
    start = time.process_time()
    result = fit(training, settings)
    seconds = time.process_time() - start
    outputs = result.model.compute_outputs(Table(test.frame))
    covered = (outputs["lower"] <= test.truth) & (test.truth <= outputs["upper"])
    bands = pd.concat(
        covered.groupby(pd.cut(test.frame[name], 3), observed=True).agg(["mean", "size"])
        for name in settings.data.features
    )
    return {
        "MAE": (outputs["prediction"] - test.truth).abs().mean(),
        "rows without a prediction": outputs["prediction"].isna().sum(),
        "beats the formula": result.gain.clear,
        "CPU seconds": seconds,
        "coverage %": 100 * covered.mean(),
        "worst third %": 100 * bands["mean"][bands["size"] >= MIN_BAND_ROWS].min(),
        "flagged %": 100 * (~outputs["in_domain"]).mean(),
        "notes": "; ".join(result.notes),
    }


def load_peer_scores(tasks: dict[str, Overrides]) -> pd.DataFrame:
    """Each peer's test MAE on each task."""
    if (published := BENCHMARK_DATA / "peers.csv").is_file():
        return pd.read_csv(published, index_col="task").drop(columns="mechanism").loc[list(tasks)]
    return pd.DataFrame(run_jobs(compute_peer_errors, tasks.values()), pd.Index(tasks, name="task"))


def run_panel() -> None:
    tasks = load_panel_tasks()
    table = load_peer_scores(tasks)
    auto_results = pd.DataFrame(
        [evaluate_job(job | {"model": "auto"}) for job in tasks.values()], table.index
    )
    table = table.assign(auto=auto_results["MAE"], ratio=auto_results["MAE"] / table.min(axis=1))
    table.loc["geometric mean", "ratio"] = gmean(table["ratio"])
    publish_table("accuracy/panel", table.reset_index())
    publish_table("accuracy/auto", auto_results.drop(columns="MAE").reset_index())


def run_trust() -> None:
    """Coverage and flags over three fresh random or group splits of each table."""
    rows = []
    for model in ("rpcate", "gp", "trees"):
        for name, job in load_panel_tasks().items():
            job |= {"model": model, "split.column": None, "data.time": None}
            runs = pd.DataFrame(
                run_jobs(evaluate_job, [job | {"split.seed": seed} for seed in range(3)])
            )
            rows.append({"model": model, "task": name, **runs.filter(like="%").mean()})
    publish_table("accuracy/trust_by_task", table := pd.DataFrame(rows))
    summary = {
        "coverage %": ["mean", "min", "max"],
        "worst third %": "min",
        "flagged %": ["mean", "max"],
    }
    summary = table.groupby("model", sort=False).agg(summary)
    publish_table(
        "accuracy/trust", summary.set_axis(summary.columns.map(" ".join), axis=1).reset_index()
    )


def run_noise() -> None:
    rows = []
    for seed, (count, features) in enumerate([(40, 3), (100, 10), (300, 3), (300, 20)]):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(count + 2000, features))
        y = 3 * x[:, 0] + rng.standard_t(4, len(x))
        prediction = HybridRegressor("auto", "3 * x0").fit(x[:count], y[:count]).predict(x)
        ratio = np.abs(prediction - y)[count:].mean() / np.abs(3 * x[:, 0] - y)[count:].mean()
        rows.append({"rows": count, "features": features, "MAE over the formula's": ratio})
    publish_table("accuracy/noise", pd.DataFrame(rows))


def run_newton() -> None:
    """Solve for the flow that gives a pressure drop in 300 turbulent pipes, from a poor start."""
    rows = []
    for name, model in {
        "auto smooth=true": {"model": "auto", "smooth": True},
        "trees": {"model": "trees"},
    }.items():
        training, test, settings = load_split(
            load_panel_tasks()["pipe"] | {"data.mechanism": "colebrook", **model}
        )
        predictor = fit(training, settings).model

        def compute_pressure_drop(
            pipes: pd.DataFrame, factor: float = 1, predictor=predictor
        ) -> pd.Series:
            Re = pipes["Re"] * factor
            return predictor.predict(pipes.assign(Re=Re))["prediction"] * Re**2

        pipes = test.frame.assign(goal=test.truth * test.frame["Re"] ** 2).query("Re > 5000")
        pipes = pipes.sample(300, replace=True, random_state=0, ignore_index=True)
        pipes["goal"] *= np.random.default_rng(0).uniform(0.8, 1.25, 300)
        pipes["Re"] *= 1.5
        for _ in range(30):
            slope = (
                compute_pressure_drop(pipes, 1.0001) - compute_pressure_drop(pipes, 0.9999)
            ) / (0.0002 * pipes["Re"])
            pipes["Re"] -= (compute_pressure_drop(pipes) - pipes["goal"]) / slope
        solved = (compute_pressure_drop(pipes) / pipes["goal"] - 1).abs() < 1e-6
        error = (predictor.predict(test.frame)["prediction"] - test.truth).abs().mean()
        rows.append({"model": name, "test MAE": error, "failed of 300": int((~solved).sum())})
    publish_table("accuracy/newton", pd.DataFrame(rows))


PARTS = {"panel": run_panel, "trust": run_trust, "noise": run_noise, "newton": run_newton}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        PARTS[part_name]()
