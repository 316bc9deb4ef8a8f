"""The base class of all settings, and the types of their values."""

from typing import Annotated, Any, Literal, Self

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hybridml.errors import InputError


def _as_name(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("YAML read this name as true or false; put it in quotes, as in 'NO'")
    return str(value) if isinstance(value, int | float) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Name = Annotated[str, BeforeValidator(_as_name)]
Names = Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Decimal = Literal["point", "comma"] | None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, config: DictConfig | dict[str, Any], prefix: str = "") -> Self:
        """Validate `config`. `prefix` is the key of this section, for the error message."""
        values = OmegaConf.to_object(config) if isinstance(config, DictConfig) else config
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(
                part for part in map(str, (prefix, *first_error["loc"])) if part.isidentifier()
            )
            if first_error["type"] == "extra_forbidden":
                raise InputError(f"there is no setting '{key}'") from None
            reason = first_error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            is_section_error = isinstance(first_error["input"], dict)
            raise InputError(
                reason if is_section_error else f"{key}={first_error['input']}: {reason}"
            ) from None
