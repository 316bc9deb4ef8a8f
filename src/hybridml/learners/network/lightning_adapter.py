"""The Lightning adapter: its undocumented interfaces. pyproject.toml bounds its version."""

from lightning import Trainer


def advance_global_step(trainer: Trainer, step_count: int) -> None:
    """Add optimiser steps that bypassed Lightning's wrapper to `trainer.global_step`."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(step_count)
