"""DINN against its control, ANN: test RMSE, the correlations reached, and the inputs' significance.

    python scripts/dinn_study.py

Each of ten seeds moves both the training and, if random, the split. Writes to outputs/dinn/.
"""

import numpy as np
import pandas as pd
from common import OUTPUTS, Overrides, load_split, publish_table, run_jobs
from matplotlib.figure import Figure
from scipy import stats

from hybridml.estimation.fit import fit
from hybridml.tables.table import Table

SEEDS = range(10)
MODELS = ("dinn", "ann")
TASKS = {
    "heating": {"data": "energy", "data.target": "heating"},
    "cooling": {"data": "energy", "data.target": "cooling"},
    "turbine": {"data": "turbine"},
}


def evaluate_job(job: Overrides) -> dict:
    training, test, settings = load_split(job)
    model = fit(training, settings).model
    prediction = model.compute_outputs(Table(test.frame))["prediction"]
    return {
        "rmse": float(np.sqrt(((prediction - test.truth) ** 2).mean())),
        "r data": test.frame.corrwith(pd.Series(test.truth, test.frame.index)),
        "r": test.frame.corrwith(prediction),
        "significance": model.significance(training.frame.head(1000)),
    }


def main() -> None:
    errors, figure = [], Figure((11, 3.5), layout="constrained")
    for (task, source), axes in zip(TASKS.items(), figure.subplots(1, len(TASKS)), strict=True):
        runs = {
            model: pd.DataFrame(
                run_jobs(
                    evaluate_job,
                    [
                        {**source, "model": model, "seed": seed, "split.seed": seed}
                        for seed in SEEDS
                    ],
                )
            )
            for model in MODELS
        }
        row, inputs = {"task": task}, {"r in the data": runs["ann"]["r data"].sum() / len(SEEDS)}
        for model, results in runs.items():
            row[f"{model} RMSE"] = f"{results['rmse'].mean():.3f} ± {results['rmse'].std():.3f}"
            row[f"{model} r gap"] = (
                (results["r"] - results["r data"]).map(lambda gap: gap.abs().max()).mean()
            )
            inputs[f"r {model}"] = results["r"].sum() / len(SEEDS)
            inputs[f"significance % {model}"] = results["significance"].sum() / len(SEEDS)
        errors.append(
            row
            | {"paired p": stats.ttest_rel(*(results["rmse"] for results in runs.values())).pvalue}
        )
        table = pd.DataFrame(inputs).rename_axis("input")
        publish_table(f"dinn/inputs_{task}", table.reset_index())
        table.filter(like="significance").plot.barh(ax=axes, title=task)
    publish_table("dinn/errors", pd.DataFrame(errors))
    figure.savefig(OUTPUTS / "dinn" / "significance.png", dpi=150)


if __name__ == "__main__":
    main()
