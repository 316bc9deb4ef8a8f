"""Long preambles, several tables in one sheet, and columns that are named by numbers."""

from pathlib import Path

import pandas as pd
import pytest

from hybridml.errors import InputError
from hybridml.tables import reading
from hybridml.tables.reading import Source, read_table


def read_text(text, expected=(), **options):
    Path("t.csv").write_text(text, "utf-8")
    return read_table(Source(Path("t.csv"), **options), expected)


def make_rows(row_count, start=0, column_count=2):
    rows = ((start + i + 0.5 * j for j in range(column_count)) for i in range(row_count))
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("expected", [["y"], []])
@pytest.mark.parametrize(
    ("line_count", "row_count", "line", "delimiter"),
    [(70, 8, "Gain {},4", ","), (130, 30, "Gain {}: 4 V", "\t"), (900, 500, "Gain {},4", ",")],
)
def test_a_long_preamble_is_skipped(expected, line_count, row_count, line, delimiter):
    preamble = "".join(line.format(i) + "\n" for i in range(line_count))
    body = f"x,y\nK,bar\n{make_rows(row_count)}".replace(",", delimiter)
    table = read_text(preamble + body, expected)
    assert table.read_numbers("x").tolist() == list(range(row_count))
    assert table.units == {"x": "K", "y": "bar"} and table.cells.index[0] == line_count + 3


@pytest.mark.parametrize(
    ("separator", "row_count"), [("\n", 6), ("Vessel 2\n", 6), ("\n\nVessel 2,,\n", 300)]
)
def test_each_of_several_tables_is_read_alone(separator, row_count, monkeypatch):
    text = f"x,y\n{make_rows(row_count)}{separator}u,v,w\n{make_rows(40, 1000, 3)}"
    second = read_text(text + f"\np,q\n{make_rows(50)}", ["v"])
    assert second.read_numbers("u").tolist() == list(range(1000, 1040))
    monkeypatch.setattr(reading, "CHUNK_ROWS", 200)
    for first in (read_text(text, ["y"]), read_text(text, header=1)):
        assert first.headers == ["x", "y"]
        assert first.read_numbers("x").tolist() == list(range(row_count))
        assert "starts another table" in first.notes[-1]


def test_rows_under_a_reordered_header_are_realigned():
    table = read_text(f"x,y\n{make_rows(5)}y,z,x\n7,8,9\nx,y\n1,2\n", ["y"])
    assert table.headers == ["x", "y"]
    assert table.cells.tail(2).to_numpy().tolist() == [["9", "7"], ["1", "2"]]


def test_a_row_of_statuses_is_data_and_other_words_are_rejected():
    assert len(read_text(f"x,y\n{make_rows(5)}\nBad Input,I/O Timeout\n{make_rows(5)}").cells) == 11
    with pytest.raises(InputError, match="row 7 holds only words"):
        read_text(f"x,y\n{make_rows(5)}u,v\n{make_rows(5)}")


@pytest.mark.parametrize("expected", [["2"], []])
@pytest.mark.parametrize("heading", ["0,1,2,3", "hour,1,2,3", "Strain,a,b,c\nhour,1,2,3"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_columns_may_be_named_by_numbers(heading, expected, suffix):
    table = read_text(f"{heading}\n{make_rows(9, 5, 4)}", expected)
    if suffix == "xlsx":
        cells = pd.read_csv("t.csv", header=None, dtype=str)
        cells = cells.map(lambda cell: cell if cell.isalpha() else float(cell))
        cells.to_excel("t.xlsx", header=False, index=False)
        table = read_table(Source(Path("t.xlsx")), expected)
    assert table.read_numbers(table.find_header("2", "target")).tolist() == list(range(6, 15))
