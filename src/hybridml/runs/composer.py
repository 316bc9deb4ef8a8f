"""Composes settings from the command's flags and overrides, with Hydra's config loader."""

import copy
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from hybridml.config import limits, presets
from hybridml.config.settings import CONF, MAIN_CONFIG, SHORTHANDS, Settings
from hybridml.config.unused import find_unused_keys, reject_unused_keys
from hybridml.errors import InputError
from hybridml.runs.overrides import expand_override, get_key, parse_free_text

DEFAULT_MODEL = "rpcate"
LAUNCHER_EXTRAS = {"ray": "ray", "submitit_slurm": "slurm", "submitit_local": "slurm"}
NO_LOGGING_OVERRIDES = ["hydra/hydra_logging=none", "hydra/job_logging=none"]
TOP_LEVEL_NUMBER = re.compile(r"\w+=-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?")
# Mappings with user-defined keys, for which Hydra requires a `+` prefix.
OPEN_MAPPING = re.compile(r"model\.(options|candidates)[.=]")
# The `hydra` keys that have an effect, indexed by `is_sweep`.
HYDRA_KEYS = {
    False: re.compile(r"hydra\.(mode|searchpath|run\.dir)"),
    True: re.compile(
        r"hydra\.(mode|searchpath|sweep\.dir|job\.env_.*|sweeper\.(?!max_batch_size).*)"
        r"|hydra/sweeper|hydra[./]launcher.*"
    ),
}


class Composer:
    """Composes the config `name`, from conf/ or from `directory`, or else the config in `file`."""

    def __init__(
        self, name: str = MAIN_CONFIG, directory: Path | None = None, file: Path | None = None
    ) -> None:
        self.loader = presets.get_config_loader()
        version.setbase("1.3")
        setup_globals()
        self.flags = ["--config-dir", str(directory)] if directory else []
        self.flags += ["--config-name", name] if name != MAIN_CONFIG else []
        self.flags += ["--config", str(file)] if file else []
        if directory and not directory.is_dir():
            raise InputError(f"there is no config directory {directory}")
        if name != MAIN_CONFIG and not file:
            file = (directory or CONF) / f"{name.removesuffix('.yaml')}.yaml"
        self.has_file = file is not None
        self._resolver_cache = OmegaConf.get_cache(OmegaConf.create())
        self._compose_cached = lru_cache(maxsize=64)(
            lambda overrides, mode: self.loader.load_configuration(
                "_user", [*NO_LOGGING_OVERRIDES, *overrides], mode
            )
        )
        search_path = (
            [presets.escape_interpolations(f"file://{directory.resolve()}")] if directory else []
        )
        store = ConfigStore.instance().store
        if file:
            limits.check_file(file)
            with _translate_errors(f"{file} is not a config: "):
                file_config: Any = OmegaConf.load(file)
                if not OmegaConf.is_dict(file_config):
                    raise InputError(f"{file} is not a config: it should set keys")
                search_path += (file_config.get("hydra") or {}).pop("searchpath", [])
                store("_file", file_config)
        # A primary config's group choices would override an experiment's, so these have none.
        for primary_name, base in (
            ("_user", "_file" if file else MAIN_CONFIG),
            ("_defaults", MAIN_CONFIG),
        ):
            store(
                primary_name, {"defaults": [base, "_self_"], "hydra": {"searchpath": search_path}}
            )

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        free_texts = {override: parse_free_text(override) for override in overrides}
        hydra_overrides = [
            _add_override_prefix(override) for override in overrides if not free_texts[override]
        ]
        with _translate_errors():
            config = self._load_config(hydra_overrides, mode)
            for override in overrides:
                presets.assign_values(config, free_texts[override])
        return config

    def _load_config(self, overrides: list[str], mode: RunMode) -> DictConfig:
        """Compose a config. Jobs that differ only in top-level numbers share one composition."""
        numeric_overrides = [text for text in overrides if TOP_LEVEL_NUMBER.fullmatch(text)]
        other_overrides = tuple(text for text in overrides if text not in numeric_overrides)
        numeric_keys = set(map(get_key, numeric_overrides))
        if numeric_keys.isdisjoint(map(get_key, other_overrides)):
            base_config = self._compose_cached(other_overrides, mode)
            if numeric_keys <= base_config.keys() - base_config.hydra.runtime.choices.keys():
                config = copy.deepcopy(base_config)
                config.merge_with_dotlist(numeric_overrides)
                return config
        return copy.deepcopy(self._compose_cached(tuple(overrides), mode))

    def compose_settings(
        self, overrides: Sequence[str], is_sweep: bool = False
    ) -> tuple[Settings, str]:
        """One job's settings, and the command that reproduces it.

        Keys without effect raise InputError unless `is_sweep` is set.
        """
        if not is_sweep:
            check_hydra_keys(overrides, is_sweep)
            for override in overrides:
                expand_override(override, is_sweep)
        config = self._compose_job(overrides)
        with _translate_errors():
            OmegaConf.set_cache(config, self._resolver_cache)  # so that all jobs see one ${now:...}
            directory = config.hydra["sweep" if is_sweep else "run"].dir
            if directory and config.out:
                raise InputError(
                    "out and Hydra's dir both name the output directory; give one of them"
                )
            config.out = presets.escape_interpolations(directory or config.out)
            self._resolver_cache = OmegaConf.get_cache(config)
            job_config = presets.remove_hydra_section(config)
            settings = Settings.parse(job_config)
        keys = [get_key(override) for override in overrides]
        unused = find_unused_keys(
            keys if is_sweep else self._list_user_keys(keys, config), job_config, settings
        )
        if not is_sweep:
            reject_unused_keys(unused)
            if config.hydra.sweeper.get("params"):
                raise InputError("hydra.sweeper.params describes a sweep; add -m")
        omitted_keys = {"out", *unused, *(key for key in keys if key.startswith("hydra"))}
        command_overrides = [
            override for override in overrides if get_key(override) not in omitted_keys
        ]
        return settings, shlex.join(["hybridml", "train", *self.flags, *command_overrides])

    def is_multirun(self, overrides: Sequence[str]) -> bool:
        """Whether a config or an override sets hydra.mode=MULTIRUN."""
        hydra_overrides = select_hydra_overrides(overrides)
        return (
            bool(hydra_overrides or self.flags)
            and self.compose(hydra_overrides).hydra.mode == RunMode.MULTIRUN
        )

    def _compose_job(self, overrides: Sequence[str]) -> DictConfig:
        """Compose without `model.*` overrides first, since the mechanism can select the model."""
        non_model_overrides = [text for text in overrides if not get_key(text).startswith("model.")]
        config = self.compose(non_model_overrides)
        model_name = config.hydra.runtime.choices.get("model")
        explicit_model = (
            model_name
            if model_name != DEFAULT_MODEL or "model" in map(get_key, overrides)
            else None
        )
        with _translate_errors():
            if presets.requires_learn_model(
                OmegaConf.select(config, "data.mechanism"), explicit_model
            ):
                return self.compose([*overrides, "model=learn"])
        return config if len(non_model_overrides) == len(overrides) else self.compose(overrides)

    def _list_user_keys(self, keys: list[str], config: DictConfig) -> list[str]:
        """`keys`, plus the shorthands that a config file sets unless `model` is overridden."""
        if "model" in keys or not (self.has_file or "experiment" in keys):
            return keys
        name = config.hydra.runtime.choices.get("model")
        model_overrides = [f"model={name}" if name else "~model"]
        with _translate_errors():
            defaults = self.loader.load_configuration("_defaults", model_overrides, RunMode.RUN)
        return keys + [key for key in SHORTHANDS if config[key] != defaults[key]]


def select_hydra_overrides(overrides: Sequence[str]) -> list[str]:
    """The overrides that configure the launcher and sweeper: `hydra*`, and a single experiment."""
    return [
        text
        for text in overrides
        if get_key(text).startswith("hydra")
        or (get_key(text) == "experiment" and len(expand_override(text, is_sweep=True)) == 1)
    ]


def check_hydra_keys(overrides: Sequence[str], is_sweep: bool) -> None:
    for key in map(get_key, overrides):
        if key.startswith("hydra") and not HYDRA_KEYS[is_sweep].fullmatch(key):
            remedy = "add -m" if HYDRA_KEYS[True].fullmatch(key) else "leave it out"
            raise InputError(f"{key} has no effect in a {'sweep' if is_sweep else 'run'}; {remedy}")


def quote_override_value(text: str) -> str:
    """Quote and escape `text` for use as an override's value."""
    return QuotedString(presets.escape_interpolations(text), Quote.single).with_quotes()


def _add_override_prefix(override: str) -> str:
    if get_key(override) == "experiment":  # appended, so that it comes after the user's config file
        return "+" + override.lstrip("+")
    return "++" + override if OPEN_MAPPING.match(override) else override


@contextmanager
def _translate_errors(prefix: str = "") -> Iterator[None]:
    """Convert Hydra, OmegaConf and YAML exceptions to a one-line InputError."""
    try:
        yield
    except InputError:
        raise
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher" and name in LAUNCHER_EXTRAS:
            raise InputError(
                f"the {name} launcher needs hybridml's '{LAUNCHER_EXTRAS[name]}' extra"
            ) from None
        options = ", ".join(option for option in error.options or [] if option[0] != "_")
        hint = f"; choose from {options}" if options else ""
        raise InputError(f"unknown {group or 'config'} '{name}'{hint}") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        if match := re.match(r"Could not override '([^']+)'", str(error)):
            raise InputError(
                f"there is no setting '{match[1]}'; see hybridml train --help, or write "
                f"+{match[1]} to add an argument for Lightning or for a network"
            ) from None
        text = " ".join(str(error).split("\n\n")[0].split())
        raise InputError(prefix + (text or repr(error.__cause__))) from None
