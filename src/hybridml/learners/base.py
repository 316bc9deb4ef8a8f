"""The base class of learners. A new learner is one file in this package and one YAML."""

import pkgutil
from abc import abstractmethod
from typing import ClassVar, Literal

from hybridml.config.section import Section
from hybridml.config.settings import Model
from hybridml.errors import InputError
from hybridml.learners.task import LearnerResult, Monitor, ScaledTask, Task
from hybridml.model.capabilities import Capabilities


class Learner(Section):
    """One way to learn what the mechanism misses. Its fields are the keys under `model`."""

    learner: str  # the import path of the class, as module:Class
    name: str
    is_network: ClassVar[bool] = False  # its folds' members are the model itself

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities:
        """What the fitted predictor will be able to do."""

    @property
    def searches_terms(self) -> bool:
        """Whether `fit` also tries a learned factor on each term of typed equations."""
        return False

    def corrects(self, has_terms: bool) -> bool:
        """Whether `fit` adds a residual correction; `has_terms`: with `learn` or states."""
        return True

    @abstractmethod
    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        """Predict each fold from its training rows, and fit the corrector that will be saved."""


class ScaledLearner(Learner):
    """A learner that maps scaled features to the scaled residual."""

    logarithms: bool | Literal["all"]  # of the inputs that span decades, or of all positive ones
    reads_mechanism: bool  # as one more feature

    def scale(self, task: Task) -> ScaledTask:
        return ScaledTask(task, logarithms=self.logarithms, reads_mechanism=self.reads_mechanism)


def make_learner(model: Model) -> Learner:
    """The learner that the `model` section names, with its settings checked."""
    try:
        kind: type[Learner] = pkgutil.resolve_name(model.learner)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"model.learner={model.learner}: {error}") from None
    return kind.parse(model.model_dump(), prefix="model")
