"""The settings of a network and of its training."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hybridml.config.section import Count, NonNegative, Positive, Section
from hybridml.config.user_code import import_object
from hybridml.learners.base import ScaledLearner
from hybridml.model.capabilities import Capabilities
from hybridml.networks.blueprint import Architecture


class TrainingConfig(Section):
    """How a network trains. conf/model/_network.yaml describes the fields."""

    lr: Positive
    steps: Count
    batch_rows: Annotated[Count, Field(ge=2)]
    optimizer: Literal["adam", "momentum"]
    momentum: Annotated[float, Field(ge=0, lt=1)]
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    schedule: Literal["one_cycle", "constant"]
    loss: Literal["smooth_l1", "mse"]
    beta: Positive
    l2: NonNegative
    weight_decay: NonNegative
    clip: Positive | None
    min_share: Annotated[float, Field(gt=0, le=1)]


class DinnConfig(Section):
    """The weight of DINN's squared error, and the goal at which a member stops."""

    lam: Positive
    goal: NonNegative


class NetworkSettings(ScaledLearner):
    """An architecture with its arguments, the window that it reads, and how it trains."""

    is_network: ClassVar[bool] = True

    network: dict[str, Any]
    window: Count | None
    training: TrainingConfig
    dinn: DinnConfig | None

    @model_validator(mode="after")
    def _check_network_arguments(self) -> Self:
        if not isinstance(self.network.get("_target_"), str):
            raise ValueError("model.network needs a _target_: the import path of its class")
        for key in ("width", "channels", "centres", "layers", "levels", "heads", "kernel", "depth"):
            size = self.network.get(key, 1)
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"model.network.{key}={size} must be an integer of at least 1")
        return self

    @property
    def architecture(self) -> Architecture:
        return import_object(self.network["_target_"])

    @property
    def monotonic_architecture(self) -> Architecture | None:
        """The class's `monotonic_form`, which takes `directions` beside the same arguments."""
        return getattr(self.architecture, "monotonic_form", None)

    @property
    def capabilities(self) -> Capabilities:
        """A network counts as smooth unless it reads windows or its class says `smooth = False`."""
        per_row = self.window is None
        return Capabilities(
            differentiable=per_row,
            smooth=per_row and getattr(self.architecture, "smooth", True),
            monotonic=per_row and self.monotonic_architecture is not None,
        )
