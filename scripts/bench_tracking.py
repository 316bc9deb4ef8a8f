"""The state filter's errors and coverage on runs that it never saw.

python scripts/bench_tracking.py [fed_batch real]

fed_batch: a made-up fed-batch whose growth rate differs by 15% between runs, with 2% noise
real:      the benchmark's yeast and heaters, and IndPenSim with assays that are 4 h late
"""

import sys

import numpy as np
import pandas as pd
from bench_dynamics import load_dynamic_tasks
from common import BENCHMARK_DATA, Overrides, publish_table
from scipy.integrate import solve_ivp

from hybridml.config.presets import make_settings
from hybridml.estimation.holdout import Evaluation, evaluate, select_outputs
from hybridml.evaluation.baselines import BIASED_FREE_RUN, FREE_RUN, LAST_VALUE
from hybridml.learners.task import Monitor
from hybridml.tables.table import Table

FED_BATCH = """
mu = mu_max * S / (Ks + S)
dX/dt = (mu - feed / V) * X
dS/dt = -mu * X / Y + feed / V * (100 - S)
dV/dt = feed
V(0) = 1.5
"""
PENICILLIN = """
D = (Fs + Fw + Foil + Fb) / V
dX/dt = Y * 1000 * Fs / V * X / (K + X) - (kd + D) * X
dP/dt = qp * (t > 24) - (kh + D) * P
CER = c * X * V / 1e6
"""
PENICILLIN_STARTS = {"Y": 0.5, "K": 1, "kd": 0.01, "qp": 0.25, "kh": 0.003, "c": 0.9}
COMMON = {"data.time": "t", "data.group": "run", "split.column": "split", "data.delay": 1}


def simulate_fed_batches(train_count: int, test_count: int, seed: int) -> pd.DataFrame:
    rng, times, runs = np.random.default_rng(seed), np.arange(13.0), []

    def compute_rates(_: float, state: np.ndarray, mu_max: float, feed: float) -> list[float]:
        biomass, substrate, volume = state
        growth, dilution = mu_max * substrate / (1 + substrate) * biomass, feed / volume
        return [growth - dilution * biomass, dilution * (100 - substrate) - 2 * growth, feed]

    for number in range(train_count + test_count):
        arguments = rng.lognormal(np.log(0.3), 0.15), rng.uniform(0.03, 0.06)
        start = [rng.uniform(0.3, 0.5), rng.uniform(15, 25), 1.5]
        exact = solve_ivp(compute_rates, (0, 12), start, t_eval=times, args=arguments, rtol=1e-8).y
        noisy = exact[:2] * (1 + 0.02 * rng.normal(size=(2, len(times))))
        columns = dict(zip(["X", "S", "X_true", "S_true"], [*noisy, *exact[:2]], strict=True))
        split = "train" if number < train_count else "test"
        runs.append(
            pd.DataFrame(
                {"run": number, "t": times, "feed": arguments[1], "split": split} | columns
            )
        )
    return pd.concat(runs, ignore_index=True)


def load_real_tasks() -> dict[str, tuple[pd.DataFrame, Overrides]]:
    tasks = {}
    for name in ("yeast", "heaters"):
        overrides = load_dynamic_tasks()[name]
        tasks[name] = pd.read_csv(overrides.pop("data.path")), overrides
    frame, overrides = tasks.pop("heaters")
    # The learned term loses out of fold, and would only slow the study down.
    overrides["data.mechanism"] = overrides["data.mechanism"].replace(" * exp(learn(h1))", "")
    overrides["model"] = "none"
    is_skipped = frame.groupby("run").cumcount() % 30 > 0
    sparse = frame.assign(t1=frame["t1"].mask(is_skipped), t2=frame["t2"].mask(is_skipped))
    tasks["heaters, every 30 s"] = sparse, overrides

    frame = pd.read_csv(BENCHMARK_DATA / "reference" / "groups" / "indpensim.csv")
    frame = frame.rename(columns={"batch": "run"}).drop(columns=["P_true", "S_true"])
    frame["split"] = np.where(frame["run"] % 5 == 1, "train", "test")
    frame["known_at"] = (frame["t"] + 4).where(frame["P"].notna())
    constants = {name: {"start": start, "low": 0} for name, start in PENICILLIN_STARTS.items()}
    overrides = {"model": "none", "data.mechanism": PENICILLIN, "data.constants": constants}
    tasks["IndPenSim"] = frame, overrides | {"data.target": ["P", "X", "CER"]}
    return tasks


def run_task(frame: pd.DataFrame, overrides: Overrides) -> Evaluation:
    settings = make_settings(COMMON | overrides)
    return evaluate(Table.from_frame(frame), settings, settings.data.target[0], Monitor())


def score_task(result: Evaluation, frame: pd.DataFrame) -> list[dict]:
    """The error at the end is against the column `<target>_true`, where the frame has one."""
    model, targets = result.fit.model, result.dataset.targets
    frame = frame[frame["split"] == "test"]
    times = frame.groupby("run")["t"]
    is_known = frame["t"] <= (times.transform("min") + times.transform("max")) / 2
    blanked = frame.assign(**{target: frame[target].where(is_known) for target in targets})
    forecasts = [x.compute_frame_outputs(blanked) for x in (model, model.without_feedback())]
    rows = []
    for index, (target, test) in enumerate(zip(targets, result.targets, strict=True)):
        is_later = frame["t"] > times.transform("min")  # a start value is no prediction
        scored = test.predictions[is_later[test.predictions.index]]
        errors = scored[["hybrid", FREE_RUN, LAST_VALUE, BIASED_FREE_RUN]].sub(
            scored["truth"], axis=0
        )
        rmse, mae = np.sqrt(errors.pow(2).mean()), errors.abs().mean()
        ends = frame.dropna(subset=target).groupby("run").tail(1)
        filtered, free = (select_outputs(model, x, index).loc[ends.index] for x in forecasts)
        truth = ends.get(f"{target}_true", ends[target])
        end_errors = [np.linalg.norm(x["prediction"] - truth) for x in (filtered, free)]
        band = test.outputs.loc[scored.index]
        rows.append(
            {
                "target": target,
                "next RMSE / best baseline's": rmse["hybrid"] / rmse.drop("hybrid").min(),
                "next MAE / best baseline's": mae["hybrid"] / mae.drop("hybrid").min(),
                "end RMSE / free run's": end_errors[0] / end_errors[1],
                "next coverage": scored["truth"].between(band["lower"], band["upper"]).mean(),
                "end coverage": ends[target].between(filtered["lower"], filtered["upper"]).mean(),
                "test runs": len(ends),
            }
        )
    return rows


def run_fed_batch() -> None:
    """Means over five tables, each of 15 training runs and 60 test runs."""
    rows = []
    for per_group in (True, False):
        growth = {"start": 0.3, "low": 0, "per_group": per_group}
        constants = {"mu_max": growth, "Ks": {"start": 1, "low": 0}, "Y": 0.5}
        overrides = {"model": "none", "data.mechanism": FED_BATCH, "data.constants": constants}
        for seed in range(1, 6):
            frame = simulate_fed_batches(15, 60, seed)
            result = run_task(frame, overrides | {"data.target": ["X", "S"]})
            rows += [{"per_group": per_group} | row for row in score_task(result, frame)]
    table = pd.DataFrame(rows).groupby(["per_group", "target"], sort=False).mean()
    publish_table("bench/tracking_fed_batch", table.reset_index())


def run_real() -> None:
    rows = [
        {"system": name} | row
        for name, (frame, overrides) in load_real_tasks().items()
        for row in score_task(run_task(frame, overrides), frame)
    ]
    publish_table("bench/tracking", pd.DataFrame(rows))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["fed_batch", "real"]:
        {"fed_batch": run_fed_batch, "real": run_real}[part]()
