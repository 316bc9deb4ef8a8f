"""Finds user-set keys that have no effect under the other settings."""

import re
from collections.abc import Iterable, Iterator, Mapping

from omegaconf import DictConfig, OmegaConf

from hybridml.config.settings import SHORTHANDS, Settings
from hybridml.errors import InputError


def find_unused_keys(keys: Iterable[str], config: DictConfig, settings: Settings) -> dict[str, str]:
    """Map each of `keys` that has no effect to the reason."""
    rules = [*_list_model_rules(config, settings), *_list_data_rules(settings)]
    return {key: reason for key in keys for pattern, reason in rules if re.fullmatch(pattern, key)}


def reject_unused_keys(reasons_by_key: Mapping[str, str]) -> None:
    for key, reason in reasons_by_key.items():
        raise InputError(f"{key} has no effect, because {reason}; leave it out")


def _list_model_rules(config: DictConfig, settings: Settings) -> Iterator[tuple[str, str]]:
    """Patterns of the keys that this model ignores, each with the reason."""
    model, name = settings.model.model_dump(), f"model={settings.model.name}"
    interpolated_keys = re.findall(r"\$\{\.*(\w+)\}", str(OmegaConf.to_container(config)))
    for key in set(SHORTHANDS) - set(interpolated_keys):
        yield key, f"{name} does not read it"
    if "candidates" in model:  # any of them may be a network
        return
    training = model.get("training", {})
    if not training:
        yield r"trainer\.(?!threads|devices|accelerator).*|callbacks.*", f"{name} trains no network"
        if settings.trainer.accelerator in ("gpu", "cuda"):
            yield "trainer|trainer.accelerator", f"{name} trains no network"
    if not (model.get("window") or "w" in model.get("network", {})):
        yield "data.sort_by", f"{name} does not sort its rows"
    if training.get("optimizer") == "adam":
        yield "model.training.momentum", "the optimizer is adam"
    if training.get("loss") == "mse":
        yield "model.training.beta", "the loss is mse"


def _list_data_rules(settings: Settings) -> Iterator[tuple[str, str]]:
    """Patterns of the keys that this table and this split ignore, each with the reason."""
    data, split = settings.data, settings.split
    kind = "column" if split.kind == "auto" and split.column else split.kind
    if kind != "kfold":
        yield "split.folds", "only split=kfold reads it"
    if kind != "extrapolate":
        yield "split.side", "only split=extrapolate reads it"
    if kind in ("column", "kfold", "none"):
        yield "split.test_fraction", f"split={kind} decides the test rows"
    if not settings.has_validation_folds:
        yield "level|side|confidence|group_offsets", "intervals need validation folds"
    if not data.path:
        yield (
            "data.(sheet|decimal|encoding|delimiter|header|pivot.*|measurements.*)",
            "no file is read",
        )
    if data.mechanism:
        yield "extrapolation.reach_without_mechanism", "a mechanism is set"
    elif data.path or data.name != "table":  # the estimator may pass a callable mechanism
        yield "extrapolation.(reach|fade)", "no mechanism is set"
