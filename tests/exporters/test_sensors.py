"""Exported soft sensors, on fresh rows with gaps, blanks and late results, against `predict`."""

import ctypes
import runpy
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import instantiate_unit
from plants import NUMBERS, add_dates, fit_sensor, make_plant

from hybridml import InputError
from hybridml.exporters import sensors
from hybridml.exporters.compilers import find_tool
from hybridml.exporters.formats import export
from hybridml.exporters.languages import translator

GRADE = "grade */ ω"
WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
START = pd.Timestamp("2024-01-01")
needs_gcc = pytest.mark.skipif(not find_tool("gcc"), reason="gcc is not installed")


def make_log(row_count, seed):
    frame = add_dates(make_plant(row_count, seed, lab_interval=2))
    frame[GRADE] = np.where(frame["a"] > 0, "high", "low")
    return frame.assign(state=np.where(frame.index // 10 == 5, "off", "on"), load=3.0)


@cache
def fit_model():
    where = 'state == "on" and load > 2'
    options = {"data.delay": "40min", "data.features": ["a", "b", GRADE], "data.where": where}
    return fit_sensor(make_log(700, 0), options | {"data.missing_values": [-999]})


@cache
def make_faulty_log():
    """Rows that have every note but that of a missing interval, and their outputs."""
    log = make_log(240, 1).drop([*range(70, 75), *range(76, 81), 90, 93])
    log.loc[[20, 21, *range(100, 108)], "a"] = np.nan
    log.loc[[30, 33], "b"], log.loc[110:150, "b"] = (-999, 9), 0.25
    log.loc[[36, 38], GRADE], log.loc[44, "y"], log.loc[165:215, "y"] = ("new", None), 40, np.nan
    delays = pd.to_timedelta(10 * np.random.default_rng(0).integers(1, 12, len(log)), "min")
    log["known_at"] = (log["t"] + delays).where(log.index % 6 > 0)
    return log, fit_model().predict(log)


def assert_equals_predict(actual):
    expected = make_faulty_log()[1].reset_index(drop=True)
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], rtol=1e-9)
    assert actual["in_domain"].astype(bool).tolist() == expected["in_domain"].tolist()
    phrases = {4: "data.where", 8: "last reading", 16: "is short", 32: "apart", 64: "frozen"}
    phrases |= {
        2: "outside|unseen|far from|agree",
        128: "no measurement",
        256: "is old",
        512: "aside",
    }
    codes = expected["prediction"].isna() + sum(
        code * expected["note"].str.contains(phrase) for code, phrase in phrases.items()
    )
    assert actual["note_code"].tolist() == codes.tolist()
    assert np.bitwise_or.reduce(codes) == 1023


def encode_log():
    """Each row's inputs in C's order, and its time, measurement and report time."""
    log = make_faulty_log()[0]
    grades = log[GRADE].map({"high": 0, "low": 1, "new": -1})
    inputs = np.column_stack([log["a"], log["b"], grades, log["load"], log["state"] == "on"])
    times, known_at = ((log[x] - pd.Timestamp(0)).dt.total_seconds() for x in ("t", "known_at"))
    return zip(np.ascontiguousarray(inputs), times, log["y"], known_at, strict=True)


def test_the_python_file_equals_predict_across_a_restart():
    assert "late results" in export(fit_model(), Path("sensor.py"))
    create_stream, outputs = runpy.run_path("sensor.py")["Stream"], []
    stream = create_stream()
    for index, row in enumerate(make_faulty_log()[0].to_dict("records")):
        if index == 120:
            stream.save("state")
            stream = create_stream("state")
        outputs.append(stream.predict(row | ({"y": None} if index % 4 else {})))
        if index % 4 and np.isfinite(row["y"]):
            stream.measure(row["y"], time=str(row["t"]), known_at=row["known_at"])
    assert_equals_predict(pd.DataFrame(outputs))
    for call, cause in [
        (lambda: stream.predict(row | {"t": START}), "older than the last"),
        (lambda: stream.predict({"t": row["t"]}), "lacks the column 'a'"),
        (lambda: stream.measure(9.0, time="2023-01-01"), "no recent row"),
        (lambda: stream.measure(9.0, time=START), "already has"),
        (lambda: stream.measure(np.nan, time=START), "finite number"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@needs_gcc
def test_the_c_file_equals_predict_from_a_copy_of_its_state():
    summary = export(fit_model(), Path("sensor.c"), name="top")
    subprocess.run(
        ["gcc", *WARNINGS, "-shared", "-fPIC", "-o", "s.so", "sensor.c", "-lm"], check=True
    )
    library, real = ctypes.CDLL(str(Path("s.so").resolve())), ctypes.c_double
    assert f"state takes {library.top_state_size():,} bytes" in summary
    state, outputs = ctypes.create_string_buffer(library.top_state_size()), []
    assert library.top_measure(state, real(1), real(0), real(0)) == 5  # not initialized
    library.top_initialize(state)
    for inputs, time, value, known_at in encode_log():
        state = ctypes.create_string_buffer(state.raw, len(state))
        outputs.append(np.empty(6))
        assert library.top_step(state, real(time), inputs.ctypes, outputs[-1].ctypes) == 0
        status = library.top_measure(state, real(value), real(time), real(known_at))
        assert status == (4 if np.isnan(value) else 0)
    assert_equals_predict(pd.DataFrame(outputs, None, [*NUMBERS, "in_domain", "_", "note_code"]))
    before = state.raw
    assert library.top_step(state, real(time - 1), inputs.ctypes, outputs[-1].ctypes) == 4
    assert state.raw == before

    subprocess.run(["gcc", "-c", "-fno-pic", "sensor.c"], check=True)
    symbols = subprocess.check_output(["nm", "-P", "sensor.o"], text=True).splitlines()
    kinds = {name: kind for name, kind, *_ in map(str.split, symbols)}
    assert {*kinds.values()} <= {*"TtrU"}  # no writable variable
    assert not {"malloc", "calloc", "alloca"} & {*kinds}


@needs_gcc
def test_the_unit_equals_predict_in_fmpy_from_a_serialized_state():
    export(fit_model(), Path("sensor.fmu"))
    unit, references = instantiate_unit("sensor.fmu")
    names, outputs = [*NUMBERS, "in_domain", "note_code"], []
    unit.exitInitializationMode()
    for index, (inputs, time, value, known_at) in enumerate(encode_log()):
        if index == 120:
            content = unit.serializeFMUstate(unit.getFMUstate())
            unit.reset()
            unit.setFMUstate(unit.deSerializeFMUstate(content))
        unit.setReal(range(len(inputs)), inputs)
        unit.setReal([references["measurement"], references["known_at"]], [value, known_at])
        unit.doStep(time, 600)
        outputs.append(unit.getReal([references[name] for name in names]))
    unit.freeInstance()
    assert_equals_predict(pd.DataFrame(outputs, None, names))


def test_only_an_exact_export_recognises_the_training_measurements():
    model = fit_model()
    keys = model.pipeline.heads[0].feedback.training_keys.numpy()
    for exact in (False, True):
        exported = sensors.build_export_model(model, exact)
        assert exported.sensor.steps["feedback"].parameters.training_keys.size == exact * len(keys)
        assert any("Share it only" in notice for notice in exported.notices) == exact


@needs_gcc
def test_a_file_that_disagrees_with_predict_is_not_written(monkeypatch):
    monkeypatch.setitem(translator.MATH_NAMES, "np.exp", "sin")
    with pytest.raises(InputError, match="differs from predict's"):
        export(fit_model(), Path("sensor.c"))
    assert not Path("sensor.c").exists()


@pytest.mark.parametrize("suffix", [".xlsx", ".f", ".onnx"])
def test_a_format_without_state_is_refused(suffix):
    with pytest.raises(InputError, match=r"holds no history; export .* \.py, \.c or \.fmu"):
        export(fit_model(), Path(f"sensor{suffix}"))
