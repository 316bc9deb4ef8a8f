"""Composes settings from conf/ for the command, the estimator and `auto`'s candidates."""

import re
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hybridml.config.settings import CONF, MAIN_CONFIG, Settings
from hybridml.config.unknowns import has_unknowns
from hybridml.config.unused import find_unused_keys, reject_unused_keys
from hybridml.errors import InputError

# The name of a column may contain dots.
COLUMN_KEY = re.compile(r"(data\.(?:units|inputs|sigma))\.(.+)", re.DOTALL)
_COMPOSE_LOCK = threading.Lock()


def list_choices(group: str) -> list[str]:
    """The names of the configs that come with hybridml in a group such as "model"."""
    return sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))


def make_settings(overrides: Mapping[str, Any], *, allow_unused: bool = False) -> Settings:
    """Settings from the keys that the command takes. Hydra's global state is unchanged.

    Parameters
    ----------
    overrides : mapping
        Values by dotted key. Strings are not interpolated, and `data` is "table" unless given.
    allow_unused : bool, default=False
        Accept keys that have no effect, as when several models share one set of overrides.

    Examples
    --------
    >>> make_settings({"data.target": "y", "model": "mlp", "steps": 50}).model.training["steps"]
    50
    """
    groups, values = {"data": "table"}, {}
    for key, value in overrides.items():
        key = key.lstrip("+")
        if isinstance(value, Mapping) or not list_choices(key):
            values[key] = escape_interpolations(value)
        elif value in list_choices(key):
            groups["+experiment" if key == "experiment" else key] = value
        elif value is not None:
            raise InputError(f"unknown {key} '{value}'; choose from {', '.join(list_choices(key))}")
    with _COMPOSE_LOCK:
        composed = _compose_groups(tuple(groups.items()))
        mechanism = overrides.get("data.mechanism", composed["data"]["mechanism"])
        if requires_learn_model(mechanism, groups.get("model")):
            composed = _compose_groups(tuple((groups | {"model": "learn"}).items()))
    config = OmegaConf.create(composed)
    try:
        assign_values(config, values)
        settings = Settings.parse(config)
    except OmegaConfBaseException as error:
        raise InputError(str(error).splitlines()[0]) from None
    if not allow_unused:
        reject_unused_keys(find_unused_keys(values, config, settings))
    return settings


def requires_learn_model(mechanism: object, explicit_model: str | None) -> bool:
    """Whether `mechanism` selects model=learn: it has unknowns, and the model is unset."""
    return has_unknowns(mechanism) and explicit_model is None


def assign_values(config: DictConfig, values: Mapping[str, Any]) -> None:
    """Set dotted keys, without the limits that Hydra's override grammar puts on text."""
    for key, value in values.items():
        if column := COLUMN_KEY.fullmatch(key):
            key, value = column[1], {column[2]: value}
        OmegaConf.update(config, key, value, force_add=True)


def escape_interpolations(value: Any) -> Any:
    """Convert NumPy types to built-in types, and escape ${interpolations} for OmegaConf."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_interpolations(item) for item in value]
    if not isinstance(value, str | Path):
        return value
    if value == MISSING:  # '???' has no escape sequence, but an interpolation can yield it
        return "${oc.select:_,'???'}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))


@cache
def get_config_loader() -> ConfigLoader:
    """Hydra's loader for conf/. The Hydra globals of a calling application are restored."""
    Plugins.instance()  # slow, so it runs before the caller's globals are cleared
    app, base, name = GlobalHydra.instance(), VersionBase.instance(), JobRuntime().get("name")
    caller_state = app.hydra, base.version_base
    had_now_resolver = OmegaConf.has_resolver("now")
    try:
        app.clear()
        initialize_config_dir(str(CONF), job_name=name, version_base="1.3")
        return app.config_loader()
    finally:
        app.hydra, base.version_base = caller_state
        if not had_now_resolver:
            OmegaConf.clear_resolver("now")


@cache
def _compose_groups(groups: tuple[tuple[str, str], ...]) -> dict[Any, Any]:
    """Composing takes a tenth of a second, so each choice of groups is composed once."""
    overrides = [f"{group}={name}" for group, name in groups]
    config = get_config_loader().load_configuration(MAIN_CONFIG, overrides, RunMode.RUN)
    return dict(OmegaConf.to_container(remove_hydra_section(config)))  # type: ignore[arg-type]


def remove_hydra_section(config: DictConfig) -> DictConfig:
    """A copy of `config` without its `hydra` key."""
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
