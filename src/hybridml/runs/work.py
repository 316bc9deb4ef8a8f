"""Trains and evaluates one job, and writes its files."""

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridml.data.loading import load_table
from hybridml.errors import InputError
from hybridml.estimation.holdout import evaluate
from hybridml.estimation.threads import limit_threads
from hybridml.files import write_json
from hybridml.learners.task import Monitor
from hybridml.model.hybrid_model import append_outputs
from hybridml.reporting.findings import gather_findings
from hybridml.reporting.metrics import compute_metrics
from hybridml.reporting.pages import write_run_page
from hybridml.reporting.tracking import log_results, open_loggers
from hybridml.runs.job import Job, compute_data_checksum
from hybridml.tables.writing import write_table


def write_job_files(
    job: Job, record: dict[str, Any], directory: Path, checkpoints: Path, verbose: bool
) -> dict[str, Any]:
    """Write the job's files, and return the entries to add to its record."""
    settings = job.settings
    table = load_table(settings.data)
    if compute_data_checksum(settings.data) != job.data_checksum:
        raise InputError(f"{settings.data.path} changed after the command started; run it again")
    loggers = open_loggers(settings.logger, directory)
    monitor = Monitor(loggers=loggers, curves=True, progress_bar=verbose, checkpoints=checkpoints)
    try:
        with limit_threads(settings.trainer.threads), _capture_progress_log(directory, verbose):
            result = evaluate(table, settings, job.target, monitor)
            metrics, findings = compute_metrics(result), gather_findings(result)
    except BaseException:
        for logger in loggers:
            logger.finalize("failed")
        raise
    model = result.fit.model
    model.save(directory / "model")

    tested = replace(table, cells=table.cells.iloc[result.outputs.index])
    cells = tested.normalize_numbers(model.pipeline.inputs.numeric, as_text=True)
    write_table(
        [append_outputs(cells, result.outputs.set_axis(cells.index))], directory / "predictions.csv"
    )
    if len(result.left_out):
        write_table([result.left_out], directory / "left_out.csv")
    write_json(directory / "metrics.json", metrics)
    write_json(directory / "findings.json", findings)
    log_results(loggers, record, metrics, findings["attention"]["blocks"])
    write_run_page(directory, record)
    # Jobs that left out different rows were not scored alike, whatever their settings.
    rows = [result.outputs.index.tolist(), sorted(set(result.left_out["row"].tolist()))]
    return {"rows_checksum": hashlib.sha256(repr(rows).encode()).hexdigest()}


@contextmanager
def _capture_progress_log(directory: Path, verbose: bool) -> Iterator[None]:
    """Write the package's log to train.log, and to stdout too if `verbose`."""
    directory.mkdir(parents=True, exist_ok=True)
    log = logging.getLogger("hybridml")
    file = logging.FileHandler(directory / "train.log", encoding="utf-8", delay=True)
    previous = log.handlers, log.level
    log.handlers = [file, logging.StreamHandler(sys.stdout)] if verbose else [file]
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        file.close()
        log.handlers = previous[0]
        log.setLevel(previous[1])
