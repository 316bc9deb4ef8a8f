"""Reads job.json and sweep.json, the metadata files of a job and a sweep."""

from pathlib import Path
from typing import Any

from hybridml.files import read_json

RECORD = "job.json"
MANIFEST = "sweep.json"


def read_record(directory: Path) -> dict[str, Any]:
    """The job.json in `directory`, or {} if it is missing or is not a hybridml job record."""
    record = _try_read_json(directory / RECORD)
    return record if isinstance(record, dict) and {"hash", "status"} <= set(record) else {}


def read_manifest(directory: Path) -> list[dict[str, Any]]:
    """The entries of the sweep.json in `directory`, or [] if it is missing or invalid."""
    rows = _try_read_json(directory / MANIFEST)
    is_manifest = isinstance(rows, list) and all(
        isinstance(row, dict) and "swept" in row for row in rows
    )
    return rows if is_manifest else []


def _try_read_json(path: Path) -> Any:
    try:
        return read_json(path)
    except (OSError, ValueError):
        return None
