"""DINN (Ashraf and Dua): a loss that also matches each input's correlation with the target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridml.errors import InputError
from hybridml.kernels.compiled import MIN_CORRELATION_NORM
from hybridml.learners.network.datamodule import ResidualDataModule, TrainingBatch
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.network.settings import TrainingConfig
from hybridml.stats.sampling import subsample_evenly

STOP_CHECK_ROWS = 4_096


def compute_correlations(x: Tensor, z: Tensor) -> Tensor:
    """Pearson's r of each input, x (members, n, rows), with z (members, rows); 0 for a constant."""
    x = torch.nn.functional.normalize(
        x - x.mean(-1, keepdim=True), dim=-1, eps=MIN_CORRELATION_NORM
    )
    z = torch.nn.functional.normalize(
        z - z.mean(-1, keepdim=True), dim=-1, eps=MIN_CORRELATION_NORM
    )
    return (x * z[:, None]).sum(-1)


class DinnModule(ResidualModule):
    """L = λ/(1+λ)·Σ(D − Z)²/N + 1/(1+λ)·Σᵢ(r(Xᵢ, D) − r(Xᵢ, Z))²/N (the poster's Eq. 1).

    Training uses the exact gradient of Eq. 1, which the printed Eqs. 2 to 5 are not.
    """

    def __init__(self, data: ResidualDataModule, recipe: TrainingConfig | None = None) -> None:
        super().__init__(data, recipe)
        if data.model.dinn is None:
            raise InputError("DinnModule needs the settings of model=dinn")
        self.dinn = data.model.dinn
        self.stopped_states: dict[int, Sequence[Tensor]] = {}
        count = min(STOP_CHECK_ROWS, *map(len, data.pools))
        rows = torch.stack([torch.from_numpy(subsample_evenly(pool, count)) for pool in data.pools])
        self.check_inputs, y = data.get_batch(rows.numpy())
        self.target_correlations = compute_correlations(self.check_inputs, y)

    @property
    def correlation_weight(self) -> float:
        return 1 / (1 + self.dinn.lam)

    @property
    def finished(self) -> bool:
        return super().finished or len(self.stopped_states) == len(self.data.pools)

    def misfit(self, output: Tensor, batch: TrainingBatch) -> Tensor:
        gaps = compute_correlations(batch.x, batch.y) - compute_correlations(batch.x, output)
        mismatch = gaps.square().sum() / output.shape[1]
        return super().misfit(output, batch).lerp(mismatch, self.correlation_weight)

    @torch.no_grad()
    def on_train_batch_end(self, *_args: Any) -> None:
        """Stop a member once every correlation gap on its training rows is below `dinn.goal`.

        The poster's rule uses the minimum over inputs, which one uncorrelated input meets
        immediately.
        """
        if not self.dinn.goal:
            return
        self._restore_stopped_members()
        x = self.check_inputs.to(self.device)
        correlations = compute_correlations(x, self.network(x)).cpu()
        gaps = (correlations - self.target_correlations).abs().amax(1)
        for member in (gaps < self.dinn.goal).nonzero().flatten().tolist():
            self.stopped_states.setdefault(
                member, [t.clone() for t in self.network.get_member_state(member)]
            )
        self.trainer.should_stop |= self.finished

    def on_train_end(self) -> None:
        self._restore_stopped_members()

    def _restore_stopped_members(self) -> None:
        for member, state in self.stopped_states.items():
            self.network.set_member_state(member, state)
