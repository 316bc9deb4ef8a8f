"""predict and export replace their own earlier outputs, and nothing else."""

import zipfile
from functools import partial
from pathlib import Path

import onnx
import openpyxl
import pandas as pd
import pytest
from helpers import make_curved_table
from openpyxl.comments import Comment

from hybridml.runs.earlier_outputs import append_checksum, is_earlier_export

PREDICT = ("predict", "run=run", "input=new.csv")
FORMATS = {
    "csv": (pd.read_csv, pd.DataFrame.to_csv),
    "xlsx": (partial(pd.read_excel, engine="calamine"), pd.DataFrame.to_excel),
    "parquet": (pd.read_parquet, pd.DataFrame.to_parquet),
}


@pytest.fixture
def new_rows(trained):
    make_curved_table(5, seed=1).assign(**{"+ve (°C)": 1}).to_csv("new.csv", index=False)


def assert_not_replaced(cli, *command):
    path = Path(command[-1].removeprefix("output="))
    before = path.read_bytes()
    assert cli(*command).refused("overwrite=true") and path.read_bytes() == before


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_daily_job_goes_on_until_the_user_adds_a_column(cli, new_rows, suffix):
    (read, write), path = FORMATS[suffix], f"daily.{suffix}"
    write(make_curved_table(5), path, index=False)
    assert_not_replaced(cli, *PREDICT, f"output={path}")
    assert cli(*PREDICT, f"output={path}", "overwrite=true").code == 0

    pd.read_csv("new.csv")[:3].to_csv("new.csv", index=False)
    assert cli(*PREDICT, f"output={path}").code == 0
    earlier = read(path)
    assert len(earlier) == 3
    for position in (1, earlier.shape[1]):
        edited = earlier.copy()
        edited.insert(position, "lab", 7)
        write(edited, path, index=False)
        assert_not_replaced(cli, *PREDICT, f"output={path}")


@pytest.mark.parametrize(
    "edit",
    [
        lambda book: book.create_sheet("mine"),
        lambda book: book.active.cell(3, 20, "=SUM(A:A)"),
        lambda book: book.active.insert_rows(1),
        lambda book: setattr(book.active["A2"], "comment", Comment("resample", "lab")),
    ],
)
def test_a_workbook_that_the_user_worked_in_is_spared(cli, new_rows, edit):
    assert cli(*PREDICT, "output=daily.xlsx").code == 0
    edit(book := openpyxl.load_workbook("daily.xlsx"))
    book.save("daily.xlsx")
    assert_not_replaced(cli, *PREDICT, "output=daily.xlsx")


@pytest.mark.parametrize("suffix", FORMATS)
def test_typed_values_are_never_lost(cli, trained, suffix):
    (read, write), path = FORMATS[suffix], f"daily.{suffix}"
    for seed in (1, 2):  # an unedited output is replaced, although its values differ
        (rows := make_curved_table(5, seed).assign(y=float("nan"))).to_csv("new.csv", index=False)
        assert cli(*PREDICT, f"output={path}").code == 0
    output = read(path)
    assert output["a"].tolist() == pytest.approx(rows["a"].tolist())
    for row, column in [(2, "prediction"), (4, "a"), (1, "y")]:
        edited = output.assign(**{column: pd.to_numeric(output[column], errors="coerce")})
        edited.loc[row, column] = 7.5
        write(edited, path, index=False)
        assert_not_replaced(cli, *PREDICT, f"output={path}")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_without_a_checksum_is_replaced_if_its_values_remain(cli, new_rows, suffix):
    assert cli(*PREDICT, f"output=first.{suffix}").code == 0
    Path(f"first.{suffix}").rename(f"copy.{suffix}")
    assert cli(*PREDICT, f"output=copy.{suffix}").code == 0


def test_a_runs_own_predictions_are_spared(cli, trained):
    assert_not_replaced(cli, "predict", "run=run", "input=runs.csv", "output=run/predictions.csv")


def test_export_replaces_only_an_export(cli, trained):
    export = ("export", "run=run", "output=model.onnx")
    for content in (b"mine", onnx.ModelProto(producer_name="pytorch").SerializeToString()):
        Path("model.onnx").write_bytes(content)
        assert_not_replaced(cli, *export)
    assert cli(*export, "overwrite=true").code == 0
    assert is_earlier_export(Path("model.onnx"))


@pytest.mark.parametrize("name", ["model.py", "model.c", "model.f"])
def test_a_source_file_is_an_earlier_export_until_it_is_edited(name):
    (path := Path(name)).write_text("x = 1\n")
    assert not is_earlier_export(path)
    append_checksum(path)
    assert is_earlier_export(path)
    for edited in (path.read_text().replace("x = 1", "x = 2"), path.read_text() + "y = 2\n"):
        path.write_text(edited)
        assert not is_earlier_export(path)


def test_a_workbook_opens_and_is_an_earlier_export_until_it_is_saved_again():
    make_curved_table(3).to_excel(path := Path("model.xlsx"), engine="xlsxwriter")
    append_checksum(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None and path.read_bytes().endswith(archive.comment)
        assert archive.comment.startswith(b"hybridml export")
    assert is_earlier_export(path)
    openpyxl.load_workbook(path).save(path)
    assert not is_earlier_export(path)
