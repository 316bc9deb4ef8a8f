"""Output directories: exclusive locking, and replacement of only the files that job.json lists."""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hybridml.errors import InputError
from hybridml.files import write_json
from hybridml.reporting.records import RECORD, read_record


@contextmanager
def lock_output_directory(out: str | None) -> Iterator[Path]:
    """Lock and yield `out`, or a new directory under outputs/ if `out` is None.

    A directory that this call created is removed on exit if it is still empty.
    """
    default_name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    directory = Path(out).expanduser() if out else Path("outputs", default_name)
    if directory.is_file():
        raise InputError(f"out={directory} is a file, not a directory")
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another launch is writing to {directory}; choose another out") from None
    try:
        yield directory
    finally:
        if not existed and all(path.name == ".lock" for path in directory.iterdir()):
            with suppress(OSError):
                (directory / ".lock").unlink()
                directory.rmdir()
        lock.release()


def sanitize_directory_name(text: str) -> str:
    """Replace path separators and other characters that file systems forbid with underscores."""
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$', "_", text[:100])


def list_recorded_files(directory: Path) -> list[str]:
    """Relative paths of the existing files inside `directory` that its job.json lists."""
    recorded_names = set(read_record(directory).get("files", []))
    contained_names = (
        name for name in recorded_names if not Path(name).anchor and ".." not in Path(name).parts
    )
    return sorted(name for name in contained_names if (directory / name).is_file())


def check_replaceable(
    directory: Path,
    names: Iterable[str],
    recorded_names: Iterable[str],
    input_paths: Iterable[Path],
) -> None:
    """Raise InputError if an existing file is an input, or is in `names` but is not recorded."""
    replaceable_names, input_paths = set(recorded_names), list(input_paths)
    for name in sorted({*names, *replaceable_names}):
        if (path := directory / name).exists():
            if any(path.samefile(table) for table in input_paths):
                raise InputError(f"the results would replace the input {path}; choose another out")
            if name not in replaceable_names:
                raise InputError(
                    f"{directory} already holds a '{name}' that hybridml did not record; "
                    f"move it, or choose another out"
                )


def publish_files(
    draft: Path, directory: Path, record: dict[str, Any], input_paths: Iterable[Path]
) -> None:
    """Replace the recorded files of `directory` with those of `draft`, and write job.json last.

    On an error, all completed moves are rolled back.
    """
    new_names = sorted(p.relative_to(draft).as_posix() for p in draft.rglob("*") if p.is_file())
    old_names, previous_record = list_recorded_files(directory), read_record(directory)
    check_replaceable(directory, new_names, old_names, input_paths)
    moves = [(directory / name, draft / ".old" / name) for name in old_names]
    moves += [(draft / name, directory / name) for name in new_names]
    write_json(
        directory / RECORD, record | {"status": "moving", "files": sorted({*old_names, *new_names})}
    )
    completed_moves = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
            completed_moves.append((source, destination))
    except BaseException:  # Windows cannot move a file that is open, as in Excel
        for source, destination in reversed(completed_moves):
            destination.replace(source)
        if previous_record:
            write_json(directory / RECORD, previous_record)
        else:
            (directory / RECORD).unlink()
        raise
    write_json(directory / RECORD, record | {"files": new_names})
    for parent in sorted(
        {ancestor for name in old_names for ancestor in Path(name).parents[:-1]}, reverse=True
    ):
        with suppress(OSError):  # rmdir fails unless the directory is empty
            (directory / parent).rmdir()
