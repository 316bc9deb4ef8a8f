"""The Lightning loggers of a job: TensorBoard, CSV, MLflow or any other."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from hybridml.config.targets import instantiate_setting
from hybridml.errors import InputError
from hybridml.reporting.ranking import select_main_settings
from hybridml.reporting.terminal import SCORE_LABELS

DEFAULT_HPARAMS = ("N", "lr", "model", "w")
MAP_PIXELS_PER_FEATURE = 24


def open_loggers(configs: Mapping[str, Any], directory: Path) -> list[Logger]:
    """The loggers of the `logger` section. A relative `save_dir` is inside `directory`."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # MLflow reports its use by default
    loggers = []
    for name, config in configs.items():
        overrides = (
            {"save_dir": str(directory / config["save_dir"])} if config.get("save_dir") else {}
        )
        with _lock_sqlite_store(str(config.get("tracking_uri"))):
            logger = instantiate_setting(f"logger.{name}", config | overrides)
            if not isinstance(logger, Logger):
                raise InputError(f"logger.{name}: its _target_ is not a Lightning Logger")
            _ = logger.version  # MLflow creates its experiment on first access
        loggers.append(logger)
    return loggers


def _lock_sqlite_store(uri: str) -> AbstractContextManager[Any]:
    """A lock for a SQLite `uri`, since concurrent creation of its schema fails."""
    file = uri.removeprefix("sqlite:///")
    return nullcontext() if file == uri else FileLock(f"{file}.lock")


def log_results(
    loggers: Sequence[Logger],
    record: dict[str, Any],
    metrics: dict[str, Any],
    attention: list[list[list[float]]],
) -> None:
    """Log a finished job's main settings and scores, and close the loggers."""
    settings = select_main_settings(record["settings"]) | {"target": metrics["target"]}
    settings["overrides"] = record["command"].removeprefix("hybridml train").strip()
    sections = {"final_validation": "validation", "test": "hybrid"}
    scores = {
        f"{prefix}/{key}": metrics[name][key]
        for prefix, name in sections.items()
        for key in SCORE_LABELS
    }
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            _log_to_tensorboard(logger, settings, scores, attention)
        else:
            logger.log_hyperparams(settings)
            logger.log_metrics({tag: x for tag, x in scores.items() if x is not None}, step=0)
        logger.finalize("success")


def _log_to_tensorboard(
    logger: TensorBoardLogger,
    settings: dict[str, Any],
    scores: dict[str, float | None],
    attention: list[list[list[float]]],
) -> None:
    """Log the same keys for every job, since HPARAMS reads its schema from one arbitrary run."""
    # HPARAMS shows the first five names alphabetically, so the others get the prefix "with/".
    hparams = {
        key if key in (*DEFAULT_HPARAMS, "overrides") else f"with/{key}": _replace_none(value)
        for key, value in settings.items()
    }
    logger.log_hyperparams(hparams, {tag: _replace_none(value) for tag, value in scores.items()})
    for block, weights in enumerate(map(np.array, attention), start=1):
        image = (weights / weights.max()).repeat(MAP_PIXELS_PER_FEATURE, axis=0)
        logger.experiment.add_image(f"attention/block_{block}", image, dataformats="HW")


def _replace_none(value: Any) -> Any:
    return math.nan if value is None else value
