"""Exported balances and state filters, on fresh runs with gaps, blanks and late results."""

import ctypes
import runpy
import subprocess
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, instantiate_unit
from scipy.integrate import solve_ivp

from hybridml.exporters.compilers import find_tool
from hybridml.exporters.formats import export

EQUATIONS = "dy/dt = u - k * y ^ 2; dz/dt = k * y ^ 2; z(0) = 0; y(+) = y + dose; gas = k * y"
OPTIONS = {"model": "none", "members": 3, "data.time": "t", "data.group": "run", "data.delay": 2}
OPTIONS["data.constants"] = {"k": {"start": 0.1, "low": 0, "per_group": True}}
TARGETS = ["y", "gas"]
NUMBERS = [f"{x}_{y}" for x in TARGETS for y in ("prediction", "lower", "upper")]
RESULTS = ["prediction", "lower", "upper", "in_domain", "mechanism", "note_code"]
OUTPUTS = [f"{x}_{y}" for x in TARGETS for y in RESULTS] + ["z", "k"]
WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
needs_gcc = pytest.mark.skipif(not find_tool("gcc"), reason="gcc is not installed")


def simulate_run(seed, times=tuple(range(11))):
    rng, t = np.random.default_rng(seed), np.array(times, float)
    k, u, y = rng.lognormal(np.log(0.02), 0.2), rng.uniform(0.2, 0.4), [rng.uniform(4, 6)]
    for start, end in pairwise(t):
        state = [y[-1] + (start == 4)]
        y.append(solve_ivp(lambda _, y: u - k * y**2, (start, end), state, rtol=1e-6).y[0, -1])
    noise = rng.normal(1, 0.01, (2, len(t)))
    columns = {"u": u, "dose": 1.0 * (t == 4), "y": y * noise[0], "gas": k * noise[1] * y}
    return pd.DataFrame({"run": f"r{seed}", "t": t} | columns)


@cache
def fit_tracker():
    runs = pd.concat(map(simulate_run, range(10)), ignore_index=True)
    return fit_model(runs, OPTIONS | {"data.mechanism": EQUATIONS, "data.target": TARGETS}).model


@cache
def make_faulty_run():
    """A run with a gap, blanks, an outlier, an excursion and late results, and its outputs."""
    run = simulate_run(20, [0, 1, 1.5, 2, 3, 4, 7, 8, 9, 10, 12, 13])
    run.loc[3, "u"], run.loc[2, "dose"], run.loc[[2, 7], "y"] = np.nan, np.nan, np.nan
    run.loc[4, "gas"], run.loc[9, "u"] = 0.5, 0.8
    run["known_at"] = run["t"] + [0, 7, 1, np.nan, 0.5, 5, np.nan, 1, 3, np.nan, 0, 0]
    return run, fit_tracker().predict(run)


def assert_same_numbers(actual, expected):
    """No measurement corrects the difference of the two solvers in z and k."""
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], rtol=1e-9)
    np.testing.assert_allclose(actual[["z", "k"]], expected[["z", "k"]], rtol=1e-8)


def assert_equals_predict(actual):
    assert_same_numbers(actual, expected := make_faulty_run()[1])
    phrases, all_codes = {2: "outside", 8: "last reading", 512: "aside", 2048: "longer"}, 0
    for target in TARGETS:
        notes, flags = expected[f"{target}_note"], expected[f"{target}_in_domain"]
        codes = sum(code * notes.str.contains(phrase) for code, phrase in phrases.items())
        assert actual[f"{target}_note_code"].tolist() == codes.tolist()
        assert actual[f"{target}_in_domain"].astype(bool).tolist() == flags.tolist()
        all_codes |= np.bitwise_or.reduce(codes)
    assert all_codes == sum(phrases)


@pytest.fixture(scope="module")
def create_stream(tmp_path_factory):
    path = tmp_path_factory.mktemp("tracker") / "tracker.py"
    assert "late results" in export(fit_tracker(), path)
    return runpy.run_path(str(path))["Stream"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Its buffer is full from the eighth row on."""
    path = tmp_path_factory.mktemp("tracker") / "tracker.c"
    summary = export(fit_tracker(), path, name="run")
    size = ctypes.CDLL(str(compile_library(path, "default.so"))).run_state_size()
    assert f"state takes {size:,} bytes" in summary
    return ctypes.CDLL(str(compile_library(path, "small.so", "-DRUN_TRACKED_ROWS=8")))


def compile_library(source, name, *options):
    path = source.with_name(name)
    command = ["gcc", *WARNINGS, *options, "-shared", "-fPIC", "-o", path, source, "-lm"]
    subprocess.run(command, check=True)
    return path


@needs_gcc
def test_the_c_file_has_no_writable_variable_and_no_allocation(library):
    source = Path(library._name).with_name("tracker.c")
    subprocess.run(["gcc", "-c", "-fno-pic", source], check=True)
    symbols = subprocess.check_output(["nm", "-P", "tracker.o"], text=True).splitlines()
    kinds = {name: kind for name, kind, *_ in map(str.split, symbols)}
    assert {*kinds.values()} <= {*"TtrU"} and not {"malloc", "calloc", "alloca"} & {*kinds}


class CStream:
    """Each call works on a copy of the state's bytes."""

    def __init__(self, library):
        self.library, self.state = library, ctypes.create_string_buffer(library.run_state_size())
        library.run_initialize(self.state)

    def predict(self, row):
        self.state = ctypes.create_string_buffer(self.state.raw, len(self.state))
        inputs = np.array([row.get(x, np.nan) for x in fit_tracker().pipeline.inputs.columns])
        outputs, time = np.empty(len(OUTPUTS)), ctypes.c_double(row["t"])
        assert self.library.run_step(self.state, time, inputs.ctypes, outputs.ctypes) == 0
        return dict(zip(OUTPUTS, outputs, strict=True))

    def measure(self, value, time, group, target, known_at=np.nan):
        sample = map(ctypes.c_double, (value, time, known_at))
        return self.library.run_measure_target(self.state, TARGETS.index(target), *sample)


def replay_late_start(stream):
    """The start value comes after two rows, and the other samples lie between rows."""
    row, outputs = {"run": "new", "u": 0.3}, []
    samples = {1: (5.0, 0, "y"), 3: (4.6, 2.5, "y"), 4: (0.09, 2.25, "gas"), 9: (4.2, 9.5, "y")}
    for time in range(13):
        outputs.append(stream.predict(row | {"t": time}))
        if sample := samples.get(time):
            assert not stream.measure(*sample[:2], "new", sample[2])
    return pd.DataFrame(outputs)


def test_the_python_file_equals_predict_across_restarts(create_stream):
    stream, outputs = create_stream(), []
    for row in make_faulty_run()[0].to_dict("records"):
        outputs.append(stream.predict(row | {"gas": None}))
        stream.measure(row["gas"], row["t"], row["run"], "gas", row["known_at"])
        stream.save("state")
        stream = create_stream("state")
    assert_equals_predict(pd.DataFrame(outputs))
    for arguments, cause in [
        ((1.0, 13, "r20"), "should be one of y, gas"),
        ((1.0, 0, "r20", "y"), "already has"),
        ((1.0, 20, "r20", "y"), "no recent row"),
        ((1.0, 0, "other", "y"), "no recent row"),
    ]:
        with pytest.raises(ValueError, match=cause):
            stream.measure(*arguments)


@needs_gcc
def test_the_c_file_equals_predict_from_copies_of_its_state(library):
    stream, outputs = CStream(library), []
    for row in make_faulty_run()[0].to_dict("records"):
        outputs.append(stream.predict(row))
        statuses = [stream.measure(row[x], row["t"], None, x, row["known_at"]) for x in TARGETS]
        assert statuses == [2 if row["t"] == 0 else 4 * np.isnan(row["y"]), 0]
    assert_equals_predict(pd.DataFrame(outputs))


@needs_gcc
def test_a_late_start_and_samples_between_rows_give_the_stream(library, create_stream):
    expected = replay_late_start(fit_tracker().stream())
    assert expected["y_prediction"].notna().tolist() == [False] * 2 + [True] * 11
    for stream in (create_stream(), CStream(library)):
        assert_same_numbers(replay_late_start(stream), expected)


@needs_gcc
def test_a_full_buffer_reports_the_measurement_that_it_drops(library):
    stream, row = CStream(library), {"u": 0.3, "y": 5.0}
    codes = [stream.predict(row | {"t": time})["y_note_code"] for time in range(2)]
    assert stream.measure(4.8, 1, None, "y", known_at=50) == 0
    codes += [stream.predict(row | {"t": time})["y_note_code"] for time in range(2, 10)]
    assert codes == [0] * 9 + [8192]
    assert stream.measure(4.8, 1.5, None, "y") == 1


@needs_gcc
def test_the_unit_equals_predict_in_fmpy_from_a_serialized_state():
    export(fit_tracker(), Path("tracker.fmu"))
    unit, references = instantiate_unit("tracker.fmu")
    names = [references[name.removesuffix("_prediction")] for name in OUTPUTS]
    run, outputs = make_faulty_run()[0], []
    unit.setReal([references["y_start"]], [run["y"][0]])
    unit.exitInitializationMode()
    for row, span in zip(run.to_dict("records"), np.diff(run["t"], append=14), strict=True):
        content = unit.serializeFMUstate(unit.getFMUstate())
        unit.reset()
        unit.setFMUstate(unit.deSerializeFMUstate(content))
        values = {name: row[name] for name in ("u", "dose")}
        for target in TARGETS:
            values |= {f"{target}_measurement": row[target], f"{target}_known_at": row["known_at"]}
        unit.setReal([references[name] for name in values], list(values.values()))
        outputs.append(unit.getReal(names))
        unit.doStep(row["t"], span)
    unit.freeInstance()
    assert_equals_predict(pd.DataFrame(outputs, None, OUTPUTS))


def test_a_formula_with_a_constant_for_each_group_equals_predict():
    def simulate_lines(seeds):
        runs = pd.concat(map(simulate_run, seeds), ignore_index=True)
        return pd.DataFrame({"run": runs["run"], "t": runs["t"], "a": runs["y"], "y": runs["gas"]})

    model = fit_model(simulate_lines(range(10)), OPTIONS | {"data.mechanism": "k * a"}).model
    export(model, Path("tracker.py"))
    rows, stream = simulate_lines([20, 21]), runpy.run_path("tracker.py")["Stream"]()
    actual = pd.DataFrame(map(stream.predict, rows.to_dict("records")))
    columns = [*RESULTS[:3], "k"]
    np.testing.assert_allclose(actual[columns], model.predict(rows)[columns], rtol=1e-9)
    assert actual["k"].nunique() > 10


def test_balances_with_a_category_and_a_lag_equal_predict():
    runs = pd.concat(map(simulate_run, range(4)), ignore_index=True).drop(columns=["gas", "dose"])
    runs = runs.assign(u=runs["u"] + runs["t"] / 50, grade=np.where(runs.index < 22, "a", "b"))
    options = {"model": "learn", "steps": 5, "members": 2, "always_correct": True}
    options |= {"data.time": "t", "data.group": "run"}
    model = fit_model(
        runs, options | {"data.mechanism": "dy/dt = lag(u, 1) - learn(grade) * y"}
    ).model
    export(model, Path("balances.py"))
    rows = runs[:6].assign(grade=["a", "a", None, "b", "new", "a"])
    actual = map(runpy.run_path("balances.py")["Stream"]().predict, rows.to_dict("records"))
    np.testing.assert_allclose(
        pd.DataFrame(actual)[RESULTS[:3]], model.predict(rows)[RESULTS[:3]], 1e-7
    )
