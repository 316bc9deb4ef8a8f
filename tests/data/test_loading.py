"""From files as a plant exports them to the table that a model reads."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hybridml.config.presets import make_settings
from hybridml.data.loading import load_table
from hybridml.data.roles import infer_column_roles
from hybridml.errors import InputError
from hybridml.tables.measurements import KNOWN_AT_COLUMN
from hybridml.tables.times import read_time_column

START = pd.Timestamp("2026-01-20")
LAB = {"measurements.path": "lab.csv", "measurements.time": "sampled", "time": "time"}
PIVOT = {"pivot.names": "tag", "pivot.values": "value", "time": "time"}
BALANCE = "dy/dt = -0.001 * y * a"


def make_stamps(minutes):
    return START + pd.to_timedelta(np.asarray(minutes), "min")


def make_log(row_count=12):
    inputs = np.random.default_rng(0).normal(10, 1, (2, row_count)).round(3)
    return pd.DataFrame(
        {"time": make_stamps(10 * np.arange(row_count)), "a": inputs[0], "b": inputs[1]}
    )


def load(files, **keys):
    for name, frame in files.items():
        frame.to_csv(name, index=False)
    keys = {"path": "log.csv", "target": "y"} | keys
    return load_table(make_settings({f"data.{key}": value for key, value in keys.items()}).data)


def get_samples(table, header="y"):
    """The finite values by row position."""
    return pd.Series(table.read_numbers(header)).dropna().to_dict()


def test_files_are_stacked_by_name_in_one_unit_and_decimal_mark():
    Path("run2.csv").write_text("T (°C),y\n20.5,1.234\n30.5,2.5\n", "utf-8")
    Path("run10.csv").write_text("Y;T (K);x\n1,234;313,15;1\n2,5;323,15;2\n")
    table = load({}, path="run*.csv")
    assert table.read_numbers("T (°C)") == pytest.approx([20.5, 30.5, 40, 50])
    assert table.read_numbers("y").tolist() == [1.234, 2.5] * 2
    assert table.read_labels("file").tolist() == ["run2.csv"] * 2 + ["run10.csv"] * 2
    assert table.cells.index.tolist() == [12, 13, 22, 23]
    assert not infer_column_roles(table)["file"].is_feature
    assert "'x' is missing from 1 of the tables (run2.csv)" in table.notes


def test_files_with_incompatible_units_and_unmatched_patterns_are_rejected():
    files = {f"{unit}.csv": pd.DataFrame({f"F ({unit})": [1.5], "y": 2}) for unit in ("kg", "m3")}
    with pytest.raises(InputError, match="does not convert"):
        load(files, path=list(files))
    with pytest.raises(InputError, match=r"no file x\*"):
        load({}, path="x*.csv")


@pytest.mark.parametrize("sheet", ["*", "b?", ["B1", "B2"]])
def test_sheets_are_stacked(sheet):
    with pd.ExcelWriter("runs[1].xlsx") as book:
        pd.DataFrame({"Remarks": ["none"]}).to_excel(book, sheet_name="Notes", index=False)
        for number in (1, 2):
            make_log(3).assign(y=number).to_excel(book, sheet_name=f"B{number}", index=False)
    table = load({}, path="runs[1].xlsx", sheet=sheet)
    assert table.read_labels("sheet").tolist() == ["B1"] * 3 + ["B2"] * 3
    assert table.read_numbers("y").tolist() == [1] * 3 + [2] * 3


def test_overlapping_exports_count_once():
    log = make_log().assign(y=[1, *[np.nan] * 5, 2, *[np.nan] * 5])
    earlier = log[:8].assign(y=log["y"].mask(log["y"] == 2))
    table = load({"e1.csv": earlier, "e2.csv": log[4:]}, path="e?.csv", time="time")
    assert sorted(table.read_labels("time")) == log["time"].astype(str).tolist()
    assert list(get_samples(table).values()) == [1, 2]


def test_equal_replicates_stay_without_a_time_and_in_balances():
    log = make_log(3).assign(y=[3, 2, 1]).loc[[0, 0, 1, 2, 1, 2]]
    assert len(load({"log.csv": log}).cells) == 6
    assert load({}, time="time", mechanism=BALANCE).read_numbers("y").tolist() == [3, 3, 2, 1]


def test_samples_join_the_last_row_at_or_before_them():
    sampled = make_stamps([-5, 10, 29, 41, 44, 75, 500])
    lab = pd.DataFrame({"sampled": sampled, "y": [9, 1, 2, 3, 4, "<0.5", 9]})
    lab["reported"] = sampled + pd.Timedelta("2h")
    lab[["sampled", "reported"]] = lab[["sampled", "reported"]].map("{:%d/%m/%Y %H:%M}".format)
    files = {"log.csv": make_log(), "lab.csv": lab[::-1]}
    table = load(files, **LAB, **{"measurements.known_at": "reported"})
    assert get_samples(table) == {1: 1, 2: 2, 4: 3.5}
    assert np.flatnonzero(table.find_censored("y")).tolist() == [7]
    known_at = read_time_column(table, KNOWN_AT_COLUMN).values - START.timestamp()
    assert pd.Series(known_at / 60).dropna().to_dict() == {1: 130, 2: 149, 4: 164, 7: 195}
    assert "5 of 7 lab samples" in table.notes[-1] and "(row 2, 8)" in table.notes[-1]
    assert table.options["measurement_day_first"] is True


def test_samples_stay_within_their_group():
    log = pd.concat([make_log(4).assign(line=line) for line in (1, 2)])
    lab = pd.DataFrame({"sampled": make_stamps([15, 15, 15]), "y": [2, 1, 9], "line": [2.0, 1, 3]})
    assert get_samples(load({"log.csv": log, "lab.csv": lab}, **LAB, group="line")) == {1: 1, 5: 2}
    with pytest.raises(InputError, match="needs the column 'line'"):
        load({"lab.csv": lab[["sampled", "y"]]}, **LAB, group="line")


def test_samples_need_no_group_if_the_groups_are_consecutive():
    log = make_log(8).assign(line=np.arange(8) // 4)
    lab = pd.DataFrame({"sampled": make_stamps([15, 55]), "y": [1, 2]})
    assert get_samples(load({"log.csv": log, "lab.csv": lab}, **LAB, group="line")) == {1: 1, 5: 2}


def test_time_zones_are_compared_or_rejected():
    log = make_log().assign(time=lambda frame: frame["time"].dt.tz_localize("UTC"))
    lab = pd.DataFrame({"sampled": ["2026-01-20 01:25 CET"], "y": 1})
    assert get_samples(load({"log.csv": log, "lab.csv": lab}, **LAB)) == {2: 1}
    for zone, cause in (("", "states a time zone"), (" CST", "ambiguous")):
        with pytest.raises(InputError, match=cause):
            load({"lab.csv": lab.assign(sampled=f"2026-01-20 01:25{zone}")}, **LAB)


def test_balances_get_a_row_at_each_sampling_time():
    lab = pd.DataFrame({"sampled": make_stamps([0, 0, 15, 20]), "y": [5, 6, 4, 3]})
    table = load({"log.csv": make_log(3), "lab.csv": lab}, **LAB, mechanism=BALANCE)
    minutes = (read_time_column(table, "time").values - START.timestamp()) / 60
    assert minutes.tolist() == [0, 0, 10, 15, 20]
    assert get_samples(table) == {0: 5, 1: 6, 3: 4, 4: 3}
    assert table.read_numbers("a").tolist() == make_log(3)["a"][[0, 0, 1, 1, 2]].tolist()


def test_lab_rows_are_folded_except_for_balances():
    lab = pd.DataFrame({"time": make_stamps([15, 40, 900]), "y": [1, 2, 3], "id": list("pqr")})
    table = load({"log.csv": pd.concat([make_log(), lab])}, time="time")
    assert get_samples(table) == {1: 1, 4: 2, 12: 3}
    assert table.read_labels("id").tolist()[:5] == ["", "p", "", "", "q"]
    assert len(load({}, time="time", mechanism=BALANCE).cells) == 15


def test_a_regular_row_whose_sensors_failed_is_not_folded():
    log = make_log().assign(y=[np.nan, 1, 2] * 4)
    log.loc[5, ["a", "b"]] = np.nan
    np.testing.assert_array_equal(load({"log.csv": log}, time="time").read_numbers("y"), log["y"])


def make_records(log):
    return log.melt("time", var_name="tag").dropna()


@pytest.mark.parametrize("jitter_seconds", [0, 5])
def test_tags_become_columns(jitter_seconds):
    log = make_log().assign(y=[np.nan, 1.5, np.nan] * 4)
    records = make_records(log).assign(unit=lambda f: f["tag"].map({"a": "bar"}), quality="Good")
    jitter = np.random.default_rng(0).integers(0, jitter_seconds + 1, len(records))
    records["time"] += pd.to_timedelta(jitter, "s")
    records.loc[3, "quality"], log.loc[3, "a"] = "Bad", np.nan
    table = load({"log.csv": pd.concat([records, records[:5]])}, **PIVOT)
    assert table.headers == ["time", "a", "b", "y"] and table.units == {"a": "bar"}
    for header in "aby":
        np.testing.assert_array_equal(table.read_numbers(header), log[header])


def test_slow_tags_are_held_but_the_target_is_not():
    log = make_log(20)
    log["b"] = log["b"].where((log.index % 2 == 0) & (log.index < 12))
    lab = pd.DataFrame({"time": make_stamps([25]), "tag": "y", "value": 7})
    table = load({"log.csv": pd.concat([make_records(log), lab])}, **PIVOT)
    np.testing.assert_array_equal(table.read_numbers("b"), log["b"].ffill(limit=3))
    assert get_samples(table) == {2: 7}


def test_tags_of_parallel_units_need_a_group():
    log = make_log().assign(y=np.arange(12.0) ** 2)
    records = pd.concat(
        [make_records(log).assign(line=n).eval("value = value + line") for n in (0, 1)]
    )
    with pytest.raises(InputError, match=r"data\.group"):
        load({"log.csv": records}, **PIVOT)
    assert load({}, **PIVOT, group="line").read_numbers("y").tolist() == [*log["y"], *log["y"] + 1]
    with pytest.raises(InputError, match=r"data\.pivot\.names"):
        load({"log.csv": log}, **PIVOT)


def test_a_lab_file_may_have_no_samples_yet():
    files = {"log.csv": make_log(), "lab.csv": pd.DataFrame(columns=["sampled", "y", "reported"])}
    table = load(files, **LAB, **{"measurements.known_at": "reported"})
    assert len(table.cells) == 12 and get_samples(table) == {}
