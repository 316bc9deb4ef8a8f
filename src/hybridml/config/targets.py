"""Builds the objects that settings describe with Hydra's `_target_`."""

from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from hybridml.config.presets import escape_interpolations
from hybridml.config.user_code import import_object
from hybridml.errors import InputError


def instantiate_setting(key: str, value: Any) -> Any:
    """Instantiate the setting `key` if its `value` has a `_target_`, or else return `value`."""
    if not isinstance(value, dict) or "_target_" not in value:
        return value
    import_object(value["_target_"])  # unlike Hydra, this also searches the working directory
    try:
        return hydra.utils.instantiate(escape_interpolations(value), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{key}: {' '.join(str(error.__cause__ or error).split())}") from error
