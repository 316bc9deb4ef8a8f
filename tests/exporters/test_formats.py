"""Each printed format, run by its own tool on fresh rows, against `predict`."""

import ctypes
import re
import runpy
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table, make_fast_overrides

from hybridml.errors import InputError
from hybridml.exporters import deployed
from hybridml.exporters.compilers import find_tool
from hybridml.exporters.deployed import build_export_model
from hybridml.exporters.description import RESULTS
from hybridml.exporters.formats import PRINTED, export
from hybridml.exporters.languages import excel
from hybridml.physics.expressions.tree import ARITY

ODD_NAME = "=1+1 */ ??/ {x0} # coding: ω \\"
KINDS = ["=cmd", "Up", "up", "*"]
WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def require_tool(*names):
    return find_tool(*names) or pytest.skip(f"{names[0]} is not installed")


def make_awkward_table(rows, seed=0):
    frame = make_curved_table(rows, seed).rename(columns={"b": ODD_NAME})
    kinds = np.random.default_rng(seed).integers(len(KINDS), size=rows)
    frame["y"] += 0.3 * kinds
    return frame.assign(math=np.array(KINDS)[kinds])


@cache
def fit_named_model(name):
    terms = " + ".join(f"{f}(a / 4)" for f, count in ARITY.items() if count == 1)
    every_function = (
        f"s = {terms}; c = where(a > 2 and not a == 2.5 or a < 1, clip(s, 0, 9), min(s, a));"
        "2 * a + 5 + (c ** 2 + (a - 9) ** -2 + max(a, 2) ** 1.5 - (s - c)) / 100"
    )
    overrides = {
        "gp": {"data.mechanism": every_function, "correction": "ratio", "bounds.high": 13},
        "smooth": {"smooth": True, "side": "lower", "data.missing_values": [-1]},
        "mlp": make_fast_overrides("mlp", 150)
        | {"model.network.width": 12, "model.network.waves": 8},
        "serial": {
            "model": "learn",
            "data.mechanism": f"g = learn(a, `{ODD_NAME}`); 2 * a + 5 + g",
        },
    }[name]
    features = ["a", ODD_NAME] if name == "serial" else ["a", "math", ODD_NAME]
    frame = make_awkward_table(80).drop(columns=["math"] * (name == "serial"))
    model = fit_model(frame, overrides | {"data.features": features, "always_correct": True}).model
    return model, [item.name for item in build_export_model(model).inputs]


def make_test_rows():
    """Inside the data, far outside it, and rows that have no answer."""
    rows = make_awkward_table(16, seed=1)
    rows.loc[6:, ["a", ODD_NAME]] *= np.random.default_rng(0).uniform(0.3, 1.6, (10, 2))
    rows.loc[0, "math"], rows.loc[1, "a"], rows.loc[2, ODD_NAME], rows.loc[3, "a"] = (
        "new",
        np.nan,
        -1,
        -2,
    )
    rows.loc[9, "math"] = None
    return rows


def encode_rows(rows, path):
    """The rows as numbers, with a label's number as the file's own heading gives it."""
    heading = re.sub(r"\n( \*|C) +", " ", path.read_text())
    codes = {label: int(code) for code, label in re.findall(r"(\d) for '(.*?)'", heading)}
    labels = (
        {"math": rows["math"].map(lambda x: codes.get(x, 9), na_action="ignore")}
        if "math" in rows
        else {}
    )
    return np.ascontiguousarray(rows.assign(**labels), float)


def run_compiled(command, symbols, path, rows):
    subprocess.run(
        [*command, *WARNINGS, "-shared", "-fPIC", path, "-o", "lib.so", "-lm"], check=True
    )
    predict, answer = (ctypes.CDLL(str(Path("lib.so").resolve()))[name] for name in symbols)
    predict.restype, actual = ctypes.c_double, np.zeros((len(rows), 9))
    for row, outputs in zip(encode_rows(rows, path), actual, strict=True):
        answer(row.ctypes, outputs.ctypes)
        np.testing.assert_equal(predict(row.ctypes), outputs[0])
    return actual[:, :4]


def run_c(path, rows):
    return run_compiled(
        [require_tool("gcc"), "-std=c99"], ["hybridml_predict", "hybridml_answer"], path, rows
    )


def run_fortran(path, rows):
    assert max(map(len, path.read_text("ascii").splitlines())) <= 72
    return run_compiled([require_tool("gfortran"), "-std=f95"], ["hybrid_", "hyball_"], path, rows)


def run_python(path, rows):
    module = runpy.run_path(str(path))
    inputs = {{"math": "math_"}.get(name, name): rows[name].to_numpy() for name in rows}
    actual = module["answer"](**inputs)
    scalar_result = module["predict"](
        **{name: column.tolist()[5] for name, column in inputs.items()}
    )
    assert isinstance(scalar_result, float) and scalar_result == pytest.approx(
        actual["prediction"][5], rel=1e-12
    )
    return np.column_stack([actual[name] for name in RESULTS])


def run_spreadsheet(path, rows):
    office, book = require_tool("soffice", "libreoffice"), openpyxl.load_workbook(path)
    sheet = book["Model"]
    assert [cell.value for cell in sheet[1] if cell.value] == [*rows, *RESULTS]
    texts = [*sheet[1], *(cell for row in book["About"] for cell in row)]
    assert all(cell.data_type != "f" for cell in texts)
    assert max(len(str(cell.value)) for cell in sheet[2]) < 8192
    sheet.delete_rows(len(rows) + 2, sheet.max_row)
    for row, cells in enumerate(rows.astype(object).where(rows.notna(), None).to_numpy(), 2):
        for column, value in enumerate(cells, 1):
            sheet.cell(row, column).value = value
            sheet.cell(row, column).data_type = "s" if isinstance(value, str) else "n"
    book.save("typed.xlsx")
    return excel.recalculate_book(office, Path("typed.xlsx"))[list(RESULTS)].to_numpy(float)


def run_fmpy(path, rows):
    require_tool("gcc")
    fmpy = pytest.importorskip("fmpy")
    from fmpy.validation import validate_fmu

    assert validate_fmu(str(path)) == []
    unit = fmpy.extract(path, path.with_name("unit"))
    source = Path(unit, "sources", "hybridml_model.c")
    subprocess.run(["gcc", "-std=c99", *WARNINGS, "-fsyntax-only", source], check=True)
    starts = [
        {
            name: int(np.nan_to_num(x, nan=-(2**31))) if name == "math" else x
            for name, x in zip(rows, row, strict=True)
        }
        for row in encode_rows(rows, source)
    ]
    runs = [fmpy.simulate_fmu(str(unit), False, output_interval=1, start_values=x) for x in starts]
    return np.array([[run[name][-1] for name in RESULTS] for run in runs], float)


RUNNERS = {
    ".c": run_c,
    ".f": run_fortran,
    ".py": run_python,
    ".xlsx": run_spreadsheet,
    ".fmu": run_fmpy,
}


@pytest.mark.parametrize("suffix", PRINTED)
@pytest.mark.parametrize("name", ["gp", "smooth", "mlp", "serial"])
def test_an_export_gives_what_predict_gives(name, suffix, monkeypatch):
    monkeypatch.setattr(excel, "run_file", lambda *_: None)  # LibreOffice need not start twice
    monkeypatch.setattr(excel, "READY_ROWS", 16)
    (model, order), path = fit_named_model(name), Path(f"model{suffix}").resolve()
    assert "distilled" not in export(model, path, exact=True)
    rows = make_test_rows()[order]
    expected = model.predict(rows)[list(RESULTS)].astype(float)
    assert 0 < expected["in_domain"].sum() < 14 and expected["prediction"].isna().any()
    tolerance = 1e-5 if name == "mlp" else 1e-9
    np.testing.assert_allclose(RUNNERS[suffix](path, rows), expected, rtol=tolerance)


def test_inputs_keep_the_order_of_the_features():
    assert fit_named_model("gp")[1] == ["a", "math", ODD_NAME]


def test_results_filled_down_without_their_hidden_columns_say_so(monkeypatch):
    office = require_tool("soffice", "libreoffice")
    monkeypatch.setattr(excel, "READY_ROWS", 4)
    exported = build_export_model(fit_named_model("smooth")[0])
    excel.write_file(exported, Path("model.xlsx"))
    stored = pd.read_excel("model.xlsx", engine="calamine")["prediction"][:3]
    np.testing.assert_allclose(stored, exported.examples["prediction"])
    book = openpyxl.load_workbook("model.xlsx")
    for cell in book["Model"][3][7:]:
        cell.value = None
    book.save("model.xlsx")
    actual = excel.recalculate_book(office, Path("model.xlsx"))["prediction"][:3]
    assert actual.tolist() == [pytest.approx(stored[0]), excel.UNFILLED, pytest.approx(stored[2])]


@pytest.mark.parametrize("suffix", [".py", ".c"])
def test_a_file_that_disagrees_with_predict_is_not_written(suffix, monkeypatch):
    def build_wrong_model(model, exact):
        exported = build_export_model(model)
        exported.results["upper"] = exported.results["lower"]
        return exported

    monkeypatch.setattr(deployed, "build_export_model", build_wrong_model)
    with pytest.raises(InputError, match="exported upper differs from predict"):
        export(fit_named_model("gp")[0], Path(f"model{suffix}"))
    assert not list(Path().iterdir())


def test_without_its_tool_an_export_says_that_it_was_not_run(monkeypatch):
    model = fit_named_model("smooth")[0]
    monkeypatch.setenv("PATH", "")
    assert "not run, because gfortran is not installed" in export(model, Path("model.f"))


def test_a_python_mechanism_becomes_the_last_input():
    frame = make_curved_table(40)
    model = fit_model(frame, function=lambda a: 2 * a + 5).model
    assert "in this order: a, b, mechanism" in export(model, Path("model.py"), exact=True)
    actual = runpy.run_path("model.py")["predict"](
        **frame[["a", "b"]], mechanism=2 * frame["a"] + 5
    )
    np.testing.assert_allclose(actual, model.predict(frame)["prediction"], rtol=1e-9)


@pytest.mark.parametrize("name", ["gp", "mlp"])
def test_casadi_finds_the_slopes_that_derivatives_gives(name):
    casadi, model = pytest.importorskip("casadi"), fit_named_model(name)[0]
    export(model, Path("model.py"), exact=True)
    x = casadi.SX.sym("x", 2)
    y = runpy.run_path("model.py")["predict"](a=x[0], math_="Up", math=casadi, **{ODD_NAME: x[1]})
    slopes = casadi.Function("slopes", [x], [casadi.jacobian(y, x)])
    rows = make_test_rows()[4:8].assign(math="Up")
    actual = [slopes(row).full()[0] for row in rows[["a", ODD_NAME]].to_numpy()]
    np.testing.assert_allclose(
        actual, model.derivatives(rows), rtol=1e-4 if name == "mlp" else 1e-8
    )


def test_pyomo_evaluates_each_shared_subexpression_once(monkeypatch):
    pyo = pytest.importorskip("pyomo.environ")
    from pyomo.core.expr.numeric_expr import UnaryFunctionExpression

    export(fit_named_model("smooth")[0], Path("model.py"))
    predict, problem = runpy.run_path("model.py")["predict"], pyo.ConcreteModel()
    problem.a = pyo.Var(initialize=2.0)
    inputs = {"math_": "Up", ODD_NAME: 1.5}
    problem.cost = pyo.Objective(expr=1 + predict(a=problem.a, math=pyo, **inputs))
    visited, apply_operation = set(), UnaryFunctionExpression._apply_operation

    def apply_once(node, values):
        assert id(node) not in visited
        visited.add(id(node))
        return apply_operation(node, values)

    monkeypatch.setattr(UnaryFunctionExpression, "_apply_operation", apply_once)
    for value in (2.0, 2.7):
        problem.a.value = value
        visited.clear()
        assert pyo.value(problem.cost) == pytest.approx(1 + predict(a=value, **inputs), rel=1e-8)
        assert visited
    problem.write("problem.nl")  # a solver still receives the whole expression
    assert "\no44" in Path("problem.nl").read_text()  # exp


@pytest.mark.parametrize(
    ("suffix", "compiler", "ending"), [(".c", "gcc", ""), (".f", "gfortran", "_")]
)
def test_two_named_exports_link_into_one_program(suffix, compiler, ending):
    models = {"inlet": fit_named_model("smooth"), "j_" * 11: fit_named_model("serial")}
    for name, (model, _) in models.items():
        export(model, Path(name + suffix), name, exact=True)
    sources = [name + suffix for name in models]
    command = [require_tool(compiler), *WARNINGS, "-shared", "-fPIC", *sources, "-lm"]
    subprocess.run(command, check=True)
    for name, (model, order) in models.items():
        predict = ctypes.CDLL(str(Path("a.out").resolve()))[f"{name}_predict{ending}"]
        predict.restype, rows = ctypes.c_double, make_test_rows()[order][5:6]
        actual = predict(encode_rows(rows, Path(name + suffix)).ctypes)
        assert actual == pytest.approx(model.predict(rows)["prediction"].item())


@pytest.mark.parametrize(("name", "suffix"), [("2a", ".c"), ("a-b", ".f"), ("a", ".xlsx")])
def test_an_unusable_name_is_refused(name, suffix):
    with pytest.raises(InputError, match=f"name={name}"):
        export(fit_named_model("smooth")[0], Path(f"model{suffix}"), name)


def test_a_workbook_reads_numeric_labels_and_booleans(monkeypatch):
    office = require_tool("soffice", "libreoffice")
    monkeypatch.setattr(excel, "READY_ROWS", 4)
    frame = make_curved_table(60).assign(b=[False, True] * 30, lot=["007", "x1", "x2"] * 20)
    frame["y"] += frame["b"] + (frame["lot"] == "007")
    model = fit_model(
        frame, make_fast_overrides("linear") | {"data.features": ["a", "b", "lot"]}
    ).model
    excel.write_file(build_export_model(model), Path("model.xlsx"))
    book = openpyxl.load_workbook("model.xlsx")
    assert book["Model"].column_dimensions["C"].number_format == "@"
    for row, label in ((2, "007"), (3, 7)):
        for column, value in enumerate([2, True, label], 1):
            book["Model"].cell(row, column).value = value
    book.save("model.xlsx")
    expected = model.predict(pd.DataFrame({"a": [2.0], "b": True, "lot": "007"}))["prediction"]
    actual = excel.recalculate_book(office, Path("model.xlsx"))["prediction"][:2]
    assert actual.tolist() == pytest.approx([expected.item()] * 2)
    assert "ISLOGICAL(B2)" in str([cell.value for cell in book["Model"][2]])  # Excel needs it


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_raises_an_os_error():
    with pytest.raises(OSError, match="No space left"):
        excel.write_file(build_export_model(fit_named_model("smooth")[0]), Path("/dev/full"))
