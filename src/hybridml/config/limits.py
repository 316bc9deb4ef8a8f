"""Size limits on input, which are checked before training starts."""

from pathlib import Path

from hybridml.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
MAX_WORKBOOK_BYTES = 2**30  # uncompressed, since a workbook is loaded into memory
MAX_TRAINING_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_FEATURES = 500  # after one-hot encoding
MAX_CATEGORIES = 200
MAX_FORMULA_LENGTH = 10_000
MAX_FORMULA_DEPTH = 150


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")


def check_feature_count(feature_count: int) -> None:
    if feature_count > MAX_FEATURES:
        raise InputError(
            f"{feature_count} features are over the limit of {MAX_FEATURES}; set data.features"
        )
