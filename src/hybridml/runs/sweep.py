"""Plans a sweep, runs its pending jobs, and ranks all jobs from their output files.

This replaces Hydra's sweepers, which train equal jobs twice, cannot resume, and stop at the first
failure.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hybridml.errors import InputError
from hybridml.files import read_json, write_json
from hybridml.reporting.records import MANIFEST, read_manifest, read_record
from hybridml.runs.composer import Composer, check_hydra_keys, select_hydra_overrides
from hybridml.runs.directories import check_replaceable, lock_output_directory
from hybridml.runs.earlier_outputs import is_replaceable_table, record_file_checksum
from hybridml.runs.imports import import_without_gc
from hybridml.runs.job import Job
from hybridml.runs.launching import launch_jobs
from hybridml.runs.overrides import expand_override, format_value, get_key

SUMMARY_FILES = ("results.csv", "report.html")
Combination = tuple[str, ...]  # one job's overrides


@dataclass
class SweepEntry:
    """One row of a sweep. A combination with invalid settings has an error and no job."""

    combinations: list[Combination]  # several if a swept key has no effect on the job
    job: Job | None = None
    error: str | None = None


@dataclass
class SweepPlan:
    composer: Composer
    shared_overrides: list[str]  # the `hydra` overrides
    entries: dict[str | Combination, SweepEntry] = field(default_factory=dict)
    out: Path | None = None

    def add_jobs(self, combinations: Iterable[Combination]) -> list[Job]:
        """Add `combinations` to the plan, and return the jobs that it did not contain yet."""
        new_jobs = []
        for combination in combinations:
            try:
                overrides = [*combination, *self.shared_overrides]
                jobs = Job.from_settings(*self.composer.compose_settings(overrides, is_sweep=True))
            except InputError as error:
                self.entries[combination] = SweepEntry([combination], error=str(error))
                continue
            new_jobs += [job for job in jobs if job.hash not in self.entries]
            for job in jobs:
                entry = self.entries.setdefault(job.hash, SweepEntry([], job))
                entry.combinations.append(combination)
        return new_jobs

    def get_directory(self, job: Job) -> Path:
        return job.get_target_directory(self.out or Path()) / job.name

    def read_score(self, combination: Combination) -> float | None:
        """The out-of-fold MAE of a combination that has run; None if it failed."""
        jobs = [e.job for e in self.entries.values() if e.job and combination in e.combinations]
        if len(jobs) > 1 or not all(job.settings.has_validation_folds for job in jobs):
            raise InputError("a search needs one target, validation=folds and members >= 2")
        if not jobs or read_record(self.get_directory(jobs[0])).get("status") != "finished":
            return None
        return read_json(self.get_directory(jobs[0]) / "metrics.json")["validation"]["mae"]

    def build_manifest(self, out: Path) -> list[dict[str, Any]]:
        combinations = [c for entry in self.entries.values() for c in entry.combinations]
        swept_indices = [
            i for i, column in enumerate(zip(*combinations, strict=True)) if len(set(column)) > 1
        ]
        rows: list[dict[str, Any]] = []
        for entry in self.entries.values():
            columns = list(zip(*entry.combinations, strict=True))
            swept = {
                get_key(texts[0]): format_value(texts[0]) if len(set(texts)) == 1 else None
                for texts in (columns[i] for i in swept_indices)
            }
            if entry.job:
                directory = self.get_directory(entry.job).relative_to(out).as_posix()
                rows.append({"swept": swept, "folder": directory, "target": entry.job.target})
            else:
                rows.append({"swept": swept, "error": entry.error})
        return rows


def run_sweep(composer: Composer, overrides: Sequence[str]) -> Path:
    """Run the sweep, and return its output directory."""
    check_hydra_keys(overrides, is_sweep=True)
    hydra_overrides = select_hydra_overrides(overrides)
    plan = SweepPlan(composer, [text for text in hydra_overrides if get_key(text) != "experiment"])
    with ExitStack() as stack:
        for batch in _generate_batches(plan, hydra_overrides, overrides):
            jobs = plan.add_jobs(batch)
            if jobs and plan.out is None:
                first_settings = jobs[0].settings
                plan.out = stack.enter_context(lock_output_directory(first_settings.out))
            if plan.out is None:
                continue
            if any(job.settings.out != first_settings.out for job in jobs):
                raise InputError("a sweep has one out; its jobs get subdirectories of it")
            jobs_by_path = {plan.get_directory(job).resolve(): job for job in jobs}
            pending = {
                path: job for path, job in jobs_by_path.items() if not job.is_up_to_date(path)
            }
            for directory, job in pending.items():
                job.check_writable(directory)
            input_paths = [path for job in jobs for path in job.settings.data.list_files()]
            check_summaries(plan.out, first_settings.overwrite, input_paths)
            for name in SUMMARY_FILES:  # they describe the previous manifest
                (plan.out / name).unlink(missing_ok=True)
            write_json(plan.out / MANIFEST, plan.build_manifest(plan.out))
            if pending:
                launch_jobs(composer, hydra_overrides, pending, plan.out.resolve())
        if plan.out is None:
            raise InputError(next((e.error for e in plan.entries.values()), "there is no job"))

        import_without_gc("hybridml.reporting.pages")  # planning does not need its pandas
        write_summaries(plan.out)
    return plan.out


def check_summaries(out: Path, overwrite: bool, input_paths: Iterable[Path] = ()) -> None:
    """Raise InputError if a summary in `out` was edited, or was not written by a sweep."""
    if read_record(out):
        raise InputError(f"{out} holds a single run; give the sweep another out")
    names = [MANIFEST, *SUMMARY_FILES]
    check_replaceable(out, names, names if read_manifest(out) else [], input_paths)
    if (out / "results.csv").exists() and not overwrite:
        from hybridml.reporting.ranking import build_sweep_table
        from hybridml.tables.writing import write_table

        with TemporaryDirectory() as directory:
            write_table([build_sweep_table(out)], rebuilt := Path(directory, "results.csv"))
            if not is_replaceable_table(out / "results.csv", rebuilt):
                raise InputError(f"{out / 'results.csv'} was edited; rename it to keep it")


def write_summaries(out: Path) -> None:
    from hybridml.reporting.pages import write_sweep_files

    write_sweep_files(out)
    record_file_checksum(out / "results.csv")


def _generate_batches(
    plan: SweepPlan, hydra_overrides: list[str], overrides: Sequence[str]
) -> Iterable[list[Combination]]:
    """A grid is one batch. A search chooses each batch from the scores of those before it."""
    hydra = plan.composer.compose(hydra_overrides).hydra
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    overrides_by_key = {
        get_key(text): text for text in [*params, *overrides] if text not in plan.shared_overrides
    }
    sweeper = hydra.runtime.choices["hydra/sweeper"]
    if sweeper == "optuna":
        from hybridml.runs.search import OptunaSearch

        options = {key: hydra.sweeper[key] for key in hydra.sweeper if key != "params"}
        search = OptunaSearch.parse(options, "hydra.sweeper")
        return search.propose_batches(list(overrides_by_key.values()), plan.read_score)
    if sweeper != "basic":
        raise InputError(f"hydra/sweeper={sweeper} cannot resume a sweep; use basic or optuna")
    return [
        list(product(*(expand_override(text, is_sweep=True) for text in overrides_by_key.values())))
    ]
