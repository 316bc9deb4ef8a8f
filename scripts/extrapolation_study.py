"""Chooses `extrapolation.reach` and `extrapolation.fade` by measuring on split=extrapolate.

    python scripts/extrapolation_study.py

Within each panel task's training rows, the top or bottom 30% of one feature is held out. The
results are MAE on those rows over the formula's, or with no formula, over the training median's.
The panel's test rows are not used.
"""

from itertools import product

import numpy as np
import pandas as pd
from common import Overrides, load_panel_tasks, publish_table, run_jobs
from scipy.stats import gmean

from hybridml.config.presets import make_settings
from hybridml.data.scaling import Scaler
from hybridml.estimation.fit import create_dataset, fit
from hybridml.tables.table import Table

REACHES, FADES = (0, 0.05, 0.25, 1, 100), (0.1, 0.3, 0.5, 1, None)
COLUMNS = {
    "petroleum": ["Tbr", "Kw"],
    "fluids": ["Tbr", "Tc_K", "Pc_Pa"],
    "concrete": ["cement", "water", "age_days"],
    "pipe": ["Re", "rel_roughness"],
    "heating": ["relative_compactness", "glazing_area"],
    "power_plant": ["AT", "V"],
    "gas_turbine": ["AT", "CDP"],
}


def compute_policy_errors(job: Overrides) -> dict[tuple, float]:
    training_rows = pd.read_csv(job["data.path"]).query("split == 'train'").drop(columns="split")
    settings = make_settings(job | {"always_correct": True})
    data, table = settings.data, Table.from_frame(training_rows)
    dataset, _ = create_dataset(table, settings, data.target[0])
    training, test = dataset.split_rows(*dataset.plan.tests)
    model = fit(training, settings).model
    baseline = model.compute_outputs(Table(test.frame))["mechanism"]
    if dataset.mechanism.is_absent:
        baseline += np.median(training.truth)
    errors, guard = {}, model.pipeline.heads[0].guard
    for reach, fade in product(REACHES, [None] if dataset.mechanism.is_absent else FADES):
        # The policy acts only at prediction, so one fit serves them all.
        guard.reach, guard.fade = reach, fade
        for scaler in (part for part in model.modules() if isinstance(part, Scaler)):
            scaler.reach = reach
        error = np.abs(model.compute_outputs(Table(test.frame))["prediction"] - test.truth).mean()
        key = (not dataset.mechanism.is_absent, reach, str(fade))
        errors[key] = error / np.abs(baseline - test.truth).mean()
    return errors


if __name__ == "__main__":
    jobs = [
        load_panel_tasks()[task]
        | {"model": model, "split": "extrapolate", "split.column": column, "split.side": side}
        | {"split.test_fraction": 0.3, "data.time": None, "correction": "additive"}
        for task, columns in COLUMNS.items()
        for column, side, model in product(columns, ("top", "bottom"), ("rpcate", "gp", "mlp"))
    ]
    errors = pd.DataFrame(run_jobs(compute_policy_errors, jobs))
    table = errors.agg([lambda column: gmean(column.dropna()), "mean", "max"]).T
    table = table.set_axis(["geometric mean", "mean", "worst"], axis=1)
    table.index = pd.MultiIndex.from_tuples(table.index, names=["formula", "reach", "fade"])
    publish_table("extrapolation", table.reset_index())
