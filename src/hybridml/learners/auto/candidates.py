"""Fits `auto`'s candidates concurrently within the deadline, and checkpoints each result."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

import joblib
import torch
from torch import Tensor

from hybridml.errors import InputError
from hybridml.kernels import count_usable_cores
from hybridml.learners.base import Learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.coupling import Coupling
from hybridml.model.storage import load_parts, save_parts
from hybridml.parts import Part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A learner, and its options within `auto`."""

    learner: Learner
    ratio: bool


class Checkpoint(Part, tag="candidate_checkpoint"):
    """A fitted candidate, in the storage format of a model."""

    corrector: Coupling
    out_of_fold: Tensor | None


@dataclass(frozen=True)
class _CancellableMonitor(Monitor):
    """A monitor that also times out when another thread sets `stop_event`."""

    stop_event: Event | None = None

    def check_time(self) -> None:
        if self.stop_event and self.stop_event.is_set():
            raise TimeoutError
        super().check_time()


def fit_candidates(
    task: Task, candidates: dict[str, Candidate], monitor: Monitor
) -> tuple[dict[str, LearnerResult], list[str]]:
    """The results by name, and notes on the candidates that failed or timed out.

    If `task` has folds, the first candidate has no deadline, so that there is always a result.
    """
    directories = _get_checkpoint_directories(task, candidates, monitor.checkpoints)
    outcomes: dict[str, LearnerResult | str] = {}
    for name, directory in directories.items():
        with suppress(InputError):  # missing, incomplete, or a user-defined network
            checkpoint = load_parts(directory, None)
            outcomes[name] = LearnerResult(checkpoint.corrector, checkpoint.out_of_fold)
            log.info("auto: %s was kept from the last attempt", name)
    stop_event, first_name = Event(), next(iter(candidates), None) if task.folds else None

    def try_fit(name: str) -> LearnerResult | str:
        """The candidate's result, or the reason for its failure."""
        candidate, start = candidates[name], time.monotonic()
        deadline = math.inf if name == first_name else monitor.deadline
        candidate_monitor = _CancellableMonitor(
            progress_bar=monitor.progress_bar, deadline=deadline, stop_event=stop_event
        )
        try:
            candidate_monitor.check_time()
            learned = candidate.learner.fit(replace(task, ratio=candidate.ratio), candidate_monitor)
        except TimeoutError:
            return "time_budget ran out"
        except (InputError, torch.linalg.LinAlgError) as error:
            return str(error)
        if name in directories:
            directories[name].mkdir(parents=True, exist_ok=True)
            save_parts(Checkpoint(learned.corrector, learned.out_of_fold), directories[name])
        seconds = time.monotonic() - start
        log.info("auto: %s took %.1f s%s", name, seconds, _format_mae(task, learned))
        return learned

    pending = {name: candidate for name, candidate in candidates.items() if name not in outcomes}
    try:
        outcomes |= _fit_concurrently(try_fit, pending)
    finally:
        stop_event.set()  # after Ctrl-C, the worker threads must stop
    skipped: dict[str, list[str]] = {}
    for name in candidates:
        if isinstance(reason := outcomes[name], str):
            skipped.setdefault(reason, []).append(name)
    notes = [f"auto went without {', '.join(names)}: {reason}" for reason, names in skipped.items()]
    return {
        n: outcome for n in candidates if isinstance(outcome := outcomes[n], LearnerResult)
    }, notes


def _format_mae(task: Task, learned: LearnerResult) -> str:
    if learned.out_of_fold is None:
        return ""
    return f"; out-of-fold MAE {(learned.out_of_fold - task.truth).abs().nanmean():.4g}"


def _get_checkpoint_directories(
    task: Task, candidates: dict[str, Candidate], root: Path | None
) -> dict[str, Path]:
    """A directory per candidate, named by a hash of its data and settings."""
    if root is None:
        return {}
    arrays = [tensor.numpy() for tensor in (task.features, task.mechanism, task.truth)]
    data_hash = joblib.hash([*arrays, task.folds, task.members, task.seed, dict(task.constraints)])
    return {
        name: root / joblib.hash([data_hash, candidate.learner.model_dump_json(), candidate.ratio])
        for name, candidate in candidates.items()
    }


def _fit_concurrently(
    try_fit: Callable[[str], LearnerResult | str], pending: dict[str, Candidate]
) -> dict[str, LearnerResult | str]:
    """Fit networks on this thread, as they share torch's RNG, and the rest in a thread pool."""
    thread_count = torch.get_num_threads()
    worker_count = count_usable_cores() // thread_count - 1
    if worker_count < 1:
        return {name: try_fit(name) for name in pending}
    pool = ThreadPoolExecutor(
        worker_count, initializer=torch.set_num_threads, initargs=(thread_count,)
    )
    with warnings.catch_warnings():
        # Filters are global, so one thread's `catch_warnings` can undo another's.
        warnings.filterwarnings("ignore", module="lightning")
        try:
            networks = [name for name, candidate in pending.items() if candidate.learner.is_network]
            futures = {name: pool.submit(try_fit, name) for name in pending if name not in networks}
            outcomes = {name: try_fit(name) for name in networks}
            outcomes |= {name: try_fit(name) for name, future in futures.items() if future.cancel()}
            return outcomes | {n: futures[n].result() for n in pending if n not in outcomes}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
