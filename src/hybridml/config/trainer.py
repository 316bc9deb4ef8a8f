"""The settings of the Lightning Trainer, its callbacks and its loggers."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, model_validator

from hybridml.config.section import Count, Section

# Trainer arguments that are harmful or have no effect here, keyed by the reason.
_UNSUPPORTED_ARGUMENTS = {
    "a job runs on one device, because its members share each operation; use a sweep for more": (
        "strategy num_nodes sync_batchnorm use_distributed_sampler"
    ),
    "training is one pass of random batches, and its length is set by steps": (
        "max_epochs min_epochs limit_train_batches overfit_batches check_val_every_n_epoch "
        "reload_dataloaders_every_n_epochs"
    ),
    "a global norm would couple the members; model.training.clip clips each member": (
        "gradient_clip_val gradient_clip_algorithm"
    ),
    "raise batch_rows for a larger batch": "accumulate_grad_batches",
    "the networks train in float32": "precision",
    "the members are the folds, and a fold that chose its own checkpoint would bias its score": (
        "enable_checkpointing model_registry"
    ),
    "the test rows are scored by the saved model, and not by the Trainer": (
        "limit_test_batches limit_predict_batches"
    ),
    "choose a logger with logger=NAME": "logger",
    "use steps=1 logger=none for a quick trial": "fast_dev_run barebones",
}


def _validate_targets(configs: dict[str, dict[str, Any] | None]) -> dict[str, dict[str, Any]]:
    for name, config in configs.items():
        if config is not None and not isinstance(config.get("_target_"), str):
            raise ValueError(f"the callback or logger '{name}' needs a _target_: its import path")
    return {name: config for name, config in configs.items() if config is not None}


# Objects for Hydra to instantiate, by name. Null removes one.
Targets = Annotated[dict[str, dict[str, Any] | None], AfterValidator(_validate_targets)]


class Trainer(Section):
    """The `trainer` section. Any extra key is an argument of Lightning's Trainer."""

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["cpu", "gpu", "cuda", "auto"]
    devices: int | list[int] | Literal["auto"]
    threads: Count
    callbacks: Targets = {}  # noqa: RUF012 (pydantic copies a default)

    @property
    def arguments(self) -> dict[str, Any]:
        """The extra arguments for Lightning's Trainer."""
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_single_device(self) -> Self:
        if self.devices not in (1, "auto") and not (
            isinstance(self.devices, list) and len(self.devices) == 1 and self.accelerator != "cpu"
        ):
            raise ValueError(
                f"trainer.devices={self.devices}: a job runs on one device, because its members "
                f"share each operation; use 1 or a GPU's [index], and a sweep for more devices"
            )
        return self

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        for reason, keys in _UNSUPPORTED_ARGUMENTS.items():
            for key in self.arguments.keys() & keys.split():
                raise ValueError(f"trainer.{key} cannot be set: {reason}")
        return self
