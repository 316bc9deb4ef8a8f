"""Short ways to call `fit_equations` on a frame."""

import numpy as np
import torch

from hybridml.config.presets import make_settings
from hybridml.estimation.equations.experiment import Experiment
from hybridml.estimation.equations.fit import fit_equations
from hybridml.learners.task import Monitor
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.formula import Formula
from hybridml.physics.solver.program import Runs
from hybridml.tables.table import Table


def make_fit_settings(text, constants, overrides):
    data = {"data.target": "y", "data.mechanism": text, "data.constants": constants}
    return make_settings(data | overrides, allow_unused=True)


def fit_formula(text, constants, frame, folds=None, sigma=None, directions=None, **overrides):
    """The target is the column y."""
    settings = make_fit_settings(text, constants, overrides)
    starts = settings.data.start_values
    formula = Formula.from_table(Table.from_frame(frame), text, "data.mechanism", starts)
    values = {name: torch.tensor(column.to_numpy(float)) for name, column in frame.items()}
    experiment = Experiment.from_formula(formula, values, frame["y"].to_numpy(), settings, sigma)
    return fit_equations(experiment, folds, settings, Monitor(), directions or {})


def fit_runs(text, constants, frame, folds=None, **overrides):
    """The frame is sorted by the columns run and t. A run starts from its first values of y."""
    settings = make_fit_settings(text, constants, overrides)
    balances = Balances.from_table(
        Table.from_frame(frame), text, ["y"], "t", settings.data.start_values
    )
    first_times = frame["t"].where(frame["y"].notna()).groupby(frame["run"]).transform("min")
    starts = frame["y"].where(frame["t"] == first_times).groupby(frame["run"]).transform("mean")
    inputs = frame.assign(y=starts)[list(balances.bindings.values())].to_numpy(float)
    edges = np.r_[0, frame.groupby("run").size().cumsum()]
    runs = Runs(frame["t"].to_numpy(float), inputs, edges)
    experiment = Experiment.from_balances(balances, runs, frame[["y"]].to_numpy(), settings)
    return fit_equations(experiment, folds, settings, Monitor())
