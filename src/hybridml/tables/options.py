"""The settings that reshape a table after it is read, which a saved model keeps for `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from hybridml.config.spans import ROW_ORDER
from hybridml.tables.headers import match_column, split_unit
from hybridml.tables.labels import canonicalize_labels
from hybridml.tables.table import MissingValues, Table
from hybridml.tables.times import TimeColumn, read_time_column


@dataclass(frozen=True)
class TableOptions:
    """Plain JSON fields, saved as `Inputs.table_options`; a new field needs a default."""

    targets: Sequence[str] = ()
    time: str | None = None
    group: str | None = None
    missing_values: MissingValues = ()
    has_balances: bool = False
    pivot_names: str | None = None
    pivot_values: str | None = None
    measurement_time: str | None = None
    known_at: str | None = None
    event_symbols: Sequence[str] = ()  # that only the events of balances read
    # The following are inferred in training, because a day's table is too short to show them.
    day_first: bool | None = None
    measurement_day_first: bool | None = None
    fill_methods: dict[str, str] = field(default_factory=dict)  # by target: held or interpolated

    @property
    def key_columns(self) -> list[str]:
        return list(filter(None, [self.time, self.group, self.pivot_names, self.pivot_values]))

    def for_measurements(self, log_day_first: bool | None) -> Self:
        """The options for the table of measurements."""
        day_first = self.measurement_day_first
        return replace(
            self,
            time=self.measurement_time or self.time,
            day_first=log_day_first if day_first is None else day_first,
        )

    def find_target(self, table: Table, target: str) -> str | None:
        """The header of `target`, which may state another unit."""
        header = match_column(target, table.headers)
        if header is None and split_unit(target)[1]:
            header = match_column(split_unit(target)[0], table.headers)
        return header

    def find_targets(self, table: Table) -> list[str]:
        headers = (self.find_target(table, target) for target in self.targets)
        return list(dict.fromkeys(header for header in headers if header))

    def list_inputs(self, table: Table) -> list[str]:
        """The numeric columns other than the targets, the time and the group."""
        keys = [match_column(name, table.headers) for name in (self.time, self.group) if name]
        excluded = {*self.find_targets(table), *keys, *table.metadata}
        headers = table.cells.columns.drop_duplicates(keep=False)
        return [h for h in headers if h not in excluded and table.is_numeric(h)]

    def has_time(self, table: Table) -> bool:
        """Whether the table has the time column, as opposed to only a row order."""
        return self.time is not None and table.has_column(self.time)

    def has_group(self, table: Table) -> bool:
        return self.group is not None and table.has_column(self.group)

    def read_times(self, table: Table, groups: np.ndarray, key: str = "data.time") -> TimeColumn:
        """`key` names the setting in the error for a missing column."""
        if self.time == ROW_ORDER and not self.has_time(table):
            return TimeColumn(np.arange(len(table.cells), dtype=float), "number", None, False)
        header = table.find_header(str(self.time), key)
        return read_time_column(table, header, self.missing_values, self.day_first, groups)

    def read_groups(
        self, table: Table, labels: Sequence[str] | None = None
    ) -> tuple[np.ndarray, list[str]]:
        """Each row's index in `labels`, or -1, and `labels`: by default the table's distinct ones.

        Without a group column, or with empty `labels`, all rows have the index 0.
        """
        if not self.has_group(table) or (labels is not None and not labels):
            return np.zeros(len(table.cells), int), []
        header = table.find_header(str(self.group), "data.group")
        codes, distinct = pd.factorize(table.cells[header], use_na_sentinel=False)
        names = Table(pd.DataFrame({header: distinct})).read_labels(header, self.missing_values)
        names = canonicalize_labels(names)
        labels = names[names != ""].unique().tolist() if labels is None else list(labels)
        return pd.Index(labels).get_indexer(pd.Index(names))[codes], labels
