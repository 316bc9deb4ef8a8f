"""The learner for every network: train the members, retrain those that failed, and freeze."""

from dataclasses import replace

import numpy as np
import torch

from hybridml.errors import InputError
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.dinn import DinnModule
from hybridml.learners.network.freezing import freeze_network
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.network.settings import NetworkSettings
from hybridml.learners.network.trainer import select_gpu_index, train
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.networks.members import Members
from hybridml.stats.sampling import subsample_evenly

# A member stalls if its initial weights saturate the sigmoid layers, which a new seed fixes.
# Only divergence needs a lower learning rate.
RETRY_LR_FACTORS = (1.0, 1.0, 0.2)
CHECKED_ROWS = 2_048


class NetworkLearner(NetworkSettings):
    """An ensemble of networks whose members are the folds."""

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        result = _fit_members(ResidualDataModule(task, self), monitor)
        if task.folds is not None and task.forward:
            # No fold's member has seen the latest rows, so new ones are trained on all of them.
            final = self.fit(task.without_folds(), _disable_logging(monitor))
            return replace(result, corrector=final.corrector, notes=result.notes + final.notes)
        return result


def _fit_members(data: ResidualDataModule, monitor: Monitor) -> LearnerResult:
    task, module = data.task, _train_module(data, monitor, attempt=0)
    network, notes = module.network, []
    errors = compute_training_errors(network, data)
    if not module.finished:
        notes.append(f"the Trainer stopped at step {module.global_step} of {module.recipe.steps}")
    for attempt in range(1, len(RETRY_LR_FACTORS) + 1):
        failed = np.flatnonzero(find_failed_members(errors, data))
        if not len(failed) or not module.finished:
            break
        if attempt == 1:
            notes.append(f"retrained {_format_members(failed)}, after a stall or divergence")
        retry_data = ResidualDataModule(task, data.model, failed.tolist())
        retry_network = _train_module(retry_data, _disable_logging(monitor), attempt).network
        for index, error in enumerate(compute_training_errors(retry_network, retry_data)):
            if error < errors[failed[index]]:
                network.set_member_state(failed[index], retry_network.get_member_state(index))
                errors[failed[index]] = error

    dropped = np.flatnonzero(find_failed_members(errors, data))
    if len(dropped) == task.members:
        raise InputError(f"every member diverged or saturated at lr={module.recipe.lr}; lower lr")
    selected_members = None
    if len(dropped):
        names = _format_members(dropped)
        notes.append(f"left {names} out of the ensemble and of the validation scores")
        selected_members = torch.from_numpy(np.flatnonzero(~find_failed_members(errors, data)))
    predictor, out_of_fold = freeze_network(network, data), None
    if task.folds is not None:
        members = np.setdiff1d(range(task.members), dropped)
        rows = np.sort(np.concatenate([task.get_scored_rows(member) for member in members]))
        out_of_fold = torch.full_like(task.truth, torch.nan)
        out_of_fold[rows] = data.predict_out_of_fold(predictor, rows)
    return LearnerResult(
        data.scaled.create_corrector(predictor, selected_members), out_of_fold, notes, module.curves
    )


def compute_training_errors(network: Members, data: ResidualDataModule) -> np.ndarray:
    """Each member's training error relative to that of a constant; inf if the member diverged."""
    predictor = freeze_network(network, data)
    errors = np.zeros(len(data.pools))
    for member, pool in enumerate(data.pools):
        rows = subsample_evenly(pool, CHECKED_ROWS)
        y, output = data.scaled.y[rows], data.scaled.apply(predictor, rows)[member]
        # The clamp limits the effect of an outlier that only some members train on.
        constant = float((y - y.median()).abs().clamp(max=3).mean())
        error = float((y - output).abs().clamp(max=3).mean())
        if not error < 2 * constant + 1:
            errors[member] = np.inf
        elif constant > 1e-3:
            errors[member] = error / constant
    return errors


def find_failed_members(errors: np.ndarray, data: ResidualDataModule) -> np.ndarray:
    """A mask of the members that diverged, or whose error is far above the best member's.

    A member is compared only with those that have at least 75% as many training rows.
    """
    sizes = np.array([len(pool) for pool in data.pools])
    best = np.where(sizes >= 0.75 * sizes[:, None], errors, np.inf).min(1)
    return np.isinf(errors) | (errors > np.minimum(3 * best + 0.15, best + 0.45))


def _train_module(data: ResidualDataModule, monitor: Monitor, attempt: int) -> ResidualModule:
    model, recipe = data.model, data.model.training
    if attempt:
        recipe = recipe.model_copy(update={"lr": recipe.lr * RETRY_LR_FACTORS[attempt - 1]})
    seed, gpu = data.task.seed + 1_000_003 * attempt, select_gpu_index(data.task.trainer)
    # By default, fork_rng would initialise every GPU, and torch.manual_seed would reseed them all.
    with torch.random.fork_rng(devices=[] if gpu is None else [gpu]):
        torch.default_generator.manual_seed(seed)
        if gpu is not None:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        module = (DinnModule if model.dinn else ResidualModule)(data, recipe)
        train(module, data.task.trainer, monitor)
    return module


def _disable_logging(monitor: Monitor) -> Monitor:
    """A monitor for a repeated training, whose curves would overwrite those of the first."""
    return replace(monitor, loggers=(), curves=False)


def _format_members(members: np.ndarray) -> str:
    return f"member{'s' * (len(members) > 1)} {', '.join(str(k + 1) for k in members)}"
