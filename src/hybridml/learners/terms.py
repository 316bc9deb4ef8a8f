"""The models that add no residual correction to the fitted equations: `learn` and `none`."""

from typing import Annotated

from omegaconf import OmegaConf
from pydantic import Field

from hybridml.config.section import Count, Positive, Section
from hybridml.config.settings import CONF, Model
from hybridml.errors import InputError
from hybridml.learners.base import Learner, make_learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.capabilities import ALL_CAPABILITIES, Capabilities


class NoLearner(Learner):
    """model=none: fit the constants only."""

    @property
    def capabilities(self) -> Capabilities:
        return ALL_CAPABILITIES

    def corrects(self, has_terms: bool) -> bool:
        return False

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        raise InputError(f"model={self.name} fits no residual correction; use auto, gp or mlp")


class TermTraining(Section):
    steps: Count


class TermLearner(NoLearner):
    """model=learn: the settings of the fit of each `learn(...)`; see conf/model/learn.yaml."""

    units: Annotated[Count, Field(le=200)] | None
    ridge: Positive | None
    starts: Count
    tolerance: Annotated[float, Field(ge=1e-12, le=1e-2)]
    training: TermTraining


def get_term_learner(model: Model, has_learn: bool) -> TermLearner:
    """The learner that `model` names if it has the term settings, and otherwise their defaults."""
    learner = make_learner(model)
    if isinstance(learner, TermLearner):
        return learner
    if has_learn and isinstance(learner, NoLearner):
        raise InputError(f"model={learner.name} cannot fit learn(...); use model=learn")
    return TermLearner.parse(OmegaConf.load(CONF / "model" / "learn.yaml").model)
