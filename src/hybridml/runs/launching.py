"""Submits a sweep's jobs to a Hydra launcher, and tracks them through their job.json files."""

import atexit
import copy
import multiprocessing
import os
import shutil
import threading
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from hybridml.progress import show_progress
from hybridml.reporting.records import RECORD
from hybridml.runs.composer import Composer, quote_override_value
from hybridml.runs.execution import run_sweep_job
from hybridml.runs.job import Job


def launch_jobs(composer: Composer, overrides: list[str], jobs: dict[Path, Job], out: Path) -> None:
    """Run each job in its directory. `overrides` configure the launcher."""
    # A sibling of `out`, so that it is on the file system that a cluster's nodes share.
    log_directory = out.with_name(f".{out.name}.launcher")
    shutil.rmtree(log_directory, ignore_errors=True)
    config = composer.compose(
        [*overrides, f"hydra.sweep.dir={quote_override_value(str(log_directory))}"],
        RunMode.MULTIRUN,
    )
    if (ray_init := OmegaConf.select(config, "hydra.launcher.ray.init")) is not None:
        # The launcher sets a default size, which Ray rejects when it joins a running cluster.
        OmegaConf.update(
            ray_init, "object_store_memory", ray_init.get("object_store_memory"), force_add=True
        )
    HydraConfig.instance().set_config(config)
    mtimes = {directory: _read_mtime(directory) for directory in jobs}

    def list_pending() -> list[Path]:
        return [directory for directory in jobs if _read_mtime(directory) == mtimes[directory]]

    def try_launch(directories: list[Path]) -> Exception | None:
        task_count = _count_tasks(config.hydra, len(directories))
        queue = [(jobs[directory], directory) for directory in directories]
        task_function = partial(_run_task, queue, task_count, log_directory, os.getpid())
        context = HydraContext(_ConstantConfigLoader(), Callback())  # type: ignore[arg-type]
        try:
            launcher = Plugins.instance().instantiate_launcher(context, task_function, config)
            # Jobs carry their own settings, so the launcher needs to know only their number.
            launcher.launch([list(config.hydra.overrides.task)] * task_count, initial_job_idx=0)
        except Exception as error:
            return error
        return None

    crashed = False

    def count_finished() -> int:
        return len(jobs) - len(list_pending())

    with show_progress("sweep", get_count=count_finished, total=len(jobs), unit="jobs"):
        if try_launch(list(jobs)):
            # A crashed worker terminates its pool. Retry jobs singly to isolate the failure.
            for directory in list_pending():
                if error := try_launch([directory]):
                    jobs[directory].record_failure(directory, error)
                    crashed = True
    if not crashed:  # after a crash, retain the launcher's logs
        shutil.rmtree(log_directory, ignore_errors=True)


class _ConstantConfigLoader:
    """Replaces Hydra's config loader, so that a launcher does not compose each job again."""

    def load_sweep_config(self, config: DictConfig, _overrides: list[str]) -> DictConfig:
        job_config = copy.deepcopy(config)
        OmegaConf.set_readonly(job_config.hydra, None)  # the launcher writes the job's number there
        return job_config


def _read_mtime(directory: Path) -> int | None:
    """The modification time of job.json, which changes when a job finishes or fails."""
    return (directory / RECORD).stat().st_mtime_ns if (directory / RECORD).exists() else None


def _count_tasks(hydra: DictConfig, job_count: int) -> int:
    """The number of Hydra tasks: one per local worker, since each task has 0.1 s of overhead.

    A timeout or `hydra.job.env_set` applies per task, and so requires one task per job.
    """
    launcher = hydra.launcher
    if hydra.runtime.choices["hydra/launcher"] != "joblib" or launcher.timeout or hydra.job.env_set:
        return job_count
    from joblib import effective_n_jobs

    return min(job_count, effective_n_jobs(launcher.n_jobs))


def _run_task(
    queue: list[tuple[Job, Path]], task_count: int, claims: Path, sweep_pid: int, _config: Any
) -> None:
    """Run the job at this task's index, then each remaining job that no other task has claimed."""
    if os.getppid() == sweep_pid:
        _exit_with_parent(sweep_pid)
    run_sweep_job(*queue[int(HydraConfig.get().job.num)])
    for index in range(task_count, len(queue)):
        try:
            (claims / f"claim {index}").touch(exist_ok=False)
        except FileExistsError:
            continue
        run_sweep_job(*queue[index])


@cache
def _exit_with_parent(parent_pid: int) -> None:
    """Exit when `parent_pid` does. Otherwise local workers would outlive a SIGKILL of the sweep."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid and not _has_parent_exited():
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
    # The sweep waits for its workers, and unloading torch takes half a second. The exit handlers
    # of the jobs' libraries are registered later, and so still run first.
    atexit.register(os._exit, 0)


def _has_parent_exited() -> bool:
    """Check joblib's process handle, since on Windows `getppid` is unchanged for an orphan."""
    parent = multiprocessing.parent_process()
    return parent is not None and parent.sentinel is not None and not parent.is_alive()
