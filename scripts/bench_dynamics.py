"""The free-run test RMSE of the default settings on systems of balances.

python scripts/bench_dynamics.py [real reactor]

real:    the benchmark's tanks, heaters and yeast, on their fixed test runs
reactor: the built-in reactor, whose truth is known
"""

import json
import sys

import numpy as np
import pandas as pd
from common import BENCHMARK_DATA, Overrides, publish_table

from hybridml.config.presets import make_settings
from hybridml.data.balances.reactor import fed_batch_runs
from hybridml.data.loading import load_table
from hybridml.estimation.fit import create_dataset, fit
from hybridml.estimation.holdout import evaluate
from hybridml.learners.task import Monitor
from hybridml.reporting.metrics import compute_metrics
from hybridml.tables.table import Table


def load_dynamic_tasks() -> dict[str, Overrides]:
    """Each system's settings, with its fixed test runs."""
    index = BENCHMARK_DATA / "dynamic.json"
    if not index.is_file():
        raise SystemExit(f"{index} is missing: set HYBRIDML_BENCHMARKS to the benchmark data")
    keys = "time", "group", "target", "constants", "mechanism"
    return {
        name: {"data.path": str(BENCHMARK_DATA / task["file"]), "split.column": "split"}
        | {f"data.{key}": task[key] for key in keys}
        for name, task in json.loads(index.read_text()).items()
    }


def score_system(name: str) -> list[dict]:
    settings = make_settings(load_dynamic_tasks()[name])
    result = evaluate(load_table(settings.data), settings, settings.data.target[0], Monitor())
    metrics = compute_metrics(result)
    reference = json.loads((BENCHMARK_DATA / "dynamic.json").read_text())[name]["physics_rmse"]
    saved = "hybrid" if metrics["verdict"]["applied"] else "mechanism"
    return [
        {
            "system": name,
            "target": target,
            "reference": reference[target],
            "fitted equations": scores["mechanism"]["rmse"],
            "with learn": scores["hybrid"]["rmse"],
            "saved model": scores[saved]["rmse"],
            "coverage": scores["intervals"]["coverage"],
        }
        for target, scores in metrics["targets"].items()
    ]


def run_real() -> None:
    table = pd.DataFrame(row for name in load_dynamic_tasks() for row in score_system(name))
    ratios = np.log(table["saved model"] / table["reference"]).groupby(table["system"])
    table["saved / reference"] = np.exp(ratios.transform("mean"))
    publish_table("bench/dynamics", table)


def run_reactor() -> None:
    """Twelve noisy runs train, and ten new runs without noise test."""
    settings, rows = make_settings({"data": "reactor"}), []
    for seed in range(3):
        table = Table.from_frame(fed_batch_runs(12, seed=seed))
        dataset, _ = create_dataset(table, settings, settings.data.target[0])
        model = fit(dataset, settings).model
        outputs = model.predict(fed_batch_runs(10, noise=0, seed=100 + seed))
        for target in dataset.targets:
            errors = outputs[[f"{target}_mechanism", f"{target}_prediction"]].sub(
                outputs[target], axis=0
            )
            equations, hybrid = np.sqrt((errors[outputs[target].notna()] ** 2).mean(skipna=False))
            rows.append([seed, target, equations, hybrid, equations / hybrid])
    columns = ["seed", "target", "fitted equations", "with learn", "ratio"]
    publish_table("bench/dynamics_reactor", pd.DataFrame(rows, columns=columns))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["real", "reactor"]:
        {"real": run_real, "reactor": run_reactor}[part]()
