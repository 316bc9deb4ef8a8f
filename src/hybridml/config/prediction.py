"""The settings that limit a prediction."""

from typing import Literal, Self

from pydantic import model_validator

from hybridml.config.section import (
    Fraction,
    NonNegative,
    Positive,
    Section,
)

GroupOffsets = Literal["any", "normal"]  # the assumed distribution of the groups' mean errors


class Bounds(Section):
    low: float | None
    high: float | None
    max_correction: NonNegative | None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("bounds.low must be below bounds.high")
        return self


class Extrapolation(Section):
    reach: NonNegative
    fade: Positive | None
    reach_without_mechanism: NonNegative

    def get_reach(self, has_mechanism: bool) -> float:
        return self.reach if has_mechanism else self.reach_without_mechanism


class IntervalSettings(Section):
    level: Fraction
    side: Literal["both", "lower", "upper"]
    confidence: Fraction | None
    group_offsets: GroupOffsets
