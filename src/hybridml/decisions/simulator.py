"""What `optimize` and `suggest` need of a model. `model/simulator.py` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.data.inputs import Inputs
from hybridml.data.timeline import Timeline
from hybridml.decisions.cases import Cases, Columns, Observations
from hybridml.tables.table import Table

DOMAIN = "the domain"  # as a whole; the descriptions of its parts start with this


def describe_range_limit(name: str) -> str:
    return f"{DOMAIN} (the training range of '{name}')"


class Response(NamedTuple):
    """What the model predicts. Each array is (rows,)."""

    values: Columns  # of each target, by its header, and of the requested terms
    lower: Columns  # of each target
    upper: Columns
    domain_margins: Columns  # by a description of the limit; in ranges, and negative beyond it
    range_margins: Columns  # likewise, by input, for the ranges that are no part of the domain
    is_valid: np.ndarray
    in_domain: np.ndarray


class LinearResponse(NamedTuple):
    """The physics without the residual. Quantities are the targets, then the requested terms."""

    response: Response  # of the whole model, which shares the work of solving the physics
    base: np.ndarray  # (rows, quantities)
    # (rows, quantities, directions): the slopes in the constants, then the members' deviations.
    slopes: np.ndarray
    covariates: Columns  # the features and the states, each (rows,)
    is_new: np.ndarray  # (rows, targets): false where a state starts from the measurement


@dataclass
class Simulator(ABC):
    """A model as a function of independent cases. A model with lags is at its steady state."""

    inputs: Inputs  # those that a prediction reads
    levels: dict[str, list[str]]  # of each categorical input
    start_columns: list[str]  # the inputs that balances read at the start of a run alone
    timeline: Timeline | None  # None but for balances
    group: str | None  # the column of `data.group`, if a constant differs by group
    where: str | None  # the text of `data.where`, if it is a condition on the settings
    targets: dict[str, str]  # the header of each target, by its name in the equations
    is_ratio: list[bool]  # for each target: its errors are relative to the physics
    term_names: list[str]  # the named terms and the unmeasured states
    constants: dict[str, float]  # the fitted ones
    standard_errors: np.ndarray  # (constants,), NaN where the fit gave none
    is_parametric: bool  # it is the equations with their constants, and nothing learned is applied
    is_differentiable: bool
    observations: Observations | None  # None in a model that an earlier version saved

    @property
    def known_inputs(self) -> Inputs:
        """`inputs`, and those of training on which no prediction depends."""
        return self.observations.inputs if self.observations else self.inputs

    @property
    def constant_scales(self) -> np.ndarray:
        """(constants,): a positive magnitude for each."""
        scales = np.fmax(np.abs([*self.constants.values()]), self.standard_errors)
        return np.where(scales > 0, scales, 1)

    @abstractmethod
    def evaluate(self, cases: Cases, term_names: Collection[str]) -> Response: ...

    @abstractmethod
    def linearize(self, cases: Cases, term_names: Collection[str]) -> LinearResponse: ...

    @abstractmethod
    def predict(self, table: Table) -> pd.DataFrame:
        """The output columns of `predict`."""
