"""The typed, validated settings. Their defaults are in conf/.

This module imports no large library, so that an invalid setting is reported immediately.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from hybridml.config.data import Data, Split
from hybridml.config.prediction import Bounds, Extrapolation, GroupOffsets
from hybridml.config.section import Count, Fraction, Name, Positive, Section, Seed, as_list
from hybridml.config.trainer import Targets, Trainer

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside src/.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"
MAIN_CONFIG = "hybridml"
# Keys that act only through the models that refer to them, as in `steps: ${steps}`.
SHORTHANDS = ("w", "N", "lr", "steps", "batch_rows", "time_budget")


class Model(Section):
    """The `model` section. The class named by `learner` validates its other keys."""

    model_config = ConfigDict(extra="allow")

    learner: str
    name: str


class Settings(Section):
    w: Annotated[Count, Field(le=10_000)]
    N: Annotated[Count, Field(le=100)]
    lr: Positive
    steps: Count
    batch_rows: Annotated[Count, Field(ge=2)]
    smooth: bool
    time_budget: Positive
    model: Model
    data: Data
    split: Split
    correction: Literal["auto", "additive", "ratio"]
    always_correct: bool
    rising: Annotated[list[Name], BeforeValidator(as_list)]
    falling: Annotated[list[Name], BeforeValidator(as_list)]
    members: Annotated[Count, Field(le=100)]
    validation: Literal["folds", "none"] | None
    seed: Seed
    level: Fraction
    side: Literal["both", "lower", "upper"]
    confidence: Fraction | None
    group_offsets: GroupOffsets
    bounds: Bounds
    extrapolation: Extrapolation
    trainer: Trainer
    callbacks: Targets  # used through trainer.callbacks
    logger: Targets = Field(default_factory=dict)
    out: Name | None
    overwrite: bool

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split.kind in ("column", "extrapolate") and self.split.column is None:
            raise ValueError(f"split={self.split.kind} needs split.column")
        if self.split.column and self.split.kind not in ("column", "extrapolate", "auto"):
            raise ValueError(f"split.column has no meaning for split={self.split.kind}")
        for key in ("group", "time"):
            if self.split.kind == key and getattr(self.data, key) is None:
                raise ValueError(f"split={key} needs data.{key}")
        return self

    @property
    def has_validation_folds(self) -> bool:
        return self.validation == "folds" and self.members > 1

    def get_effective_values(self) -> dict[str, Any]:
        """The settings that determine the result. `SHORTHANDS` appear only through `model`."""
        excluded_keys = {*SHORTHANDS, "callbacks", "logger", "out", "overwrite"}
        return self.model_dump(mode="json", exclude=excluded_keys)
