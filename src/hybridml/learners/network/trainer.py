"""Runs a Lightning Trainer with low overhead, no banners, and no lasting global state."""

import inspect
import logging
import secrets
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from hybridml.config.targets import instantiate_setting
from hybridml.config.trainer import Trainer as TrainerSettings
from hybridml.errors import InputError
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.task import Monitor

CURVE_POINTS = 20
# These count epochs, restart a run or rewrite weights, which is incompatible with joint members.
UNSUPPORTED_CALLBACKS = (
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.OnExceptionCheckpoint,
    callbacks.StochasticWeightAveraging,
)


def train(module: ResidualModule, options: TrainerSettings, monitor: Monitor) -> None:
    """Run `Trainer.fit` with the user's arguments, callbacks and loggers."""
    with suppress_lightning_output(), ExitStack() as stack:
        trainer = _make_trainer(module, options, monitor)
        if select_gpu_index(options) is not None:
            stack.enter_context(use_deterministic_cudnn())
        trainer.fit(module, datamodule=module.data)


def select_gpu_index(options: TrainerSettings) -> int | None:
    """The index of the GPU to train on, or None for the CPU. A missing GPU is an `InputError`."""
    accelerator = options.accelerator
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return None
    index = options.devices[0] if isinstance(options.devices, list) else 0
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(
            f"trainer.accelerator={accelerator} needs CUDA GPU {index}, "
            f"but PyTorch finds {torch.cuda.device_count()} GPUs"
        )
    return index


def _make_trainer(module: ResidualModule, options: TrainerSettings, monitor: Monitor) -> Trainer:
    user_arguments = {
        key: instantiate_setting(f"trainer.{key}", value)
        for key, value in options.arguments.items()
    }
    for key in user_arguments.keys() - inspect.signature(Trainer).parameters.keys():
        raise InputError(f"there is no setting 'trainer.{key}'")
    user_callbacks = [_create_callback(name, recipe) for name, recipe in options.callbacks.items()]
    gpu, interval = select_gpu_index(options), max(1, module.data.rounds // CURVE_POINTS)
    has_progress_bar = any(
        isinstance(callback, callbacks.ProgressBar) for callback in user_callbacks
    )
    arguments: dict[str, Any] = {
        "accelerator": "cpu" if gpu is None else "cuda",
        "devices": 1 if gpu is None else [gpu],
        "plugins": [LightningEnvironment()],  # one process, even inside a Slurm allocation
        # Under Slurm, Lightning resumes from any hpc_ckpt file that it finds in this directory.
        "default_root_dir": Path("lightning_logs", secrets.token_hex(4)),
        "max_epochs": 1,
        "val_check_interval": interval,
        "log_every_n_steps": interval,
        "limit_val_batches": 1.0 if monitor.curves or monitor.loggers or user_callbacks else 0,
        "num_sanity_val_steps": 0,
        "inference_mode": False,
        "logger": list(monitor.loggers) or False,
        "callbacks": [*user_callbacks, _ProgressCallback(monitor, module.recipe.steps)],
        "enable_checkpointing": any(
            isinstance(callback, callbacks.Checkpoint) for callback in user_callbacks
        ),
        "enable_progress_bar": has_progress_bar,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
    }
    try:
        return Trainer(**arguments | user_arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        keys = ", ".join(f"trainer.{key}" for key in user_arguments) or "callbacks"
        raise InputError(f"{keys}: {' '.join(str(error).split())}") from error


def _create_callback(name: str, recipe: Any) -> Callback:
    callback = instantiate_setting(f"callbacks.{name}", recipe)
    kind = type(callback).__name__
    if not isinstance(callback, Callback):
        raise InputError(f"callbacks.{name}: {kind} is not a Lightning Callback")
    if isinstance(callback, UNSUPPORTED_CALLBACKS):
        raise InputError(f"callbacks.{name}: {kind} does not support jointly trained members")
    if str(getattr(callback, "monitor", "")).startswith("validation/"):
        raise InputError(
            f"callbacks.{name}: {kind} cannot follow a validation score. The members are the "
            f"folds, and selecting a checkpoint by a fold's score would bias that score"
        )
    return callback


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Deterministic cuDNN in full float32.

    `cudnn.flags` would do this, but it raises once the caller has set any `fp32_precision`.
    """
    cudnn: Any = torch.backends.cudnn
    settings = [
        (cudnn, "deterministic", True),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cudnn.rnn, "fp32_precision", "ieee"),
    ]
    with ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Suppress Lightning's banners and hints, and re-raise Ctrl-C as `KeyboardInterrupt`."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "RNN module weights")  # they are views of a vector
            yield
    except SystemExit:
        # On Ctrl-C, Lightning ignores SIGINT from then on and exits. Undo both.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class _ProgressCallback(Callback):
    """Shows the optimiser steps in a progress bar, and enforces the monitor's deadline."""

    def __init__(self, monitor: Monitor, steps: int) -> None:
        self.check_time = monitor.check_time
        hidden = None if monitor.progress_bar else True  # None hides it unless on a terminal
        self.bar = tqdm(total=steps, desc="training", leave=False, disable=hidden)

    def on_train_batch_end(self, trainer: Trainer, *_args: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)
        self.check_time()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
