"""Expands a path, a list of paths or a glob pattern into the files to read."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from hybridml.errors import InputError

PathPatterns = str | Path | Sequence[str]


def is_pattern(paths: PathPatterns) -> bool:
    """Whether `paths` is a list or a glob. An existing file such as `run[1].csv` is neither."""
    if not isinstance(paths, str | Path):
        return True
    return bool(re.search(r"[*?\[]", str(paths))) and not Path(paths).is_file()


def expand_paths(paths: PathPatterns | None) -> list[Path]:
    """The distinct files in the order listed; a glob's matches in natural order (2 before 10)."""
    files = []
    for pattern in [paths] if isinstance(paths, str | Path) else paths or []:
        if not is_pattern(pattern):
            files.append(Path(pattern))
            continue
        matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        # Excel creates a lock file named ~$NAME beside each open workbook.
        matched_files = [path for path in matches if path.is_file() and path.name[:2] != "~$"]
        if not matched_files:
            raise InputError(f"there is no file {pattern}")
        files += sorted(matched_files, key=_pad_numbers)
    return list({path.resolve(): path for path in files}.values())


def resolve_paths(paths: PathPatterns) -> str | list[str]:
    """The same paths and patterns, made absolute."""
    if not isinstance(paths, str | Path):
        return [str(resolve_paths(path)) for path in paths]
    if is_pattern(paths):
        return str(Path(glob.escape(str(Path.cwd()))) / paths)
    return str(Path(paths).resolve())


def _pad_numbers(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
