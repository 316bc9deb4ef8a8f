"""Distinguishes an unedited output, which a command may replace, from a file with user data."""

import csv
import hashlib
import math
import zipfile
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

from hybridml.files import replace_atomically, write_text

CHECKSUM_PREFIX = b"hybridml export "
DIGEST_LENGTH = 32
COMMENT_MARKERS = {".py": b"# ", ".c": b"// ", ".f": b"C "}
# The directories of a workbook that hold notes, charts, images and pivot tables.
ANNOTATION_PARTS = ("xl/comments", "xl/threadedComments", "xl/drawings", "xl/pivot")


def record_file_checksum(path: Path) -> None:
    """Store a file's checksum in a hidden file beside it, since CSV has no room for one."""
    write_text(_get_checksum_path(path), _compute_file_digest(path) + "\n")


def has_recorded_checksum(path: Path) -> bool:
    """Whether the file is unchanged since `record_file_checksum`."""
    checksum_path = _get_checksum_path(path)
    return checksum_path.is_file() and (
        checksum_path.read_bytes().strip() == _compute_file_digest(path).encode()
    )


def is_replaceable_table(path: Path, replacement: Path) -> bool:
    """Whether replacing the table at `path` loses no column, and no value that a user entered.

    That holds if the file still has its recorded checksum, or if `replacement` has all its values.
    """
    try:
        header = _read_header(path)
    except Exception:  # each reader has its own error types, and all mean a foreign file
        return False
    if len(set(header)) < len(header) or not set(header) <= set(_read_header(replacement)):
        return False
    if has_recorded_checksum(path):
        return True
    try:
        return not _has_annotations(path) and _contains_values(replacement, path)
    except Exception:
        return False


def append_checksum(path: Path) -> None:
    """End an exported source file or zip archive with a comment that holds its checksum."""
    content = path.read_bytes()
    if marker := COMMENT_MARKERS.get(path.suffix.lower()):
        content += marker
    elif zipfile.is_zipfile(path) and content.endswith(b"\0\0"):  # the length of its comment
        content = content[:-2] + len(_format_checksum(b"")).to_bytes(2, "little")
    else:
        return
    with replace_atomically(path) as draft:
        draft.write_bytes(content + _format_checksum(content))


def is_earlier_export(path: Path) -> bool:
    """Whether the file is an exported model that nobody has edited."""
    if path.suffix.lower() == ".onnx":
        return _is_exported_onnx(path)
    content, size = path.read_bytes(), len(_format_checksum(b""))
    return content[-size:] == _format_checksum(content[:-size])


def _format_checksum(content: bytes) -> bytes:
    return CHECKSUM_PREFIX + hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH].encode() + b"\n"


def _is_exported_onnx(path: Path) -> bool:
    import onnx

    try:
        model = onnx.load(path, load_external_data=False)
    except Exception:
        return False
    outputs = {output.name.replace("_hybrid", "") for output in model.graph.output}
    keys = {entry.key for entry in model.metadata_props}
    return {"target", "units"} <= keys and ("in_domain" in outputs or "equations" in keys)


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_annotations(path: Path) -> bool:
    if path.suffix.lower() != ".xlsx":
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith(ANNOTATION_PARTS) for name in archive.namelist())


def _contains_values(new_path: Path, old_path: Path) -> bool:
    """Whether each non-empty cell of the old table is in the same row and column of the new."""
    new_header = _read_header(new_path)
    indices = [new_header.index(name) for name in _read_header(old_path)]
    with closing(_read_rows(old_path)) as old_rows, closing(_read_rows(new_path)) as new_rows:
        for old_row in old_rows:
            new_row = dict(enumerate(next(new_rows, ())))
            for old_cell, index in zip_longest(old_row, indices):
                if old_cell not in (None, "") and not _is_equal(old_cell, new_row.get(index)):
                    return False
    return True


def _is_equal(a: Any, b: Any) -> bool:
    """Allows for a spreadsheet program's rewriting of 2.50 as 2.5, and of True as TRUE."""
    if a == b or str(a).upper() == str(b).upper() in ("TRUE", "FALSE", "NAN"):
        return True
    try:
        return float(a) == float(b) or (
            not float(a).is_integer() and math.isclose(float(a), float(b), rel_tol=1e-14)
        )
    except (TypeError, ValueError):
        return False


def _read_header(path: Path) -> list[str]:
    with closing(_read_rows(path)) as rows:
        # A leading apostrophe keeps a spreadsheet from evaluating the text.
        return [str(cell).lstrip("'") for cell in next(rows)]


def _read_rows(path: Path) -> Generator[Sequence[Any], None, None]:
    """The raw rows, header first. The reader in `tables` would skip what a user added."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        from openpyxl import load_workbook

        with closing(load_workbook(path, read_only=True)) as book:
            (sheet_name,) = book.sheetnames
            yield from book[sheet_name].values  # each as wide as the widest row
    elif suffix in (".parquet", ".pq"):
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as table:
            yield table.schema_arrow.names
            for batch in table.iter_batches():
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
    else:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.reader(file, delimiter="\t" if suffix == ".tsv" else ",")
