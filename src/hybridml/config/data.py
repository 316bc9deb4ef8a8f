"""The settings that name the table, its columns and its split."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hybridml.config.constants import Constant, Constants, as_constant
from hybridml.config.input_paths import expand_paths
from hybridml.config.section import (
    Count,
    Decimal,
    Fraction,
    Name,
    Names,
    Positive,
    Section,
    Seed,
    as_list,
)
from hybridml.config.spans import ROW_ORDER, Delay, Lags

Sigma = Annotated[Positive | str, Field(union_mode="left_to_right")]  # a number, or a column


class Pivot(Section):
    """The columns of a log in tag/time/value form."""

    names: Name | None = None
    values: Name | None = None


class MeasurementFile(Section):
    """A second table with the target, its sampling times and its reporting times."""

    path: Name | Names | None = None
    sheet: Name | Names | None = None
    time: Name | None = None
    known_at: Name | None = None


class Data(Section):
    name: Literal["fluids", "paper", "energy", "turbine", "plant", "reactor", "table"]
    path: Name | Names | None
    sheet: Name | Names | None
    decimal: Decimal
    encoding: str | None
    delimiter: str | None
    header: Count | list[Count] | None
    pivot: Pivot = Pivot()
    measurements: MeasurementFile = MeasurementFile()
    target: Names | None
    features: Names | None
    categorical: list[Name]
    mechanism: Name | dict[Name, Name | None] | None
    inputs: dict[str, Name]
    units: dict[Name, Name]
    constants: Constants
    sigma: Sigma | dict[Name, Sigma] | None = None
    group: Name | None
    time: Name | None
    where: Name | None = None
    start_time: float | Literal["first_row"] | None = None
    lags: Lags = 0
    delay: Delay | None = None
    sort_by: Name | None
    missing_values: Annotated[list[float | str], BeforeValidator(as_list)]
    keep_suspects: bool

    @property
    def start_values(self) -> dict[str, float]:
        """The start value of each of `constants`."""
        return {name: as_constant(entry).start for name, entry in self.constants.items()}

    @property
    def group_constants(self) -> dict[str, Constant]:
        """Those of `constants` that have `per_group`."""
        return {n: c for n, c in self.constants.items() if isinstance(c, Constant) and c.per_group}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.name != "table" and self.path is not None:
            raise ValueError(f"data.path needs data=table, but data is {self.name}")
        if self.target is None:
            raise ValueError("set data.target to the column that you want to predict")
        if (self.lags or self.delay) and self.time is None:
            raise ValueError(format_missing_time_error("data.lags" if self.lags else "data.delay"))
        if self.sigma is not None and not self.constants:
            raise ValueError("data.sigma weights the fit of data.constants, which is empty")
        if self.group is None and (name := next(iter(self.group_constants), None)):
            raise ValueError(
                f"data.constants.{name}: per_group needs data.group, the groups' column"
            )
        if (self.pivot.names is None) != (self.pivot.values is None):
            raise ValueError("set both data.pivot.names and data.pivot.values")
        if self.measurements.path is None and self.measurements != MeasurementFile():
            raise ValueError("data.measurements needs data.measurements.path, the file to read")
        if (self.pivot.names or self.measurements.path) and self.time in (None, ROW_ORDER):
            key = "data.pivot" if self.pivot.names else "data.measurements"
            raise ValueError(f"{key} needs data.time, the column of the log's time stamps")
        return self

    def list_files(self) -> list[Path]:
        """Every file that training reads."""
        return expand_paths(self.path) + expand_paths(self.measurements.path)


def format_missing_time_error(what: str) -> str:
    return f"{what} needs data.time: a column, or '{ROW_ORDER}' if the rows are in time order"


class Split(Section):
    kind: Literal["auto", "random", "column", "group", "time", "extrapolate", "kfold", "none"]
    column: Name | None
    seed: Seed
    test_fraction: Fraction
    side: Literal["top", "bottom"]
    folds: Annotated[int, Field(ge=2)]
