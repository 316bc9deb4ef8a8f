"""Reads `data.sigma`, the known standard deviations of the measurements."""

import numpy as np

from hybridml.config.data import Data
from hybridml.errors import InputError
from hybridml.tables.table import Table
from hybridml.tables.units import compute_conversion


def get_sigma_specs(data: Data) -> dict[str, float | str]:
    """A number or a column's name, by the name of each target that has one."""
    if isinstance(data.sigma, dict):
        return data.sigma
    return {} if data.sigma is None else dict.fromkeys(data.target or [], data.sigma)


def read_sigma(table: Table, data: Data, targets: list[str]) -> np.ndarray | None:
    """(table rows, targets) in each target's unit, NaN where unknown; None without `data.sigma`."""
    specs = {
        table.find_header(name, "data.sigma"): spec for name, spec in get_sigma_specs(data).items()
    }
    if others := specs.keys() - {
        table.find_header(name, "data.target") for name in data.target or []
    }:
        raise InputError(f"data.sigma names '{others.pop()}', which is not in data.target")
    columns = [_read_column(table, data, target, specs.get(target, np.nan)) for target in targets]
    return np.stack(columns, 1) if specs else None


def _read_column(table: Table, data: Data, target: str, spec: float | str) -> np.ndarray:
    if not isinstance(spec, str):
        return np.full(len(table.cells), spec)
    header = table.find_header(spec, "data.sigma")
    values = table.read_numbers(header, data.missing_values)
    unit = table.get_unit(header)
    target_unit = table.get_unit(target)
    if unit and unit != target_unit:
        if not (affine := target_unit and compute_conversion(unit, target_unit, difference=True)):
            raise InputError(f"data.sigma: '{header}' is in {unit}, and '{target}' is not")
        values = values * affine[0]
    is_invalid = np.isfinite(table.read_numbers(target, data.missing_values)) & ~(values > 0)
    if is_invalid.any():
        row = table.cells.index[is_invalid.argmax()]
        raise InputError(f"data.sigma: '{header}' needs a positive number in row {row}")
    return values
