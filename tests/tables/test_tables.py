"""Reading and writing tables as people really save them."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables import reading
from hybridml.tables.reading import Source, read_table
from hybridml.tables.table import Table
from hybridml.tables.times import read_time_column
from hybridml.tables.writing import write_table

CLEAN = "id,T (°C),p\n007,20.5,1200\n008,-3.25,1.125\n009,41,0.002\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FILE_CONTENTS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title": ("Rig 4, spring campaign\n\n" + CLEAN).encode(),
    "padded title": ("Rig 4;;\nDate;2024;\n;;\n" + GERMAN).encode(),
    "sep line": ("sep=;\n" + GERMAN).encode(),
    "units row": CLEAN.replace("T (°C),p\n", "T,p\n,°C,bar\n").encode(),
    "dimensionless units row": CLEAN.replace("p\n", "p\n,-,-\n").encode(),
    "trailing minus": CLEAN.replace("-3.25", "3.25-").replace("41", "４１").encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "spaces and case": CLEAN.replace(",", " , ")
    .replace("T (°C)", "t  (°C)")
    .replace("p", "P")
    .encode(),
    "quoted commas": 'id,T (°C),p\n007,"20,5",1200\n008,"-3,25","1,125"\n009,41,"0,002"\n'.encode(),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("-", "−").encode(),
    "german thousands": GERMAN.replace("1200", "1.200").replace("0,002", "2,0E-03").encode(),
    "trailing commas and a total": (CLEAN + "Total,58,1201\n").replace("\n", ",\n").encode(),
    "statistics": (
        CLEAN + "\nMean,19,400\nStd. Dev.,22,692\nKurt,1,1\nMin,-3,0\nSigned: QA\n"
    ).encode(),
    "descriptions": CLEAN.replace(
        "T (°C),p\n", "T,p\nTag,Jacket temp,Head\nUnits,°C,bar\n"
    ).encode(),
    "logger": ("TOA5,rig,CR1000,1,Std.1,CPU:a,1,T1\n" + CLEAN)
    .replace("T (°C),p\n", "T,p\nRN,°C,bar\n,Avg,Min\n")
    .encode(),
    "spaces": ("A long title of many words\n" + CLEAN.replace(",", "   ")).encode(),
    "savetxt": ("# " + CLEAN.replace(",", " ")).encode(),
    "comments": ("# rig 4\n#" + CLEAN).encode(),
    "space before a quote": CLEAN.replace(",T (°C),p", ', "T (°C)", "p"').encode(),
    "power cuts": CLEAN.replace("008", "\0" * 37 + "008").encode() + bytes(501),
    "fixed width": CLEAN.replace("008", "008\0\0\0\0").encode(),
    "full-width brackets": CLEAN.replace("(°C)", "（°C）").encode(),
    "fortran": CLEAN.replace("1200", "1.2D+03").replace("0.002", ".2d-2").encode(),
    "french thousands": GERMAN.replace("1200", "1 200,0").encode(),
    "repeated header": CLEAN.replace("009", "id,T (°C),p\n009").encode(),
}


def read_content(content, name="table.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Source(Path(name), **options))


def assert_is_the_clean_table(table):
    assert table.read_labels(table.find_header("id", "")).tolist() == ["007", "008", "009"]
    assert table.read_numbers(table.find_header("T", "")).tolist() == [20.5, -3.25, 41]
    assert table.read_numbers(table.find_header("p", "")).tolist() == [1200, 1.125, 0.002]
    assert table.get_unit(table.find_header("T", "")) == "°C"


@pytest.mark.parametrize("form", FILE_CONTENTS)
def test_text_as_people_save_it(form):
    assert_is_the_clean_table(read_content(FILE_CONTENTS[form]))


def test_a_workbook_with_a_cover_sheet_a_title_and_numbers_as_text():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Runs")
    for row in (["Rig 4"], [], ["id", "T", "p"], [None, "°C", "bar"], ["007", "20,5", 1200]):
        sheet.append([None, *row])
    for row in (["008", -3.25, 1.125], [], ["009", " 41 ", 0.002]):
        sheet.append([None, *row])
    book.save("book.xlsx")
    for source in (Source(Path("book.xlsx")), Source(Path("book.xlsx"), "runs")):
        assert_is_the_clean_table(table := read_table(source))
    assert table.cells.index.tolist() == [5, 6, 8]

    book.copy_worksheet(sheet)
    book.save("book.xlsx")
    with pytest.raises(InputError, match="could each be meant"):
        read_table(Source(Path("book.xlsx")))


@pytest.mark.parametrize(
    ("content", "as_point"),
    [('a,b\n"1,234",1\n"2,500",2\n', 1234), ("a;b\n1.234;1\n2.500;2\n", 1.234)],
)
def test_an_ambiguous_number_is_an_error_without_data_decimal(content, as_point):
    with pytest.raises(InputError, match=r"row 2, column 'a'.*data.decimal"):
        read_content(content).read_numbers("a")
    assert read_content(content, decimal="point").read_numbers("a")[0] == as_point


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", b"", "empty"),
        ("t.csv", b"1,2\n3,4\n", "no header"),
        ("t.csv", b"a,b,c\n1,2,3\n1,2,5,3\n4,5,6\n", "row 3"),
        ("t.csv", b'a,b\n1,"2\n3,4\n', "row 2 has a quote"),
        ("t.csv", b'a,note,b\n1,,2\n3,",4\n5,",6\n7,,8\n', "row 3 has a quote"),
        ("t.dat", b"a b c\n1 2 3\n4   6\n7 8 9\n", "row 3 has fewer cells"),
        ("t.dat", b"a b c\nK bar\n1 2 3\n7 8 9\n", "row 2 has fewer cells"),
        ("t.dat", b"a b\n1,5 2,5\n3,5 4,5\n", "data.delimiter"),
        ("t.csv", bytes(range(256)) * 9, "not a text table"),
        ("t.xlsx", b"PK\x03\x04 broken", "not a readable workbook"),
        ("t.parquet", b"PAR1 broken", "cannot be read"),
    ],
    ids=range(11),
)
def test_an_unreadable_file_names_the_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_content(content, name)


def test_duplicate_headers_are_ambiguous():
    with pytest.raises(InputError, match="ambiguous"):
        read_content("a,a,b\n1,2,3\n").find_header("a", "")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_FILE_BYTES", "larger"), ("MAX_TRAINING_ROWS", "rows"), ("MAX_COLUMNS", "columns")],
)
def test_limits(monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=cause):
        read_content(CLEAN)


def test_chunks_read_as_the_whole_does(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_ROWS", 110)
    rows = "".join(f"{i};{i},5\n" for i in range(150)) + "1;1,234\n" * 200
    Path("t.csv").write_text("a;b\n" + rows)
    chunks = [chunk.read_numbers("b") for chunk in reading.read_chunks(Source(Path("t.csv")))]
    assert len(chunks) == 4
    assert np.concatenate(chunks).tolist() == [i + 0.5 for i in range(150)] + [1.234] * 200


def test_dates_sort_in_time_order_or_are_refused():
    def sort_dates(*cells):
        return read_time_column(Table(pd.DataFrame({"t": cells})), "t").values.argsort().tolist()

    assert sort_dates("2024-02-01", "2024-01-02 10:00") == [1, 0]
    assert sort_dates("01/02/2024", "02/01/2024", "13/01/2024") == [1, 2, 0]
    with pytest.raises(InputError, match="day first or month first"):
        sort_dates("01/02/2024", "02/01/2024")


def test_text_that_a_spreadsheet_would_run_is_escaped():
    cells_text = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =x", "-5", "+1.5e3", "-", "007", 'a,"b"\nc']
    frame = pd.DataFrame({"=head": cells_text, "n": -1.5})
    write_table([frame], Path("out.csv"))
    with Path("out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=head", "n"]
    assert rows == [["'" * (i < 5) + text, "-1.5"] for i, text in enumerate(cells_text)]

    write_table([frame], Path("out.xlsx"))
    cells = openpyxl.load_workbook("out.xlsx").active["A"]
    assert [(c.value, c.data_type) for c in cells] == [
        (text, "s") for text in ["=head", *cells_text]
    ]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def generate_chunks():
        yield pd.DataFrame({"a": [1]})
        raise KeyboardInterrupt

    Path("out.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(generate_chunks(), Path("out.csv"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


shared_directory_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@shared_directory_settings
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), max_size=12),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "A title\n", "\n\n"]),
)
def test_any_numbers_survive_any_dialect(rows, dialect, encoding, title):
    frame = pd.DataFrame([(0.5, 0.25), *rows], columns=["ü", "T (°C)"])
    text = title + frame.to_csv(index=False, sep=dialect[0], decimal=dialect[1])
    table = read_content(text.encode(encoding))
    assert table.headers == list(frame)
    np.testing.assert_array_equal([table.read_numbers(h) for h in frame], frame.T)


@shared_directory_settings
@given(st.binary() | st.text('ab1.,;"\t\n\r -').map(str.encode))
def test_any_bytes_are_read_or_raise_input_error(content):
    with suppress(InputError):
        table = read_content(content)
        for header in table.headers:
            assert len(table.read_numbers(table.find_header(header, ""))) == len(table.cells)
