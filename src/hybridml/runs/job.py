"""A job: one target and its settings, identified by a hash of the code, data and settings."""

import hashlib
import json
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hybridml import __version__
from hybridml.config import limits
from hybridml.config.data import Data
from hybridml.config.input_paths import is_pattern
from hybridml.config.settings import CONF, PACKAGE, Settings
from hybridml.config.user_code import FUNCTION_NAME, read_module_source
from hybridml.data.datasets import DOWNLOADS
from hybridml.errors import InputError
from hybridml.files import write_json
from hybridml.physics.mechanisms.targets import shares_targets
from hybridml.reporting.records import RECORD, read_record
from hybridml.runs.directories import (
    check_replaceable,
    list_recorded_files,
    sanitize_directory_name,
)

RESULT_FILES = (
    *("metrics.json", "predictions.csv", "left_out.csv", "findings.json", "report.html"),
    *("model/model.json", "model/tensors.safetensors"),
)
LIBRARIES = ("torch", "lightning", "numpy", "pandas", "scikit-learn", "lightgbm")


@dataclass(frozen=True)
class Job:
    settings: Settings
    target: str
    data_checksum: str
    hash: str
    command: str  # the shell command that reproduces this job

    @classmethod
    def from_settings(cls, settings: Settings, command: str) -> list["Job"]:
        """One job for each target, or one for all the targets that share their equations."""
        data = settings.data
        checksum = compute_data_checksum(data)
        hashed_settings: dict[str, Any] = settings.get_effective_values() | {
            "logger": settings.logger
        }
        del hashed_settings["data"]["measurements"]["path"]
        del hashed_settings["data"]["path"]  # the file's content is hashed, and not its path
        code_checksums = [_hash_directory(PACKAGE, ".py", ".csv")]
        if "candidates" in hashed_settings["model"]:  # they read conf/ at fit time
            code_checksums.append(_hash_directory(CONF, ".yaml"))
        payload = json.dumps([code_checksums, hashed_settings, checksum], sort_keys=True).encode()
        payload += b"".join(map(read_module_source, _list_user_code(hashed_settings)))
        targets = _list_job_targets(data)
        hashes = {name: hashlib.sha256(payload + name.encode()).hexdigest() for name in targets}
        return [cls(settings, name, checksum, hashes[name], command) for name in targets]

    @property
    def name(self) -> str:
        return f"{sanitize_directory_name(self.settings.model.name)}-{self.hash[:10]}"

    def get_target_directory(self, out: Path) -> Path:
        """`out` for a single target, or else a subdirectory of `out` named after the target."""
        targets = _list_job_targets(self.settings.data)
        if len(targets) == 1:
            return out
        name = sanitize_directory_name(self.target)
        has_collision = (
            sum(sanitize_directory_name(other).lower() == name.lower() for other in targets) > 1
        )
        return out / (f"{name}-{targets.index(self.target) + 1}" if has_collision else name)

    def is_up_to_date(self, directory: Path) -> bool:
        """Whether `directory` has all the files of this finished job, and `overwrite` is off."""
        record = read_record(directory)
        is_finished = record.get("hash") == self.hash and record["status"] == "finished"
        is_complete = is_finished and all((directory / name).exists() for name in record["files"])
        return is_complete and not self.settings.overwrite

    def check_writable(self, directory: Path) -> None:
        """Raise InputError before replacing unrecorded files, or results without `overwrite`."""
        record, recorded_names = read_record(directory), list_recorded_files(directory)
        replaceable_names = [*recorded_names, RECORD] if record else []
        check_replaceable(
            directory, [RECORD, *RESULT_FILES], replaceable_names, self.settings.data.list_files()
        )
        if self.settings.overwrite or record.get("status") != "finished":
            return
        remedy = "choose another out, or overwrite=true"
        if record["hash"] != self.hash:
            raise InputError(f"{directory} holds a run with other settings, data or code; {remedy}")
        finish_time = (directory / RECORD).stat().st_mtime_ns
        for path in (directory / name for name in recorded_names if name != "report.html"):
            if path.stat().st_mtime_ns > finish_time:
                raise InputError(f"the run is incomplete, and {path} was edited since; {remedy}")

    def record_failure(self, directory: Path, error: Exception) -> None:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        details = {
            "error": " ".join(cause.split()),
            "traceback": traceback.format_exception(error),
            "files": list_recorded_files(directory),
        }
        write_json(directory / RECORD, self.make_record("failed") | details)

    def make_record(self, status: str) -> dict[str, Any]:
        return {
            "hash": self.hash,
            "status": status,
            "command": self.command,
            "data_checksum": self.data_checksum,
            "versions": _get_versions(),
            "settings": self.settings.get_effective_values(),
        }


def compute_data_checksum(data: Data) -> str:
    name, path = data.name, data.path
    if name != "table":
        return DOWNLOADS[name].sha256 if name in DOWNLOADS else f"built-in {name}"
    if path is None:
        raise InputError("data=table needs data.path, the file to read")
    checksums = []
    for file in data.list_files():
        limits.check_file(file)
        status = file.stat()
        checksum = _hash_file(file.resolve(), status.st_mtime_ns, status.st_size)
        checksums.append(checksum + file.name * is_pattern(path))  # the names fill a column
    combined = hashlib.sha256("\n".join(checksums).encode()).hexdigest()
    return checksums[0] if len(checksums) == 1 and not is_pattern(path) else combined


@cache
def _hash_file(path: Path, _mtime_ns: int, _size: int) -> str:
    """The SHA-256 of the file. `_mtime_ns` and `_size` only invalidate the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _hash_directory(directory: Path, *suffixes: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in directory.rglob("*") if path.suffix in suffixes):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@cache
def _get_versions() -> dict[str, str]:
    return {"hybridml": __version__} | {name: version(name) for name in LIBRARIES}


def _list_job_targets(data: Data) -> list[str]:
    targets = list(dict.fromkeys(data.target or []))
    return targets[:1] if shares_targets(data, data.mechanism) else targets


def _list_user_code(settings: dict[str, Any]) -> list[str]:
    """Import paths of the user-defined functions and classes in `settings`."""
    mechanism = settings["data"]["mechanism"]
    specs = mechanism.values() if isinstance(mechanism, dict) else [mechanism]
    functions = [spec for spec in specs if spec and FUNCTION_NAME.fullmatch(spec)]
    classes = [*_find_class_paths(settings["model"]), *_find_class_paths(settings["trainer"])]
    return functions + [
        path for path in classes if not path.startswith(("hybridml.", "lightning."))
    ]


def _find_class_paths(section: dict[str, Any]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _find_class_paths(value)
        elif isinstance(value, str) and key.endswith(("_target_", "learner")):
            yield value
