"""The LightningDataModule: the residual, its scalers, and the batches of all members."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning import LightningDataModule
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader

from hybridml.config.presets import make_settings
from hybridml.errors import InputError
from hybridml.learners.base import make_learner
from hybridml.learners.network.settings import NetworkSettings
from hybridml.learners.task import Task
from hybridml.model.predictors import Predictor, build_windows
from hybridml.stats.sampling import subsample_evenly

MAX_ROUNDS = 100
SHUFFLED_ROWS = 8_192  # a small pool is shuffled for many steps in one call
CURVE_ROWS = 2_048  # validation curves on a large table use a sample; the final scores use all rows


class TrainingBatch(NamedTuple):
    """The scaled inputs and residuals of one optimiser step."""

    x: Tensor  # (members, n, rows), or windows (members, w, n, rows)
    y: Tensor  # (members, rows)


class ResidualDataModule(LightningDataModule):
    """Serves the scaled residual (true minus mechanism) of the training rows.

    Each step draws, for each member, rows from outside its fold, and sorts them: RP-CATE's PSD
    module (Eq. 1). Subsampling the sequence and shuffling its ties prevent a network from learning
    positions that a new row cannot have.

    Parameters
    ----------
    task : Task
        The training rows and their folds.
    model : NetworkSettings
        The network's settings, which set the scaling, the batches' size and their number.
    members : sequence of int, optional
        The task's members to serve, if not all of them.
    """

    def __init__(self, task: Task, model: NetworkSettings, members: Sequence[int] = ()) -> None:
        super().__init__()
        self.task, self.model = task, model
        self.scaled = model.scale(task)
        self.keys = self.scaled.x[:, task.sort_feature].contiguous()
        members = members or range(task.members)
        self.pools = [task.get_training_rows(member) for member in members]
        self._scoring_members = np.full(len(self.keys), -1)
        for index, member in enumerate(members):
            self._scoring_members[task.get_scored_rows(member)] = index
        self.length = min(self.model.training.batch_rows, *map(len, self.pools))
        self.rounds = min(MAX_ROUNDS, self.model.training.steps)
        self.rng = np.random.default_rng(task.seed)
        ranks = np.unique(self.keys.numpy(), return_inverse=True)[1]
        self.ranks = np.append(ranks, len(ranks))  # the row −1 is padding, and sorts last
        self.x, self.y = self.scaled.x.float().contiguous().numpy(), self.scaled.y.float().numpy()

    @classmethod
    def from_arrays(
        cls,
        features: ArrayLike,
        truth: ArrayLike,
        mechanism: ArrayLike | None = None,
        *,
        sort_feature: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> Self:
        """A data module with random folds. docs/python.md has an example.

        Parameters
        ----------
        features : array of shape (rows, n)
        truth : array of shape (rows,)
        mechanism : array of shape (rows,), optional
            The formula's value for each row.
        sort_feature : int
            The column of `features` by which RP-CATE and the window networks sort the rows.
        options : dict, optional
            Settings by their dotted keys, such as {"model": "mlp", "steps": 500, "members": 3}.
        """
        settings = make_settings({"data.target": "truth", **(options or {})})
        if settings.rising or settings.falling:
            raise InputError("rising and falling name columns, so they need HybridRegressor")
        task = Task.from_arrays(
            features,
            truth,
            mechanism,
            members=settings.members,
            seed=settings.seed,
            sort_feature=sort_feature,
            ratio=settings.correction == "ratio",
            trainer=settings.trainer,
        )
        learner = make_learner(settings.model)
        if not isinstance(learner, NetworkSettings):
            raise InputError(f"model={learner.name} is not a network, so Lightning cannot train it")
        return cls(task if settings.has_validation_folds else task.without_folds(), learner)

    def train_dataloader(self) -> Iterator[Iterator[np.ndarray]]:
        """All steps, grouped into rounds. Lightning counts one round as one batch."""
        draws = self.iterate_draws()
        ends = np.linspace(0, self.model.training.steps, self.rounds + 1).round().astype(int)
        return (islice(draws, steps) for steps in np.diff(ends))

    def iterate_batches(self) -> Iterator[TrainingBatch]:
        """An infinite iterator over the batch of each draw."""
        return map(self.get_batch, self.iterate_draws())

    def iterate_draws(self) -> Iterator[np.ndarray]:
        """An infinite iterator over each step's row indices (members, count)."""
        min_count = max(1, round(self.model.training.min_share * self.length))
        if min_count == max(map(len, self.pools)) and self.keys.unique().numel() == len(self.keys):
            yield from repeat(np.array(self.pools))  # all rows, and no ties to shuffle
        samples = [self._iterate_samples(pool) for pool in self.pools]
        while True:
            count = int(self.rng.integers(min_count, self.length + 1))
            yield np.array([next(member_samples)[:count] for member_samples in samples])

    def val_dataloader(self) -> DataLoader[Tensor]:
        """One batch: the indices of the rows on which the validation curves are computed."""
        rows = torch.from_numpy(
            subsample_evenly(np.flatnonzero(self._scoring_members >= 0), CURVE_ROWS)
        )
        # A separate generator prevents validation from changing training's random numbers.
        return DataLoader([rows], batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]

    def get_batch(self, rows: np.ndarray) -> TrainingBatch:
        """The batch of `rows` (members, count), with each member's rows sorted."""
        rows = self.sort_rows(rows)
        x = torch.from_numpy(self.x.take(rows, 0).mT.copy())
        y = torch.from_numpy(self.y.take(rows))
        if window := self.model.window:
            ranks = torch.from_numpy(self.ranks[rows])
            x = build_windows(x, torch.searchsorted(ranks, ranks), x, window)
        return TrainingBatch(x, y)

    def stack_draws(self, draws: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Several steps' rows (members, steps, length), padded with −1, and their row counts."""
        rows = np.full((len(self.pools), len(draws), self.length), -1, np.int32)
        for step, draw in enumerate(draws):
            rows[:, step, : draw.shape[1]] = draw
        return rows, np.array([draw.shape[1] for draw in draws])

    def predict_out_of_fold(self, predictor: Predictor, rows: np.ndarray) -> Tensor:
        """Predict `rows` in the user's units, each by the member that did not train on it."""
        scaled = self.scaled.apply(predictor, rows)[
            self._scoring_members[rows], np.arange(len(rows))
        ]
        return self.scaled.to_predictions(scaled, rows)

    def select_context_rows(self, length: int) -> list[np.ndarray]:
        """The sorted rows that each member stores, subsampled evenly to at most `length`."""
        return [subsample_evenly(rows, length) for rows in self._sorted_pools]

    @cached_property
    def _sorted_pools(self) -> list[np.ndarray]:
        # Ties are shuffled as in a training step, but always in the same way.
        return [self.sort_rows(np.random.default_rng(0).permutation(pool)) for pool in self.pools]

    def sort_rows(self, rows: np.ndarray) -> np.ndarray:
        """Sort the last axis of `rows` stably by the sort feature."""
        # With each row's position in the low bits, the fast unstable sort becomes a stable one.
        packed = (self.ranks[rows] << 32) + np.arange(rows.size).reshape(rows.shape)
        packed.sort()
        return rows.take(packed & 0xFFFFFFFF)

    def _iterate_samples(self, pool: np.ndarray) -> Iterator[np.ndarray]:
        batches, shuffles = len(pool) // self.length, 1 + SHUFFLED_ROWS // len(pool)
        while True:
            shuffled = self.rng.permuted(np.tile(pool, (shuffles, 1)), axis=1)
            yield from shuffled[:, : batches * self.length].reshape(-1, self.length)
