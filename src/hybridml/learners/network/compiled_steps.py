"""Optimiser steps in compiled code, with the members distributed over the job's cores."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from hybridml.kernels import count_usable_cores
from hybridml.kernels.compiled import LossConfig
from hybridml.kernels.dispatch import run_kernel
from hybridml.kernels.symbols import record_tape
from hybridml.kernels.tape import Tape, Workspace
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.settings import TrainingConfig
from hybridml.networks.members import Members

# A large batch is processed in tiles of rows, so that the values stay in the cache.
MIN_TILE_ROWS = 96
TILE_VALUES = 2**17
WARMUP_FRACTION = 0.3


def evaluate_one_cycle(steps: np.ndarray, total_steps: int, levels: list[float]) -> np.ndarray:
    """`OneCycleLR` for many steps at once: half cosines via the start, peak and end `levels`."""
    phases = np.interp(steps, [0, WARMUP_FRACTION * total_steps - 1, total_steps - 1], [0, 1, 2])
    return np.interp(phases // 1 + np.sin(np.pi / 2 * (phases % 1)) ** 2, [0, 1, 2], levels)


class CompiledSteps:
    """Trains a recorded network in place, with the state and the update rule of `optimizer`.

    The members are independent, so the result does not depend on the number of cores. The optimiser
    has one parameter: the vector of which all the network's weights are views.
    """

    def __init__(
        self,
        network: Members,
        data: ResidualDataModule,
        recipe: TrainingConfig,
        optimizer: Optimizer,
        correlation_weight: float,
    ) -> None:
        self.data, self.optimizer, self.is_adam = data, optimizer, isinstance(optimizer, AdamW)
        (self.vector,) = optimizer.param_groups[0]["params"]
        window = data.model.window
        tape = record_tape(
            lambda x: network.forward(x.unflatten(1, (window, -1)) if window else x),
            (window or 1) * data.x.shape[1],
        )
        tape.skip_input_gradient()
        self.operations, members = tape.to_array(), len(data.pools)
        # The index in the vector of each member's weights, in the tape's order; −1 if derived.
        self.positions = np.hstack(
            [
                int(w.storage_offset()) + np.arange(w.numel()).reshape(members, -1)
                if w.requires_grad
                else np.full((members, w.numel() // members), -1)
                for w in tape.weights
            ]
        )
        self.loss_config = LossConfig(
            recipe.loss == "mse",
            float(recipe.beta),
            float(recipe.l2),
            float(recipe.clip or math.inf),
            correlation_weight,
        )
        self.reads_order = bool(window) or not tape.has_independent_rows
        self._allocate_workspaces(tape)

    def _allocate_workspaces(self, tape: Tape) -> None:
        data, tile_rows = self.data, self.data.length
        if tape.has_independent_rows and not self.loss_config.correlation_weight:
            tile_count = max(1, TILE_VALUES // (tape.channel_count * MIN_TILE_ROWS))
            tile_rows = min(tile_rows, tile_count * MIN_TILE_ROWS)
        self.table = data.x, data.y, data.ranks, data.model.window or 1, tile_rows
        thread_count = min(len(data.pools), count_usable_cores())
        self.workspaces = tape.create_workspaces(thread_count, tile_rows)

    def compute_gradient(self, draw: np.ndarray) -> float | Tensor:
        """Set the vector's gradient for `draw` (members, count). Returns the summed loss."""
        self.vector.grad = torch.zeros_like(self.vector)
        return self._run_kernel([draw], [self.vector] * 2, np.empty((0, 6)))

    def run_steps(self, draws: Sequence[np.ndarray], schedule: Any) -> float | Tensor:
        """Run one step per draw and return the summed loss. The optimiser's state must exist."""
        (group,), state = self.optimizer.param_groups, self.optimizer.state[self.vector]
        betas = (*group["betas"], group["eps"]) if self.is_adam else (group["momentum"], 0, 0)
        rates = np.tile([group["lr"], *betas, group["weight_decay"], 0.0], (len(draws), 1))
        rates[:, 5] = int(state.get("step", 0)) + 1 + np.arange(len(draws))
        if schedule is not None:
            steps = schedule.last_epoch + np.arange(len(draws))
            lrs = [group[key] for key in ("initial_lr", "max_lr", "min_lr")]
            rates[:, 0] = evaluate_one_cycle(steps, schedule.total_steps, lrs)
            if self.is_adam:
                momenta = [group[key] for key in ("max_momentum", "base_momentum", "max_momentum")]
                rates[:, 1] = evaluate_one_cycle(steps, schedule.total_steps, momenta)
            schedule.last_epoch = int(steps[-1])
            schedule.step()
        if self.is_adam:
            state["step"] += len(draws)
            moments = [state["exp_avg"], state["exp_avg_sq"]]
        else:  # SGD has no second moment, and no first moment without momentum
            zeros = torch.zeros_like(self.vector)
            moments = [state.get("momentum_buffer", zeros), zeros]
        return self._run_kernel(draws, moments, rates)

    def _run_kernel(
        self, draws: Sequence[np.ndarray], moments: list[Tensor], rates: np.ndarray
    ) -> float | Tensor:
        rows, counts = self.data.stack_draws(draws)
        rows = self.data.sort_rows(rows) if self.reads_order else rows
        vectors = tuple(t.detach().numpy() for t in (self.vector, self.vector.grad, *moments))
        step_arguments = counts, self.loss_config, rates, self.is_adam
        losses, pending_members = np.zeros(len(rows)), iter(range(len(rows)))

        def run_members(workspace: Workspace) -> None:
            buffers = *workspace, np.empty(workspace.values.shape[1], np.int64)
            for k in pending_members:
                member_arguments = vectors, self.positions[k], *buffers, *self.table, rows[k]
                losses[k] = run_kernel(
                    "descent",
                    "run_optimizer_steps",
                    self.operations,
                    *member_arguments,
                    *step_arguments,
                )

        # The calling thread also runs members, since starting a thread is slow for a short call.
        first, *others = self.workspaces
        with ThreadPoolExecutor(len(self.workspaces)) as pool:
            results = pool.map(run_members, others)
            run_members(first)
            list(results)
        return float(losses.sum())
