"""The LightningModule that trains all members of a network at once."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from hybridml.errors import InputError
from hybridml.evaluation.metrics import create_metrics
from hybridml.kernels.dispatch import CompilationError
from hybridml.kernels.torch_adapter import has_forward_hooks
from hybridml.learners.network.compiled_steps import WARMUP_FRACTION, CompiledSteps
from hybridml.learners.network.datamodule import ResidualDataModule, TrainingBatch
from hybridml.learners.network.freezing import create_predictor, freeze_network
from hybridml.learners.network.lightning_adapter import advance_global_step
from hybridml.learners.network.settings import TrainingConfig
from hybridml.networks.blueprint import NetworkSpec, get_built_in_networks
from hybridml.networks.members import Members
from hybridml.stats.sampling import subsample_evenly

MAX_STEPS_PER_CALL = 128  # a kernel cannot be interrupted, and its rows are drawn in advance
INITIALIZATION_ROWS = 2_048  # for a network that initialises itself from the data


class ResidualModule(LightningModule):
    """Minimises each member's loss. Their sum is differentiated, so no gradient is shared.

    On small tables a step is mostly overhead, so one Lightning batch is a round of several
    optimiser steps, and the optimiser sees all weights as one vector. On a CPU, a recordable
    network takes its steps in compiled code, unless a subclass or a hook changes what a step does.
    `global_step` counts the optimiser steps. The module logs `loss/train`, and the out-of-fold
    scores as `validation/mae` and so on. docs/python.md has an example.

    Parameters
    ----------
    data : ResidualDataModule
        The rows, and the settings from which the network is built.
    recipe : Training, optional
        The training settings, by default those of `data`.

    Attributes
    ----------
    network : Members
    curves : list of dict
        The step, the loss and the scores at each validation.
    """

    def __init__(self, data: ResidualDataModule, recipe: TrainingConfig | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.data, self.recipe = data, recipe or data.model.training
        self.network = build_network(data)
        self.scores = create_metrics().clone(prefix="validation/")
        if not data.task.has_mechanism:
            del self.scores["mir"]
        self.curves: list[dict[str, float | None]] = []
        self.compiled: CompiledSteps | None = None

    @property
    def correlation_weight(self) -> float:
        """The weight of DINN's term. The kernels implement the loss of a class that defines it."""
        return 0.0

    @property
    def finished(self) -> bool:
        """Whether training completed, rather than being stopped by the Trainer."""
        return self.global_step >= self.recipe.steps

    def predict(self, features: ArrayLike, mechanism: ArrayLike | None = None) -> np.ndarray:
        """The members' mean prediction in the user's units.

        Parameters
        ----------
        features : array of shape (rows, n)
        mechanism : array of shape (rows,), optional
            The formula's value, if the module was trained with one.
        """
        if (mechanism is not None) != self.data.task.has_mechanism:
            raise InputError("pass a mechanism if, and only if, the module was trained with one")
        x = torch.tensor(np.asarray(features, float))
        base = x.new_zeros(len(x)) if mechanism is None else x.new_tensor(np.asarray(mechanism))
        corrector = self.data.scaled.create_corrector(freeze_network(self.network, self.data))
        return corrector(x, base, {}).mean(0).numpy()

    def loss(self, batch: TrainingBatch) -> Tensor:
        """The members' losses, summed. With loss=mse each is RP-CATE's Eq. 15."""
        total = self.misfit(self.network(batch.x), batch)
        return (
            total + self.recipe.l2 * self.network.compute_norms().sum() if self.recipe.l2 else total
        )

    def misfit(self, output: Tensor, batch: TrainingBatch) -> Tensor:
        if self.recipe.loss == "mse":
            total = nn.functional.mse_loss(output, batch.y, reduction="sum")
        else:
            beta = self.recipe.beta
            total = nn.functional.smooth_l1_loss(output, batch.y, reduction="sum", beta=beta)
        return total / output.shape[1]

    def on_train_start(self) -> None:
        self.compiled, self._uses_wrapper = None, True  # the first step creates the moments
        if not self._is_customized() and self.network.supports_compilation():
            (optimizer,) = self.trainer.optimizers
            self.compiled = CompiledSteps(
                self.network, self.data, self.recipe, optimizer, self.correlation_weight
            )

    def training_step(self, draws: Iterator[np.ndarray], index: int) -> None:
        """One round of optimiser steps, each on a separate draw of rows."""
        (optimizer,), schedule = self.trainer.optimizers, cast(Any, self.lr_schedulers())
        limit = self.trainer.max_steps
        first_step = self.global_step
        draws = islice(draws, limit - first_step if limit > 0 else None)
        loss: float | Tensor = 0.0
        if self._uses_wrapper:  # Lightning's wrapper runs the hooks, and is slow
            loss = self._run_step(next(draws), cast(Optimizer, self.optimizers()), schedule)
            self._uses_wrapper = not self.compiled or self._has_optimizer_hook()
        while block := list(islice(draws, MAX_STEPS_PER_CALL)):
            if self.compiled:
                loss += self.compiled.run_steps(block, schedule)
            else:
                loss += sum(self._run_step(draw, optimizer, schedule) for draw in block)
            advance_global_step(self.trainer, len(block))
        self.trainer.should_stop |= self.finished
        # A call of `log` costs as much as a step, so it is made only when a logger would write.
        interval = self.trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        if self.finished or (index + 1) % interval == 0:
            loss_count = (self.global_step - first_step) * len(self.data.pools)
            self.log("loss/train", loss / loss_count, prog_bar=True)
            self._log_step()

    def _run_step(self, draw: np.ndarray, optimizer: Optimizer, schedule: Any) -> Any:
        try:
            loss = (
                self.compiled.compute_gradient(draw)
                if self.compiled
                else self._compute_gradient(draw)
            )
        except CompilationError:
            self.compiled, loss = None, self._compute_gradient(draw)
        optimizer.step()
        if isinstance(schedule, OneCycleLR):
            schedule.step()
        return loss

    def _compute_gradient(self, draw: np.ndarray) -> Tensor:
        (vector,) = self.trainer.optimizers[0].param_groups[0]["params"]
        batch = TrainingBatch(*(tensor.to(vector.device) for tensor in self.data.get_batch(draw)))
        loss = self.loss(batch)
        gradients = torch.autograd.grad(loss, self._get_trainable_weights(), materialize_grads=True)
        self.clip(gradients)
        vector.grad = torch.cat([gradient.ravel() for gradient in gradients])
        return loss.detach()

    def _has_optimizer_hook(self) -> bool:
        defaults = LightningModule.on_before_optimizer_step, Callback.on_before_optimizer_step
        owners = self, *self.trainer.callbacks  # type: ignore[attr-defined]
        hooks = (owner.on_before_optimizer_step for owner in owners)
        return any(getattr(hook, "__func__", hook) not in defaults for hook in hooks)

    def _is_customized(self) -> bool:
        """Whether a subclass, a hook or a frozen weight requires autograd in every step."""
        base_class = next(cls for cls in type(self).__mro__ if "correlation_weight" in vars(cls))
        methods = "loss", "misfit", "clip", "configure_optimizers"
        return (
            any(getattr(type(self), name) is not getattr(base_class, name) for name in methods)
            or type(self.data).get_batch is not ResidualDataModule.get_batch
            or has_forward_hooks(self.network)
            or not all(weight.requires_grad for weight in self.network.parameters())
        )

    def clip(self, gradients: Sequence[Tensor]) -> None:
        """Limit each member's gradient norm, in place."""
        if self.recipe.clip is None:
            return
        for member_gradients in self.network.group_by_member(gradients):
            factor = (self.recipe.clip / nn.utils.get_total_norm(member_gradients)).clamp(max=1)
            for gradient in member_gradients:
                gradient.mul_(factor)

    def validation_step(self, rows: Tensor) -> None:
        """Score rows out of fold, through the path that will predict."""
        if not len(rows):
            return
        task, indices = self.data.task, rows.cpu().numpy()
        predictor = (
            create_predictor(self.network, self.data, final=self.finished)
            if rows.is_cpu
            else freeze_network(self.network, self.data)
        )
        prediction = self.data.predict_out_of_fold(predictor, indices)
        columns = (prediction, task.truth[indices], task.mechanism[indices])
        self.scores.update(*(column.to(self.device) for column in columns))
        self.log_dict(self.scores, batch_size=len(rows))
        self._log_step()

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            logged = self.trainer.callback_metrics
            point = {name: float(x) for name, x in logged.items() if x.isfinite()}
            self.curves.append({**point, "step": self.global_step})

    def _log_step(self) -> None:
        # Lightning uses the value named "step" as the x axis, and otherwise counts rounds.
        if self.loggers:
            self.log("step", float(self.global_step), batch_size=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        recipe, adam = self.recipe, self.recipe.optimizer == "adam"
        vector = nn.Parameter(parameters_to_vector(self._get_trainable_weights()).detach())
        vector_to_parameters(
            vector.data, self._get_trainable_weights()
        )  # the weights become views of it
        options: dict[str, Any] = {
            "lr": recipe.lr,
            "weight_decay": recipe.weight_decay,
            "fused": True,
        }
        optimizer = (
            AdamW([vector], betas=(0.9, recipe.adam_beta2), **options)
            if adam
            else SGD([vector], momentum=recipe.momentum, **options)
        )
        if recipe.schedule == "constant" or recipe.steps < 10:
            return optimizer
        schedule = OneCycleLR(
            optimizer, recipe.lr, recipe.steps, pct_start=WARMUP_FRACTION, cycle_momentum=adam
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _get_trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self.network.parameters() if weight.requires_grad]


def build_network(data: ResidualDataModule) -> Members:
    """A new network with one member for each of the data's pools."""
    arguments, architecture = dict(data.model.network), data.model.architecture
    target = arguments.pop("_target_")
    if data.scaled.directions is not None and data.model.monotonic_architecture:
        architecture = data.model.monotonic_architecture
        arguments["directions"] = data.scaled.directions.tolist()
        target = f"{architecture.__module__}.{architecture.__qualname__}"
    name = next(
        (tag for tag, candidate in get_built_in_networks().items() if candidate is architecture),
        target,
    )
    x, y = data.scaled.x, data.scaled.y
    network = NetworkSpec(name, arguments, len(data.pools), x.shape[1]).build(architecture)
    for member, pool in enumerate(data.pools):
        rows = subsample_evenly(pool, INITIALIZATION_ROWS)
        network.initialize_member(member, x[rows].float(), y[rows].float())
    return network
