"""Tunes each network's defaults on validation, with the same number of trials for every model.

    python scripts/tune.py [model ...]

A greedy search: each stage tries its alternatives against the best settings so far. The score is
the geometric mean, over three data sets, of the out-of-fold error. No test row is read.
"""

import sys

import numpy as np
import pandas as pd
from common import Overrides, load_panel_tasks, load_split, publish_table, run_jobs

from hybridml.estimation.fit import fit

NETWORK, TRAINING = "model.network.", "model.training."
LOSS = {TRAINING + "beta": [0.02, 0.1]}
WINDOWS = {"lr": [0.01, 0.03, 0.06], **LOSS}
THINNING = {TRAINING + "min_share": [0.2, 0.5]}
GRAPHS = {**WINDOWS, NETWORK + "channels": [8, 16], **THINNING}
CELLS = {**WINDOWS, NETWORK + "width": [16, 30], **THINNING}
SHALLOW = {"lr": [0.03, 0.1, 0.3], NETWORK + "gain": [1.0, 3.0], NETWORK + "width": [48, 96]}
STAGES = {
    "rpcate": {
        "lr": [0.01, 0.02, 0.04],
        NETWORK + "spread": [0.5, 1.0],
        **LOSS,
        NETWORK + "width": [16, 24],
    },
    "transformer": {**WINDOWS, NETWORK + "width": [16, 24], **THINNING},
    "lstm": CELLS,
    "gru": CELLS,
    "tcn": {**WINDOWS, NETWORK + "dropout": [0.0, 0.1], **THINNING},
    "tgcns": GRAPHS,
    "dgdl": GRAPHS,
    "rada": GRAPHS,
    "rbfnn": {**WINDOWS, NETWORK + "centres": [30, 60], NETWORK + "ridge": [0.01, 1.0]},
    "ann": {**SHALLOW, TRAINING + "momentum": [0.98, 0.995]},
    "dinn": {**SHALLOW, "model.dinn.lam": [0.1, 1.0]},
}


def compute_validation_error(job: Overrides) -> float:
    """Out-of-fold MAE; RMSE for the models that the DINN poster scores by it."""
    training, _, settings = load_split(job)
    try:
        result = fit(training, settings)
    except ValueError:  # every member diverged
        return np.inf
    out_of_fold = result.targets[0].out_of_fold
    errors = (out_of_fold["hybrid"] - out_of_fold["truth"]).abs()
    return float(np.sqrt((errors**2).mean()) if job["model"] in ("ann", "dinn") else errors.mean())


def tune_model(model: str) -> list[dict]:
    datasets = [{"data": "paper"}, {"data": "fluids"}, load_panel_tasks()["concrete"]]
    if model in ("ann", "dinn"):
        datasets[1:] = [{"data": "energy", "data.target": load} for load in ("heating", "cooling")]
    best: Overrides = {"model": model}
    rows = []
    for key, values in STAGES[model].items():
        jobs = [{**source, **best, key: value} for value in values for source in datasets]
        errors = np.reshape(run_jobs(compute_validation_error, jobs), (len(values), len(datasets)))
        best[key] = values[np.log(errors).mean(1).argmin()]
        rows += [
            {"model": model, "key": key, "value": value, "chosen": value == best[key]}
            | {f"error {i + 1}": error for i, error in enumerate(dataset_errors)}
            for value, dataset_errors in zip(values, errors, strict=True)
        ]
    return rows


if __name__ == "__main__":
    for name in sys.argv[1:] or STAGES:
        publish_table(f"tuning/{name}", pd.DataFrame(tune_model(name)))
