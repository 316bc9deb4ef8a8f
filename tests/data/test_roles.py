"""Which columns are features by default, and the reason given for each of the others."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_curved_table

from hybridml.data.roles import infer_column_roles
from hybridml.tables.table import Table

ROWS = np.arange(200)
WHOLE = np.random.default_rng(0).integers(1, 40, 200)
HOURS = pd.Series(pd.date_range("2024-03-11", periods=200, freq="h"))


@pytest.mark.parametrize(
    ("header", "cells", "kind", "reason"),
    [
        ("Number", ROWS + 1, "identifier", "counts the rows"),
        ("RECORD", ROWS[::-1] + 5000, "identifier", "counts the rows"),
        ("Scan", np.r_[ROWS[:90], ROWS[90:] + 7], "identifier", "counts the rows"),
        ("Datensatz (RN)", ROWS + 48_213, "identifier", "counts the rows"),
        ("Scan [#]", 900 - ROWS, "identifier", "counts the rows"),
        ("Seq", (1 + WHOLE // 30).cumsum() + 700, "identifier", "counts the rows"),
        ("Seq", np.random.default_rng(0).permutation(ROWS) + 700, "identifier", "counts the rows"),
        ("speed", 100 + 10 * ROWS, "number", ""),
        ("sampled", HOURS.dt.strftime("%Y%m%d").astype(int), "time", "dates"),
        ("T (K)", ROWS + 300, "number", ""),
        ("Run time", WHOLE, "number", ""),
        ("Run time", ROWS, "number", ""),
        ("Age (year)", WHOLE, "number", ""),
        ("Year", WHOLE + 1980, "time", "dates"),
        ("Timestamp", 45_726 + ROWS / 24, "time", "dates"),
        ("Batch No", WHOLE, "group", "batch"),
        ("ID", WHOLE, "number", ""),
        ("code", [f"{n:03}" for n in WHOLE], "identifier", "leading zeros"),
        ("Remarks", ["leak" if i % 12 == 0 else "" for i in ROWS], "sparse", "183 of 200"),
        ("assay", np.where(ROWS % 4, np.nan, 0.5 + ROWS), "sparse", "150 of 200"),
        ("grade", [f"G{i % 31}" for i in ROWS], "category", ""),
        ("name", [f"r{i}" for i in ROWS], "identifier", "few of its labels repeat"),
        ("fill", [f"{n} %" for n in WHOLE], "identifier", "mixes numbers and text"),
        ("fill (%)", [f"{n} %" for n in WHOLE], "number", ""),
        ("k", [f"{n}.5D+03" for n in WHOLE], "number", ""),
        ("bypass", np.where(WHOLE % 2, "TRUE", "FALSE"), "number", ""),
        ("when", HOURS.dt.strftime("%m/%d/%y %I:%M:%S %p"), "time", "dates"),
        ("clock", HOURS.dt.strftime("%H.%M.%S"), "identifier", "times of day"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_is_classified_by_its_cells(header, cells, kind, reason):
    role = infer_column_roles(Table.from_frame(make_curved_table(200).assign(**{header: cells})))[
        header
    ]
    assert role.kind == kind and reason in role.reason


def test_a_sparse_column_is_a_feature_if_the_target_is_equally_sparse():
    table = Table.from_frame(
        make_curved_table(200).assign(a=np.where(ROWS % 4, np.nan, 0.5 + ROWS))
    )
    assert infer_column_roles(table, rows=ROWS % 4 == 0)["a"].is_feature


def test_the_only_input_may_rise_in_steps_of_one():
    roles = infer_column_roles(
        Table.from_frame(pd.DataFrame({"No": ROWS, "x": ROWS, "y": ROWS**0.5}))
    )
    assert [header for header, role in roles.items() if role.is_feature] == ["x", "y"]


def test_cas_numbers_are_no_dates():
    table = Table(pd.DataFrame({"CAS": ["7440-01-9", "7440-11-1", "7727-03-9", "74-82-8"]}))
    assert infer_column_roles(table)["CAS"].kind == "identifier"


def test_a_counter_in_larger_steps_is_no_feature_of_a_log():
    frame = make_curved_table(200).assign(Scan=5000 + 6 * ROWS, when=HOURS.astype(str))
    assert infer_column_roles(Table.from_frame(frame))["Scan"].kind == "identifier"
