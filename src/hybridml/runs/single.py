"""Runs one set of settings in this process."""

from collections.abc import Iterator
from pathlib import Path

from hybridml.errors import InputError
from hybridml.reporting.records import read_manifest
from hybridml.runs.directories import lock_output_directory
from hybridml.runs.execution import run_job
from hybridml.runs.job import Job


def run_in_process(jobs: list[Job]) -> Iterator[tuple[Path, bool]]:
    """Run each job, and yield its directory and whether it was already up to date."""
    with lock_output_directory(jobs[0].settings.out) as out:
        if read_manifest(out):
            raise InputError(f"{out} holds a sweep; give this run another out")
        jobs_by_directory = {job.get_target_directory(out): job for job in jobs}
        pending = [
            directory
            for directory, job in jobs_by_directory.items()
            if not job.is_up_to_date(directory)
        ]
        for directory in pending:
            jobs_by_directory[directory].check_writable(directory)
        for directory, job in jobs_by_directory.items():
            if directory in pending:
                run_job(job, directory, verbose=True)
            yield directory, directory not in pending
