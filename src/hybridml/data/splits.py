"""The split plan: which rows test a fit, and which rows each of its folds trains on and scores.

A plan depends on the table and on the split's own settings. It never depends on the features, the
mechanism, the model or the order of the file's rows, so all the jobs of a sweep share it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from hybridml.config.data import Data, Split
from hybridml.config.spans import parse_duration
from hybridml.data.replicates import find_replicates, select_input_columns
from hybridml.data.timestamps import Timestamps, is_row_order
from hybridml.errors import InputError
from hybridml.tables.table import Table
from hybridml.tables.times import read_time_column
from hybridml.tables.units import compute_conversion

TIME_BLOCKS = 20
FIRST_TRAINING_FRACTION = 0.3  # of the rows, which no forward fold scores
MIN_OVERLAP = 0.25  # groups are concurrent if this fraction of rows precedes an earlier one's end
MAX_PARALLEL_LINES = 5  # more concurrent groups than this, without dates, are batches
MIN_RUNS, RUN_BLOCKS = 5, 10  # fewer runs of balances are compared in this many blocks of time
BLOCKS_PER_FOLD = 2  # of a single run, so that each fold trains on its early and its late part
TRAIN_LABELS, TEST_LABELS = ["train", "training"], ["test", "testing"]


@dataclass(frozen=True)
class Folds:
    """The validation folds of a fit's rows."""

    trains: np.ndarray  # (folds, rows) bool: the rows that each fold trains on
    scored_by: np.ndarray  # (rows,): the fold that scores each row, or −1 for none
    forward: bool = False  # each fold trains on earlier rows only

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        """Each label is a fold, which trains on the rows of all the others. No fold scores −1."""
        scored_by = _rank(labels) - (labels < 0).any()
        return cls(scored_by != np.arange(scored_by.max() + 1)[:, None], scored_by)

    def __len__(self) -> int:
        return len(self.trains)


class Arrivals(NamedTuple):
    """When each of a table's rows happens and when its measurement is known, in one numbering."""

    turn: np.ndarray
    known: np.ndarray

    def find_known_rows(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows whose measurements are known at the first of these rows."""
        return np.asarray(self.known <= self.turn[rows].min())


@dataclass(frozen=True)
class SplitPlan:
    """Arrays are over all the rows of the table.

    Rows move in units that never straddle a boundary: a group, a moment in time, or replicates.
    """

    kind: str
    seed: int
    tests: list[np.ndarray]  # masks of test rows: one, or several for kfold, or none
    available: np.ndarray  # a mask of the rows that the folds divide
    units: np.ndarray  # numbered in time order, if there is a time column
    stamps: Timestamps
    arrivals: Arrivals | None = None  # set where the folds run forward in time

    @property
    def groups(self) -> np.ndarray | None:
        """Whole numbers, in the order of the groups' labels."""
        return self.stamps.groups

    @property
    def times(self) -> np.ndarray | None:
        return self.stamps.times

    @property
    def is_by_time(self) -> bool:
        """Whether the units are ordered in time. Several runs of balances are independent."""
        return self.times is not None and not _has_several_runs(self.stamps, self.units >= 0)

    @property
    def unit_name(self) -> str:
        """The name of one independent sample."""
        if self.times is not None or self.groups is not None:
            return "time block" if self.is_by_time else "group"
        units = self.units[self.units >= 0]
        return "row" if len(np.unique(units)) == len(units) else "set of replicates"

    @property
    def notes(self) -> list[str]:
        sizes = np.bincount(self.units[self.units >= 0])
        if self.groups is not None or self.times is not None or sizes.max() == 1:
            return []
        return [
            f"{sizes[sizes > 1].sum():,} rows are replicates, with identical or nearly identical "
            f"inputs; each of their {(sizes > 1).sum():,} sets is kept together in the split"
        ]

    @property
    def training_rows(self) -> np.ndarray:
        """A mask of the rows that the saved model may learn from."""
        return (self.exclude_rows(self.tests[0]) if len(self.tests) == 1 else self).available

    def exclude_rows(self, test: np.ndarray) -> Self:
        """The plan for a fit that must not see these rows.

        If they are the latest, it does not see the measurements that were not known by then either.
        """
        available = self.available & ~test
        if self.arrivals and test.any() and available.any():
            turn = self.arrivals.turn
            if self.kind == "time" or turn[available].max() < turn[test].min():
                available &= self.arrivals.find_known_rows(test)
        units = self.units
        if self.stamps.continuous and not _has_several_runs(self.stamps, available):
            units = np.full(len(units), -1)  # a single training run is divided by time
            units[available] = _rank(self.stamps.monotonic_times[available])
        return replace(self, available=available, units=units)

    def create_folds(self, rows: np.ndarray, count: int) -> Folds:
        """At most `count` folds of these rows. By time, each trains on what was known before it.

        The cuts are made over all available rows, so a row that one job cannot use moves no other.
        """
        units = self.units[self.available]
        units = _rank(units) if self.is_by_time else _shuffle_labels(units, self.seed + 1)
        labels = np.full(len(self.units), -1)
        if self.arrivals is None:
            is_single_run = self.stamps.continuous and self.is_by_time
            block_count = count * BLOCKS_PER_FOLD if is_single_run else count
            labels[self.available] = _cut_evenly(units, block_count) % count
            if is_single_run:  # every fold trains on the first rows, which determine the start
                is_first = units < units.max() // (2 * block_count)
                labels[np.flatnonzero(self.available)[is_first]] = -1
            return Folds.from_labels(labels[rows])
        fractions = np.linspace(FIRST_TRAINING_FRACTION, 1, min(count, units.max()) + 1)[:-1]
        labels[self.available] = _cut(units, fractions) - 1
        trains: list[np.ndarray] = []
        scored_by = np.full(len(rows), -1)
        for fold in np.unique(labels[rows][labels[rows] >= 0]):
            training = (self.arrivals.find_known_rows(labels == fold) & (labels < fold))[rows]
            if training.sum() >= 2:
                scored_by[labels[rows] == fold] = len(trains)
                trains.append(training)
        return Folds(np.array(trains, bool).reshape(-1, len(rows)), scored_by, forward=True)

    def get_clusters(self, rows: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
        """Labels of the rows whose errors are dependent, and so count once in a significance test.

        A few runs of balances are too few for any test. If the rows' `gains` are positive in every
        one of them, blocks of time within the runs are used instead.
        """
        units = _rank(self.units[rows])
        if self.stamps.continuous and self.times is not None:
            runs = np.zeros_like(units) if self.is_by_time else units
            is_unanimous = gains is not None and (np.bincount(runs, gains) > 0).all()
            if not runs.any() or (runs.max() + 1 < MIN_RUNS and is_unanimous):
                return _cut_evenly(_rank(runs * len(rows) + _rank(self.times[rows])), RUN_BLOCKS)
        return label_time_blocks(units) if self.is_by_time else units


def plan_split(
    table: Table,
    data: Data,
    split: Split,
    truth: np.ndarray,
    stamps: Timestamps,
    available: np.ndarray,
    has_history: bool = False,
) -> SplitPlan:
    """The plan for the rows of the mask `available`: those with a measurement, group and time."""
    groups, times, rows = stamps.groups, stamps.times, np.flatnonzero(available)
    has_several_runs = _has_several_runs(stamps, available)
    kind, column = split.kind, split.column
    if kind == "auto" and (column or data.name == "paper"):
        kind, column = "column", column or "split"
    elif kind in ("auto", "random") and stamps.continuous:  # a run's rows are never independent
        kind = "group" if has_several_runs else "time"
    elif kind == "auto":
        kind = "time" if data.time else "group" if data.group else "random"
    if has_history:
        _check_for_history(kind, data, stamps, table)
    if len(rows) < 2:  # the caller says why
        return SplitPlan(kind, split.seed, [], available, np.zeros(len(truth), int), stamps)

    def label_replicates(subset: np.ndarray) -> np.ndarray:
        return _rank(find_replicates(inputs.iloc[subset], truth[subset]))

    if kind == "random" or (groups is None and times is None):
        targets = [table.find_header(name, "data.target") for name in data.target or []]
        inputs = select_input_columns(table, targets, data.missing_values)
    parts = None  # each row's part, where the table itself decides it
    if kind == "column":
        parts = _read_test_mask(table, table.find_header(str(column), "split.column"), rows)
    elif kind == "extrapolate":
        values = read_time_column(
            table, table.find_header(str(column), "split.column"), data.missing_values
        ).values
        values = np.nan_to_num(values[rows] * (1 if split.side == "top" else -1), nan=-np.inf)
        parts = _select_last_units(_rank(values), split, kind)

    units, arrivals = np.full(len(truth), -1), None
    if times is not None and (kind == "time" or not has_several_runs):
        units[rows], forward = _order_units_by_time(
            stamps, rows, has_history and not stamps.continuous
        )
        if forward and not stamps.continuous:
            arrivals = _compute_arrivals(stamps, data.delay, is_row_order(table, data.time))
    elif groups is not None:
        units[rows] = groups[rows]
    elif parts is None:
        units[rows] = label_replicates(rows)
    else:  # searched separately, so that the test rows do not influence the folds
        for part in (rows[~parts], rows[parts]):
            units[part] = label_replicates(part) + units.max() + 1

    if parts is None and kind != "none":
        order = units[rows]
        if kind == "random" and (groups is not None or times is not None):
            order = label_replicates(rows)
        elif kind == "group" and groups is not None:
            order = groups[rows]
        if kind in ("random", "group") or times is None or (has_several_runs and kind != "time"):
            order = _shuffle_labels(order, split.seed)
        parts = _select_last_units(order, split, kind)
    labels = [] if parts is None else np.unique(parts) if kind == "kfold" else [True]
    tests = [np.isin(np.arange(len(truth)), rows[parts == label]) for label in labels]
    return SplitPlan(kind, split.seed, tests, available, units, stamps, arrivals)


def label_time_blocks(times: np.ndarray) -> np.ndarray:
    """Labels of contiguous time blocks with about equal numbers of rows."""
    return _cut_evenly(_rank(times), TIME_BLOCKS)


def _has_several_runs(stamps: Timestamps, rows: np.ndarray) -> bool:
    """Whether the rows of a mask belong to more than one run of balances."""
    groups = stamps.groups
    return stamps.continuous and groups is not None and len(np.unique(groups[rows])) > 1


def _check_for_history(kind: str, data: Data, stamps: Timestamps, table: Table) -> None:
    unit = (
        table.get_unit(table.find_header(str(data.time), "data.time"))
        if stamps.continuous
        else None
    )
    has_unit = bool(unit and compute_conversion("s", unit))  # the state filter converts its delay
    for key, span in (("data.lags", data.lags), ("data.delay", data.delay)):
        is_duration = isinstance(span, str) and span != "auto"
        if is_duration and not (stamps.in_seconds or (has_unit and key == "data.delay")):
            raise InputError(
                f"{key}={span} is a duration, which needs dates in data.time; give it in rows"
            )
    if kind in ("random", "extrapolate") or (kind == "kfold" and stamps.groups is None):
        raise InputError(
            f"split={kind} would test a soft sensor on rows that are older than its training rows; "
            f"use split=time"
        )


def _order_units_by_time(
    stamps: Timestamps, rows: np.ndarray, has_history: bool
) -> tuple[np.ndarray, bool]:
    """These rows' units in time order, and whether each unit comes after the one before it.

    Groups that follow one another stay whole. Concurrent groups are either parallel
    lines of a plant, which a soft sensor splits by time, or batches that each count their own time.
    """
    times = stamps.monotonic_times[rows]
    if stamps.groups is None or (stamps.continuous and not np.ptp(stamps.groups[rows])):
        return _rank(times), True
    groups = _rank(stamps.groups[rows])
    spans = pd.Series(times).groupby(groups).agg(["min", "max"]).sort_values("min", kind="stable")
    earlier_end = spans["max"].cummax().shift().sort_index().to_numpy()
    if (times < earlier_end[groups]).mean() < MIN_OVERLAP:
        return _rank(spans["min"].sort_index().to_numpy()[groups]), True
    if has_history and (stamps.dated or len(spans) <= MAX_PARALLEL_LINES):
        return _rank(times), True
    return spans.index.to_numpy().argsort()[groups], False


def _compute_arrivals(stamps: Timestamps, delay: int | str | None, counts_rows: bool) -> Arrivals:
    times = stamps.monotonic_times
    order = times.argsort(kind="stable")
    turn = order.argsort()
    known = turn + 1
    if isinstance(delay, str):
        known = times[order].searchsorted(times + parse_duration(delay))
    elif delay is not None:
        for rows in stamps.sequences:
            later = np.arange(len(rows)) + delay
            known[rows] = turn[rows[later.clip(max=len(rows) - 1)]] + (later >= len(rows))
        steps = np.concatenate([np.diff(times[rows]) for rows in stamps.sequences])
        if not counts_rows and (steps > 0).any():  # where rows are denser, the delay spans more
            due = times + (delay - 0.25) * np.median(steps[steps > 0])
            known = np.maximum(known, times[order].searchsorted(due))
    is_reported = stamps.known_at >= times
    known_at = np.maximum(stamps.known_at, np.nextafter(times, np.inf))[is_reported]
    known[is_reported] = times[order].searchsorted(known_at)
    return Arrivals(turn, known)


def _read_test_mask(table: Table, header: str, rows: np.ndarray) -> np.ndarray:
    labels = table.read_labels(header).iloc[rows].str.lower()
    unknown = labels[~labels.isin(TRAIN_LABELS + TEST_LABELS)]
    if len(unknown):
        raise InputError(
            f"split.column: row {unknown.index[0]} of '{header}' says '{unknown.iloc[0]}', "
            f"not train or test"
        )
    test = labels.isin(TEST_LABELS).to_numpy()
    if test.all() or not test.any():
        raise InputError(f"split.column: '{header}' must mark both train and test rows")
    return test


def _select_last_units(units: np.ndarray, split: Split, kind: str) -> np.ndarray:
    """A mask of the rows in the last units; for kfold, the number of each row's test set."""
    if units.max() == 0:
        raise InputError(f"split={kind} requires at least 2 distinct values to split by, got 1")
    if kind == "kfold":
        return _cut_evenly(units, split.folds)
    return _cut(units, np.array([1 - split.test_fraction])) == 1


def _rank(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _shuffle_labels(labels: np.ndarray, seed: int) -> np.ndarray:
    ranks = _rank(labels)
    return np.random.default_rng(seed).permutation(ranks.max() + 1)[ranks]


def _cut_evenly(units: np.ndarray, count: int) -> np.ndarray:
    count = min(count, units.max() + 1)
    return _cut(units, np.arange(1, count) / count)


def _cut(units: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Cut the ordered units nearest to these `fractions` of the rows, leaving no part empty."""
    sizes = np.bincount(units)
    middles = (sizes.cumsum() - sizes / 2) / len(units)
    starts = [0]
    for index, fraction in enumerate(fractions):
        latest = len(sizes) - (len(fractions) - index)
        starts.append(min(max(int(middles.searchsorted(fraction)), starts[-1] + 1), latest))
    return np.searchsorted(starts, units, side="right") - 1
