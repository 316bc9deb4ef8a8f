"""What stands above, below and inside the data of plants' and labs' files."""

import datetime as dt
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybridml.tables import delimited, reading
from hybridml.tables.labels import canonicalize_labels, find_label_indices
from hybridml.tables.reading import Source, read_chunks, read_table
from hybridml.tables.writing import write_table

BODY = "S2,1.5,2.5\nS3,3.5,4.5\nS4,5.5,6.5\nS5,7.5,8.5\n"


def read_text(text, encoding="utf-8", **options):
    Path("t.csv").write_text(text, encoding)
    return read_table(Source(Path("t.csv"), **options))


def read_workbook_rows(rows, formats=None, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    for cells in merged:
        book.active.merge_cells(cells)
    side = book.create_sheet("Scratch")
    for row in ([1, 2], [3, 4]):
        side.append(row)
    book.save("t.xlsx")
    return read_table(Source(Path("t.xlsx")))


@pytest.mark.parametrize(
    "first",
    [
        "S1,I/O Timeout,I/O Timeout",
        "S1,Maintenance,Maintenance",
        "S1,FAULT,FAULT",
        "S1,No Data,Pt Created",
        "S1,Comm Fail,Bad Input",
        "2025-03-14 00:00,Calibrating,Warm-up",
        "S1,<0.5,#N/A",
        "S1,,",
    ],
)
def test_a_first_row_without_readings_is_still_a_row(first):
    table = read_text(f"id,a,b\n{first}\n{BODY}")
    assert table.cells.index[0] == 2 and table.units == {}


def test_descriptions_are_no_units():
    table = read_text(f"id,a,b\n,Jacket temperature,Flow\n{BODY}")
    assert table.cells.index[0] == 3 and table.units == {} and "row 2" in table.notes[0]


def test_known_units_go_before_tags_that_look_like_units():
    table = read_text(f"id,a,b\n,TI101/PV,FLOW\n,DEGC,M3/H\n,AVG,MIN\n{BODY}")
    assert table.units == {"a": "DEGC", "b": "M3/H"} and len(table.cells) == 4


def test_a_pandas_summary_is_a_footer():
    summary = read_text(f"id,a,b\n{BODY}").cells[["a", "b"]].astype(float).describe()
    assert len(read_text(f"id,a,b\n{BODY}{summary.to_csv(header=False)}").cells) == 4


@pytest.mark.parametrize("last", ["Max", "N", "Mean"])
def test_a_specimen_or_a_category_is_no_statistic(last):
    assert len(read_text(f"id,a,b\nMean,1,2\n{BODY}{last},9,9\n").cells) == 6


def test_a_footer_may_straddle_chunks(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_ROWS", 122)
    table = read_text("id,a,b\n" + BODY * 30 + "Average,4,5\nMin,1,2\nMax,7,8\n")
    assert len(table.cells) == 120 and "Average, Min, Max" in table.notes[0]


def make_batch_tables(make_summary_rows, batches=4, decimal="."):
    """A clean table, and the same with `make_summary_rows(name, rows)` under each batch."""
    rng, clean, summed = np.random.default_rng(0), [], []
    for batch in range(batches):
        rows = pd.DataFrame(rng.uniform(1, 50, (batch + 3, 2)).round(2))
        clean += (lines := [[f"B{batch}", *row] for row in rows.to_numpy()])
        summed += lines + make_summary_rows(f"B{batch}", rows)
    options = {"index": False, "header": ["batch", "a", "b"], "sep": ";", "decimal": decimal}
    return [pd.DataFrame(lines).to_csv(**options) for lines in (clean, summed)]


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("batches", [2, 30])
@pytest.mark.parametrize(
    "make_summary_rows",
    [
        lambda name, rows: [[f"{name} Total", *rows.sum()]],
        lambda name, rows: [["Subtotal", rows[0].sum().round(1), None]],
        lambda name, rows: [["Sum", *rows.sum().round(2)], ["Average:", *rows.mean().round(3)]],
        lambda name, rows: [[f"Summe {name}", rows[0].sum(), rows[1].mean()]],
    ],
)
def test_subtotals_are_no_measurements(make_summary_rows, batches, decimal):
    clean, summed = map(read_text, make_batch_tables(make_summary_rows, batches, decimal))
    assert summed.cells.to_numpy().tolist() == clean.cells.to_numpy().tolist()
    assert "subtotals are not used" in summed.notes[-1]


def test_a_workbooks_subtotals_and_grand_total_are_left_out():
    rows = [["A", 1, 2.5], ["A", 2, 3.5], ["A Total", 3, 6], ["B", 4, 1.0], ["B Total", 4, 1.0]]
    table = read_workbook_rows([["lot", "a", "b"], *rows, ["Grand Total", 7, 7.0]])
    assert table.cells.index.tolist() == [2, 3, 5]


@pytest.mark.parametrize("seed", range(20))
def test_a_category_called_average_is_data(seed):
    rng = np.random.default_rng(seed)
    grades = rng.choice(["good", "average", "poor"], 40)
    frame = pd.DataFrame({"grade": grades, "p": 5, "y": rng.normal(20, 2, 40).round(1)})
    assert len(read_text(frame.to_csv(index=False)).cells) == 40


def test_a_header_of_two_rows():
    names = ["Run", "Inlet T", "Inlet F", "Outlet T", "y"]
    text = "Rig 4\nRun,Inlet,,Outlet,y\n,T,F,T,\n,K,kg/s,K,\n" + "1,2,3,4,5\n" * 4
    assert read_text(text).headers == read_text(text, header=[2, 3]).headers == names
    rows = [line.split(",") for line in text.splitlines()]
    table = read_workbook_rows(rows, merged=["A1:E1", "A2:A4", "B2:C2", "E2:E4"])
    assert table.headers == names
    assert table.units == {"Inlet T": "K", "Inlet F": "kg/s", "Outlet T": "K"}


def test_explicit_header_and_delimiter():
    table = read_text("x:y:z\n400:500:600\n1,5:2:3\n", header=2, delimiter=":")
    assert table.headers == ["400", "500", "600"] and table.read_numbers("400").tolist() == [1.5]


def test_a_remark_may_have_several_lines():
    table = read_text('a,b,note\n1,2,"leak, fixed,\nthen, 3 tests"\n3,4,\n')
    assert table.read_numbers("b").tolist() == [2, 4]


def test_a_number_that_a_power_cut_shortened_is_not_used():
    np.testing.assert_equal(
        read_text("a,b\n1,25\n2,2" + "\0" * 9 + "3,27\n").read_numbers("b"), [25, np.nan, 27]
    )


def test_thousands_in_a_semicolon_file():
    table = read_text("a;b\n" + "".join(f"{i} 234,5;{i} 000,25\n" for i in range(1, 30)))
    assert table.read_numbers("a")[0] == 1234.5


def test_the_encoding_may_show_late(monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_BYTES", 256)
    assert (
        read_text("id,a,b\n" + BODY * 30 + "Müller,1,2\n", "cp1252").read_labels("id").iloc[-1]
        == "Müller"
    )


def test_a_workbook_is_read_as_it_is_shown():
    table = read_workbook_rows(
        [
            ["lot", "code", "a (%)", "b"],
            ["A", 7, 0.12, 0.5],
            [None, 12, 15, 0.25],
            ["#N/A"] * 4,
            ["B", 3, 0.07, "#DIV/0!"],
        ],
        {"B2": "000", "B3": "000", "C2": "0%", "C5": "0.0%", "C3": '0"%"', "D2": "0%"},
        merged=["A2:A3"],
    )
    assert table.read_labels("lot").tolist() == ["A", "A", "#N/A", "B"]
    assert table.read_labels("code").tolist() == ["007", "012", "#N/A", "3"]
    np.testing.assert_equal(table.read_numbers("a (%)"), [12, 15, np.nan, 7])
    np.testing.assert_equal(table.read_numbers("b"), [0.5, 0.25, np.nan, np.nan])
    assert table.describe_invalid_cells("b", np.arange(4) == 3) == [
        "'b' holds '#DIV/0!', not a usable number"
    ]


def test_limits_of_detection_are_marked():
    table = read_text("a,y\n1,0.7\n2,<0.5\n3,< LOD\n4,n.d.\n5,\n6,≥9\n")
    assert table.is_numeric("y") and np.flatnonzero(table.find_censored("y")).tolist() == [
        1,
        2,
        3,
        5,
    ]


def test_labels_keep_their_meaning():
    write_table([pd.DataFrame({"sign": ["+ve", "-ve"], "n": 1})], Path("out.csv"))
    signs = read_table(Source(Path("out.csv"))).read_labels("sign")
    assert find_label_indices(signs, ["-ve", "+ve"]).tolist() == [1, 0]
    assert (
        canonicalize_labels(pd.Series(["2", "2.0", "TRUE", "true", "1.1", "1.10"])).nunique() == 4
    )
    labels = pd.Series(["2.0", "2", "2.00", "WAHR", "007", "x"])
    assert find_label_indices(labels, ["2", "2.0", "TRUE", "7"]).tolist() == [1, 0, -1, 2, 3, -1]


def test_times_of_day_survive_a_first_row_at_midnight():
    moments = [dt.datetime(2025, 3, 14), dt.datetime(2025, 3, 14, 6, 30), None]
    table = read_workbook_rows([["t", "a"], *([moment, 1.5] for moment in moments)])
    write_table([table.cells], Path("out.parquet"))
    assert pq.read_table("out.parquet")["t"].to_pylist() == moments


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(5, 11, 2, name="run"), pd.Index(list("xyz"), name="lot"), pd.Index([0.5, 2, 1])],
)
def test_a_parquet_index_is_a_column(index):
    pd.DataFrame({"a": 1.0}, index).to_parquet("t.parquet")
    cells = read_table(Source(Path("t.parquet"))).cells
    assert cells[index.name or "index"].tolist() == index.tolist()


def test_parquet_types_hold_from_chunk_to_chunk(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_ROWS", 2)
    late = {"on": True, "day": dt.date(2025, 3, 14), "list": [1], "n": 2**60 + 1, "text": "a"}
    columns = {name: [None, None, value] for name, value in late.items()}
    pq.write_table(pa.table(columns), "t.parquet")
    write_table((t.cells for t in read_chunks(Source(Path("t.parquet")))), Path("out.parquet"))
    assert pq.read_table("out.parquet").to_pydict() == columns


def test_a_time_zone_goes_into_a_workbook_as_text():
    moments = pd.to_datetime(["2025-03-14 06:00+01:00", None])
    write_table([pd.DataFrame({"t": moments, "f": "{=1+1}"})], Path("out.xlsx"))
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert sheet["A2"].value == "2025-03-14 06:00:00+01:00" and not sheet["A3"].value
    assert (sheet["B2"].value, sheet["B2"].data_type) == ("{=1+1}", "s")


@pytest.mark.parametrize(("late", "start"), [("b", b"a\n"), ("ü", b"\xef\xbb\xbfa\n")])
def test_a_byte_order_mark_is_written_only_for_text_beyond_ascii(late, start):
    write_table([pd.DataFrame({"a": [cell]}) for cell in ("a", late)], Path("out.csv"))
    assert Path("out.csv").read_bytes() == start + f"a\n{late}\n".encode()


def test_a_full_disk_is_a_plain_error_and_leaves_no_workbook(tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_table([pd.DataFrame({"a": range(500)})], Path("out.xlsx"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(tmp_path.iterdir()) == []
