"""Runs one job in a draft directory, and publishes its files when it succeeds."""

import shutil
import time
from pathlib import Path

from filelock import FileLock

from hybridml.runs.directories import publish_files
from hybridml.runs.imports import import_without_gc
from hybridml.runs.job import Job

DRAFT_DIRECTORY, CHECKPOINT_DIRECTORY = ".unfinished", ".checkpoints"


def run_job(job: Job, directory: Path, verbose: bool = False) -> None:
    """Train and score `job`, and replace the recorded files of `directory` with its results."""
    import_without_gc("hybridml.runs.work")  # imports torch, which planning does not need
    from hybridml.runs.work import write_job_files

    start_time = time.monotonic()
    draft, checkpoints = directory / DRAFT_DIRECTORY, directory / CHECKPOINT_DIRECTORY
    for stale in [draft, checkpoints] if job.settings.overwrite else [draft]:
        shutil.rmtree(stale, ignore_errors=True)
    try:
        record = job.make_record("finished")
        record |= write_job_files(job, record, draft, checkpoints / job.hash[:10], verbose)
        record["seconds"] = round(time.monotonic() - start_time, 2)
        publish_files(draft, directory, record, job.settings.data.list_files())
        shutil.rmtree(checkpoints, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def run_sweep_job(job: Job, directory: Path) -> None:
    """Run `job` unless it is up to date. An exception is written to job.json, not raised."""
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):  # a cluster worker can outlive its sweep
        try:
            if not job.is_up_to_date(directory):
                run_job(job, directory)
        except Exception as error:
            job.record_failure(directory, error)
