"""Units of balances, simulated by FMPy, against closed forms and SciPy."""

import ctypes
import os
import signal
import subprocess
import threading
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit_model
from scipy.integrate import solve_ivp

from hybridml import HybridRegressor
from hybridml.errors import InputError
from hybridml.exporters import compilers, trackers
from hybridml.exporters.fmi import unit
from hybridml.exporters.formats import export
from hybridml.physics.mechanisms.balances import Balances
from hybridml.tables.table import Table

fmpy = pytest.importorskip("fmpy")
validate_fmu = pytest.importorskip("fmpy.validation").validate_fmu
pytestmark = pytest.mark.skipif(not compilers.find_tool("gcc"), reason="gcc is not installed")

EQUATIONS = "r = k * c^2 * exp(learn(c)); dc/dt = u * exp(-t / 9) - r; dp/dt = r; p(0) = 0"
WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]


def simulate_batch(name, start, feed):
    def compute_rate(t, c):
        return feed * np.exp(-t / 9) - c**2 / (1 + c)

    t = np.linspace(0, 4, 9)
    c = solve_ivp(compute_rate, (0, 4), [start], t_eval=t, rtol=1e-8).y[0]
    return pd.DataFrame({"run": name, "t (h)": t, "u": feed, "c": c})


@cache
def fit_batches():
    runs = pd.concat([simulate_batch(f"run {k}", 0.5 + k / 2, 0.2 + k % 3 / 2) for k in range(4)])
    options = {"data.time": "t", "data.group": "run", "data.constants": {"k": 1}, "members": 2}
    estimator = HybridRegressor(mechanism=EQUATIONS, options=options | {"always_correct": True})
    return estimator.fit(runs.drop(columns="c"), runs["c"]).model_


def describe_system(rates, starts, prefix=None):
    """A fitted model whose equations are replaced. Its target is the first state."""
    lines = [f"d{name}/dt = {rate}" for name, rate in rates.items()]
    lines += [f"{name}(0) = {start}" for name, start in zip(rates, starts, strict=True)]
    table, model = Table.from_frame(pd.DataFrame({"t": [0], "y": [0]})), fit_decay()
    balances = Balances.from_table(table, "\n".join(lines), ["y"], "t", {})
    examples = torch.ones(1, len(balances.system.states) + len(balances.bindings)).double()
    physics = replace(model.pipeline.physics, mechanism=balances, examples=examples, duration=10)
    model = replace(model, pipeline=replace(model.pipeline, physics=physics))
    return replace(trackers.build_export_model(model), prefix=prefix)


@cache
def fit_decay():
    t = np.tile(np.arange(6.0), 3)
    frame = pd.DataFrame({"run": np.repeat([*"abc"], 6), "t": t, "y": np.sin(t) - t})
    options = {"data.time": "t", "data.group": "run", "data.mechanism": "dy/dt = -1; y(0) = 0"}
    return fit_model(frame, options | {"model": "none", "members": 2}).model


def simulate_system(rates, starts, **options):
    unit.write_file(describe_system(rates, starts), Path("model.fmu").resolve())
    return fmpy.simulate_fmu("model.fmu", **{"stop_time": 10, "output_interval": 10} | options)


def test_fmpy_simulates_a_new_recipe_as_predict_does():
    model = fit_batches()
    assert "Starts: c_start" in export(model, Path("model.fmu"))
    assert validate_fmu("model.fmu") == []
    description = fmpy.read_model_description("model.fmu")
    (time,) = (x for x in description.modelVariables if x.causality == "independent")
    (hour,) = (x for x in description.unitDefinitions if x.name == time.unit == "h")
    assert (hour.baseUnit.s, hour.baseUnit.factor) == (1, 3600)

    expected = model.predict(simulate_batch("new", 1.3, 0.6))
    starts = {"c_start": 1.3, "u": 0.6}
    actual = fmpy.simulate_fmu("model.fmu", stop_time=4, output_interval=0.5, start_values=starts)
    columns = {"c": "prediction", "r": "r", "p": "p", "c_lower": "lower", "c_upper": "upper"}
    for output, column in columns.items():
        np.testing.assert_allclose(actual[output], expected[column], rtol=1e-6)

    # The feed takes c above its training range, and the flag stays down after c has returned.
    run = simulate_batch("new", 1.3, 0.6).assign(u=[0.6, 0.6, 5, *[0.2] * 6])
    signals = np.rec.fromarrays(
        [run["t (h)"].repeat(2)[1:], run["u"].repeat(2)[:-1]], names="time,u"
    )
    actual = fmpy.simulate_fmu(
        "model.fmu", stop_time=4, output_interval=0.5, start_values=starts, input=signals
    )
    expected = model.predict(run)
    assert (
        actual["c_in_domain"].tolist() == expected["in_domain"].tolist() == [True] * 3 + [False] * 6
    )
    np.testing.assert_allclose(actual["c_upper"][4:], expected["upper"][4:], rtol=1e-5)
    with pytest.raises(InputError, match="holds no history"):
        export(model, Path("model.xlsx"))


@pytest.mark.parametrize(
    ("rate", "start", "expected"),
    [
        ("where(t > 4.2 and t < 4.21, 100, 0)", 0, 1),
        ("where((t - 4.31)^2 <= 1e-6, 500, 0)", 0, 1),
        ("max(0, 1 - 1000 * abs(t - 4.31))", 0, 1e-3),
        ("where(sin(3 * t) > 0.9999, 1, 0)", 0, 10 * np.arccos(0.9999) / 3),
        ("-sqrt(y)", 4, 0),
        ("-y^0.7", 1, 0),
        ("where(t > 6, 1, 0) * (1 + sqrt(y)) - sqrt(y)", 4, 4),  # empties, and then refills
        ("where(y < 2, 3, 0) - y", 0, 2),  # slides along the switch
        ("where(y > 0, -1, 0)", 3, 0),
        ("-1e9 * (y - cos(t)) - sin(t)", 2, np.cos(10)),
    ],
)
def test_one_communication_step_gives_the_closed_form(rate, start, expected):
    actual = simulate_system({"y": rate}, [start])["y"][-1]
    assert actual == pytest.approx(expected, rel=5e-5, abs=1e-9)


def fit_equations(equations):
    runs = pd.concat([simulate_batch(f"run {k}", 1 + k, 0.5) for k in range(3)])
    options = {"data.time": "t", "data.group": "run", "data.constants": {"k": 1}, "members": 2}
    estimator = HybridRegressor(mechanism=equations, options=options)
    return estimator.fit(runs.drop(columns="c"), runs["c"]).model_


def test_an_implicit_equation_keeps_its_switch():
    dose = "where(t > 2.1 and t < 2.11, 100, 0)"
    model = fit_equations(f"guess(r) = c; 0 = r + r^3 - k * c - {dose}; dc/dt = u - r")
    export(model, Path("model.fmu"))
    starts = {"c_start": 1.3, "u": 0.6}
    actual = fmpy.simulate_fmu("model.fmu", stop_time=4, output_interval=4, start_values=starts)
    expected = model.predict(simulate_batch("new", 1.3, 0.6))["prediction"]
    assert actual["c"][-1] == pytest.approx(expected.iloc[-1], rel=1e-5)


def test_onnx_refuses_events():
    with pytest.raises(InputError, match=r"cannot hold an X\(\+\) line"):
        export(fit_equations("dc/dt = -k * c; c(+) = c + u"), Path("model.onnx"))


def test_robertsons_stiff_kinetics_agree_with_scipy():
    def compute_rates(_t, y):
        fast, slow = 3e7 * y[1] ** 2, 0.04 * y[0] - 1e4 * y[1] * y[2]
        return [-slow, slow - fast, fast]

    rates = {"y": "1e4*b*c - 0.04*y", "b": "0.04*y - 1e4*b*c - 3e7*b^2", "c": "3e7*b^2"}
    actual = simulate_system(rates, [1, 0, 0], stop_time=1e5, output_interval=1e5)[-1]
    expected = solve_ivp(compute_rates, (0, 1e5), [1, 0, 0], "LSODA", rtol=1e-10, atol=1e-16)
    np.testing.assert_allclose([actual[name] for name in "ybc"], expected.y[:, -1], rtol=1e-5)


@pytest.mark.parametrize("rate", ["y^2", "1e9 * cos(1e9 * t)"])
def test_a_step_that_cannot_be_solved_ends_with_a_logged_error(rate):
    messages = []
    with pytest.raises(Exception, match="fmi2DoStep"):
        simulate_system({"y": rate}, [1], logger=lambda *arguments: messages.append(arguments[-1]))
    assert b"not finite, or needs too many steps" in messages[-1]


def test_ctrl_c_interrupts_a_foreign_call(monkeypatch, request):
    # A shell's background job ignores SIGINT, and this process may be one.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    model, path = describe_system({"y": "-y"}, [1]), Path("model.fmu").resolve()
    unit.write_file(model, path)
    reader, writer = os.pipe()
    returned = threading.Event()

    def block_in_c(*_arguments):
        os.kill(os.getpid(), signal.SIGINT)
        ctypes.CDLL(None).read(reader, ctypes.create_string_buffer(1), 1)
        returned.set()

    monkeypatch.setattr(unit, "_simulate", block_in_c)
    with pytest.raises(KeyboardInterrupt):
        unit.run_file(model, path)
    assert not returned.is_set()
    os.write(writer, b"x")


def test_the_sources_of_two_units_link_into_one_program():
    for name in ("first", "second"):
        unit.write_file(describe_system({"y": "-y"}, [1], name), Path(f"{name}.fmu").resolve())
        assert fmpy.read_model_description(f"{name}.fmu").coSimulation.modelIdentifier == name
    subprocess.run(["gcc", *WARNINGS, "-shared", "-fPIC", "first.c", "second.c", "-lm"], check=True)
    library = ctypes.CDLL(str(Path("a.out").resolve()))
    assert library.first_fmi2DoStep and library.second_fmi2DoStep
    # The definitions must also match the declarations in the standard's header.
    headers = next(Path(fmpy.__file__).parent.rglob("fmi2Functions.h")).parent
    subprocess.run(["gcc", *WARNINGS, "-I", headers, "-fsyntax-only", "first.c"], check=True)


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [
        ("linux", "x86_64", "linux64"),
        ("win32", "AMD64", "win64"),
        ("darwin", "arm64", "aarch64-darwin"),
        ("linux", "aarch64", "aarch64-linux"),
        ("win32", "ARM64", "aarch64-windows"),
    ],
)
def test_only_x86_binaries_go_in_the_x86_directories(system, machine, expected, monkeypatch):
    monkeypatch.setattr("sys.platform", system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert unit.get_platform_directory() == expected


def test_without_a_compiler_export_says_that_there_is_no_binary(monkeypatch):
    model = fit_batches()
    monkeypatch.setenv("PATH", "")
    assert "holds no binary" in export(model, Path("model.fmu"))


@pytest.mark.parametrize(("compiler", "flag"), [("cl", "/LD"), ("clang", "-shared")])
def test_windows_compilers_get_their_own_flags(compiler, flag, monkeypatch):
    commands = []
    monkeypatch.setattr("sys.platform", "win32")
    monkeypatch.setattr("shutil.which", lambda name: f"{name}.exe" if name == compiler else None)
    monkeypatch.setattr(compilers, "run_tool", lambda command, _: commands.append(command))
    compilers.build_library(compilers.find_c_compiler(), Path("model.c"), Path("model.dll"))
    assert flag in commands[0] and not {"-fPIC", "-lm"} & set(commands[0])


def test_ziglang_adds_a_win64_binary(monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setattr(compilers, "find_spec", lambda _name: True)
    unit.write_file(describe_system({"y": "-y"}, [1]), Path("model.fmu").resolve())
    binary = zipfile.ZipFile("model.fmu").read("binaries/win64/hybridml_model.dll")
    assert binary.startswith(b"MZ") and b"\0fmi2DoStep\0" in binary
