"""Writes a starter config for a table, with comments on what its columns look like.

Each proposed setting is validated as in `train`, so that the written config trains.
"""

import json
import keyword
import re
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from hybridml.cli.table_layout import infer_layout, list_measured_columns
from hybridml.config import limits
from hybridml.config.input_paths import resolve_paths
from hybridml.config.presets import escape_interpolations, make_settings
from hybridml.config.settings import MAIN_CONFIG
from hybridml.data.condition import ALL_ROWS
from hybridml.data.dataset import Dataset
from hybridml.data.definition import define_dataset
from hybridml.data.neighbours import describe_autocorrelation
from hybridml.data.replicates import find_replicates, select_input_columns
from hybridml.data.roles import Role, infer_column_roles
from hybridml.data.scaling import needs_log_transform
from hybridml.data.screening import (
    detect_outliers,
    detect_sentinels,
    find_outlier_rows,
    find_sentinel_rows,
)
from hybridml.errors import InputError
from hybridml.physics.expressions.text import quote_name
from hybridml.tables.headers import normalize_whitespace
from hybridml.tables.measurements import KNOWN_AT_COLUMN
from hybridml.tables.stacking import FileSet
from hybridml.tables.table import Table

MAX_TARGET_CORRELATION = 0.98
MIN_GROUP_COUNT = 5
MIN_RETAINED_FRACTION = 0.9  # of the usable rows, after a column is named as group, time or split
MAX_LISTED_TYPOS = 5
ROLE_SETTINGS = {
    "group": ("data.group", "looks like a group column; naming it keeps each one's rows together"),
    "time": ("data.time", "looks like a time column; naming it tests on the latest rows"),
    "split": ("split.column", "marks the train and test rows"),
}


class _ConfigBuilder:
    """The config's keys so far, the comment on each, and the advice for the terminal."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.values: dict[str, Any] = {}
        self.comments: dict[str, str] = {}
        self.advice = list(table.notes)

    def set_value(self, key: str, value: Any, comment: str = "", *, advise: bool = False) -> None:
        self.values[key], self.comments[key] = value, comment
        if advise:
            self.advice.append(f"{key.removeprefix('data.')} {_to_json(value)}: {comment}")

    def build_dataset(self, changes: dict[str, Any] | None = None) -> Dataset:
        """The dataset that `train` defines from the keys and `changes`, or InputError."""
        settings = make_settings(self.values | (changes or {}))
        target = self.values["data.target"]
        return define_dataset(self.table, settings.data, settings.split, target)[0]


def build_starter_config(
    files: FileSet, lab_files: FileSet | None, target: str | None, mechanism: str | None
) -> tuple[str, list[str]]:
    """The YAML text, and the advice in it as sentences.

    Parameters
    ----------
    files : FileSet
        The table's files.
    lab_files : FileSet or None
        The table of measurements, if the target is not in `files`.
    target : str or None
        The column to predict; by default the last column of measurements.
    mechanism : str or None
        A column, a built-in or a formula.
    """
    is_guessed = target is None
    table, target, layout_keys = infer_layout(files, lab_files, target, mechanism)
    roles = infer_column_roles(table)
    measured = list_measured_columns(table, roles)

    builder = _ConfigBuilder(table)
    for key, value in (asdict(files) | {"path": resolve_paths(files.path)}).items():
        if value is not None and key != "missing_values":
            builder.set_value(f"data.{key}", value)
    for key, (value, comment) in layout_keys.items():
        builder.set_value(key, value, comment, advise=bool(comment))
    builder.set_value(
        "data.target", target, "a guess, the last column of numbers" * is_guessed, advise=is_guessed
    )
    builder.set_value(
        "data.mechanism", mechanism, "a column, a built-in such as lee_kesler, or a formula"
    )
    _propose_codes(builder, [*dict.fromkeys([*measured, target])])
    dataset = _propose_role_columns(builder, roles)
    if dataset.condition:
        comment = "the other rows look like stops; they are not trained on, and get no prediction"
        builder.set_value("data.where", dataset.condition.text, comment, advise=True)
        dataset = builder.build_dataset()
    features = _propose_features(builder, dataset)

    notes = [
        f"not used: {_to_json(header)} {reason.removeprefix('it ')}"
        for header, reason in dataset.unused_columns.items()
    ]
    notes += filter(None, [describe_autocorrelation(dataset)])
    if dataset.times is not None:
        notes.append(
            "for a plant's log, set data.lags to auto to find dead times, and data.delay (such as "
            "2h, or a number of rows) to correct the drift with measurements once they are known"
        )
    suspects = find_outlier_rows(dataset)
    is_typo = suspects.mask & ~find_sentinel_rows(dataset).mask
    for row in np.flatnonzero(is_typo)[:MAX_LISTED_TYPOS]:
        number = table.cells.index[dataset.frame.index[row]]
        notes.append(f"row {number}: {suspects.text[row]}, likely a typo")
    if skewed := needs_log_transform(dataset.truth):
        comment = 'the target is positive and spans decades, so "ratio" is likely to suit it'
    else:
        comment = "or additive; or ratio, for a quantity that must stay positive"
    builder.set_value("correction", "auto", comment, advise=skewed)
    return _as_yaml(builder, features, notes), builder.advice + notes


def _propose_codes(builder: _ConfigBuilder, headers: list[str]) -> None:
    """Report sentinel values, and set data.missing_values to those valid in no column."""
    codes, readings = set(), []
    for header in headers:
        values = builder.table.read_numbers(header)
        values = values[np.isfinite(values)]
        coded = detect_sentinels(values)
        readings.append(values[~coded])
        for code, count in zip(*np.unique(values[coded], return_counts=True), strict=True):
            codes.add(float(code))
            rows = "1 row" if count == 1 else f"{count:,} rows"
            builder.advice.append(
                f"{_to_json(header)} is {code:g} in {rows}, unlike its other values"
            )
    if safe := sorted(code for code in codes if not any(code in values for values in readings)):
        builder.set_value(
            "data.missing_values", safe, "these look like codes for no reading", advise=True
        )


def _propose_role_columns(builder: _ConfigBuilder, roles: dict[str, Role]) -> Dataset:
    """Name the group, time and split columns that work, and return the dataset that results."""
    dataset = builder.build_dataset({"data.where": ALL_ROWS})
    unassigned = [*dataset.unused_columns, *dataset.inputs.text, *dataset.selection.formulas]
    for kind, (key, comment) in ROLE_SETTINGS.items():
        if key in builder.values:
            continue
        candidates = {header: comment for header in unassigned if roles[header].kind == kind}
        candidates.pop(KNOWN_AT_COLUMN, None)
        if kind == "group" and not candidates:
            comment = "labels sets of near-identical rows; naming it keeps each set together"
            candidates = dict.fromkeys(_find_replicate_labels(builder, roles, unassigned), comment)
        for header, comment in candidates.items():
            if kind != "split" and builder.table.read_labels(header).nunique() < MIN_GROUP_COUNT:
                continue
            try:
                trial = builder.build_dataset({key: header, "data.where": ALL_ROWS})
            except InputError as error:
                builder.advice.append(str(error))
                continue
            if len(trial) >= MIN_RETAINED_FRACTION * len(dataset):
                builder.set_value(key, header, comment, advise=True)
                dataset = trial
                break
    return dataset if dataset.times is None else builder.build_dataset()


def _find_replicate_labels(
    builder: _ConfigBuilder, roles: dict[str, Role], headers: list[str]
) -> list[str]:
    """The columns that have one label for each cluster of near-identical rows."""
    table, target = builder.table, builder.values["data.target"]
    labels = {}
    for header in headers:
        if roles[header].kind in ("category", "identifier") or (
            roles[header].kind == "number" and _is_numbering(table, header)
        ):
            codes, distinct = pd.factorize(table.read_labels(header))
            if MIN_GROUP_COUNT <= len(distinct) <= len(codes) / 2:
                labels[header] = codes
    if not labels:
        return []
    inputs = select_input_columns(
        table, [target, *labels], builder.values.get("data.missing_values", ())
    )
    clusters = pd.factorize(find_replicates(inputs, table.read_numbers(target)))[0]

    def matches_clusters(codes: np.ndarray) -> bool:
        pairs = len(np.unique(codes * len(codes) + clusters))
        return bool(min(codes.max(), clusters.max()) + 1 >= 0.8 * pairs)

    return [header for header, codes in labels.items() if matches_clusters(codes)]


def _is_numbering(table: Table, header: str) -> bool:
    """Whether a column's values run 1, 2, 3, as labels do and set points seldom do."""
    steps = np.diff(np.unique(table.read_numbers(header)))
    return not table.get_unit(header) and len(steps) > 0 and bool((steps == 1).mean() > 0.8)


def _propose_features(builder: _ConfigBuilder, dataset: Dataset) -> dict[str, str]:
    """The features in the table's order, each with its comment."""
    features = {}
    is_inlier = ~detect_outliers(dataset.truth)
    for header in builder.table.headers:
        if header in dataset.inputs.text:
            features[header] = "a category"
        elif header in dataset.selection.formulas:
            values = dataset.frame[header].to_numpy()
            rows = is_inlier & ~detect_outliers(values)
            name, comment = header, ""
            if _compute_correlation(values[rows], dataset.truth[rows]) > MAX_TARGET_CORRELATION:
                comment = "nearly the target itself: is it your formula's value, or another output?"
            elif rows.any() and needs_log_transform(values[rows]):
                plain = header.isascii() and header.isidentifier() and not keyword.iskeyword(header)
                name = f"log10({header if plain else quote_name(header)})"
                comment = "spans decades, so a logarithm suits it"
                if builder.table.has_column(name):
                    name, comment = header, ""
            features[name] = comment
            if comment:
                builder.advice.append(f"feature {_to_json(name)}: {comment}")
    builder.build_dataset({"data.features": list(features)})
    one_hot = sum(dataset.frame[header].nunique() for header in dataset.inputs.text)
    limits.check_feature_count(len(dataset.selection.formulas) + one_hot)
    return features


def _compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    varied = len(a) > 2 and np.ptp(a) > 0 and np.ptp(b) > 0
    return float(np.corrcoef(a, b)[0, 1]) if varied else 0.0


def _as_yaml(builder: _ConfigBuilder, features: dict[str, str], notes: list[str]) -> str:
    def format_entry(start: str, value: Any, comment: str) -> str:
        return f"{start} {_to_json(escape_interpolations(value))}" + (
            f"  # {comment}" if comment else ""
        )

    def format_section(prefix: str) -> list[str]:
        entries, parents = [], set()
        for key, value in builder.values.items():
            if key.startswith(prefix):
                parent, _, name = key.removeprefix(prefix).rpartition(".")
                if parent and parent not in parents:
                    parents.add(parent)
                    entries.append(f"  {parent}:")
                start = f"    {name}:" if parent else f"  {name}:"
                entries.append(format_entry(start, value, builder.comments[key]))
        return entries

    lines = [
        "# Written by `hybridml init`. Train with `hybridml train --config THIS_FILE`.",
        "# Every key is described in docs/settings.md, and can be overridden on the command line.",
        f"defaults: [{MAIN_CONFIG}, {{override data: table}}, {{override model: auto}}, _self_]",
        "",
        "data:",
        *format_section("data."),
        "  features:",
        *(format_entry("    -", name, comment) for name, comment in features.items()),
        *(f"  # {normalize_whitespace(remark)}" for remark in notes),
        "",
        format_entry("correction:", builder.values["correction"], builder.comments["correction"]),
        *(["split:", *format_section("split.")] if format_section("split.") else []),
    ]
    unprintable = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]"  # YAML refuses these
    return re.sub(unprintable, lambda match: f"\\u{ord(match[0]):04x}", "\n".join([*lines, ""]))


def _to_json(value: Any) -> str:
    """JSON is YAML, and its quotes keep a column called NO from becoming false."""
    return json.dumps(value, ensure_ascii=False)
