"""Models and stream states that released versions saved must keep giving the same numbers.

The archives in tests/saved/ represent users' files: never regenerate them. Version 0.1.0 wrote
format_1*.zip, and commit 49960da (version 0.2.0) wrote format_2.zip. The latter has every network
architecture and every `Part` tag that a model of that commit can contain. A directory in it holds:

- model.json and tensors.safetensors;
- input.csv, with rows inside and outside the domain, blank cells and gaps in time;
- expected.csv and expected_with_options.csv, the output columns of `predict`;
- optionally derivatives.csv;
- optionally stream*/, with a state saved mid-stream and the subsequent calls with their results.

stream_format_4.zip holds a state filter and its stream's state, from commit d1756f0.

These tests use only the public API. They compare whether a note is empty, and not its text.
"""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import saved_code

import hybridml
from hybridml.exporters.formats import export

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
LOAD_ARGUMENTS = {
    "function": {"mechanism": saved_code.line},
    "frame_function": {"mechanism": saved_code.of_frame},
    "own_network": {"network": saved_code.Small},
    "custom_network": {"network": saved_code.Small},
}
PREDICT_OPTIONS = {"level": 0.8, "side": "lower", "always_correct": True}


def list_directories(archive, file_name):
    """The directories of the archive that contain `file_name`."""
    with ZipFile(SAVED_DIRECTORY / f"{archive}.zip") as file:
        paths = [Path(name) for name in file.namelist()]
    return sorted(f"{archive}/{path.parent}" for path in paths if path.name == file_name)


FORMAT_1_MODELS = [
    *list_directories("format_1", "model.json"),
    *list_directories("format_1_features", "model.json"),
]
FORMAT_2_MODELS = list_directories("format_2", "model.json")
DERIVATIVE_MODELS = list_directories("format_2", "derivatives.csv")
STREAMS = list_directories("format_2", "state.safetensors")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for archive in SAVED_DIRECTORY.glob("*.zip"):
        shutil.unpack_archive(archive, directory / archive.stem)
    return directory


def load_original_and_resaved(directory):
    arguments = LOAD_ARGUMENTS.get(directory.name, {})
    model = hybridml.load(directory, **arguments)
    model.save("resaved")
    return model, hybridml.load("resaved", **arguments)


def assert_same_outputs(actual, expected, tolerance=1e-5):
    """Compare the columns of `expected`. The default tolerance allows for float32 networks."""

    def mask_notes(frame):
        notes = frame.filter(regex="(^|_)note$")
        return frame.assign(**{name: notes[name].notna() & notes[name].ne("") for name in notes})

    pd.testing.assert_frame_equal(
        mask_notes(actual[expected.columns]),
        mask_notes(expected),
        check_dtype=False,
        rtol=1e-5,
        atol=tolerance,
    )


def assert_same_apart_from_fixes(actual, expected, model):
    """Models with state differ from format 2 in two respects, both of which were faults.

    A run whose first row has no measurement now gets predictions. Rows that are outside the domain,
    including those after an extrapolation in balances, get a note and no narrower interval.
    """
    if model.pipeline.history is None:
        assert_same_outputs(actual, expected)
        return
    was_predicted = expected.filter(regex="prediction$").notna().all(axis=1)
    is_run_predicted = was_predicted | (not model.pipeline.timeline.continuous)
    actual, expected = actual[expected.columns][is_run_predicted], expected[is_run_predicted]
    notes = actual.filter(regex="(^|_)note$").iloc[:, 0]
    is_outside = ~actual.filter(regex="in_domain$").all(axis=1) | notes.str.contains("extrapolat")
    assert_same_outputs(actual[~is_outside], expected[~is_outside])
    unchanged = expected.drop(
        columns=expected.filter(regex="(lower|upper|in_domain|note)$").columns
    )
    assert_same_outputs(actual, unchanged)
    for suffix, sign in (("lower", 1), ("upper", -1), ("in_domain", 1)):
        columns = expected.filter(regex=f"{suffix}$").columns
        assert not (sign * (actual[columns].astype(float) - expected[columns]) > 1e-4).any(
            axis=None
        )


def test_the_archives_are_complete():
    counts = [
        len(names) for names in (FORMAT_1_MODELS, FORMAT_2_MODELS, DERIVATIVE_MODELS, STREAMS)
    ]
    assert counts == [34, 64, 22, 7]


@pytest.mark.parametrize("name", FORMAT_1_MODELS)
def test_format_1_predictions_are_unchanged(root, name):
    expected = pd.read_csv(root / name / "expected.csv")
    inputs = expected.loc[:, :"mechanism"].iloc[:, :-1]
    for model in load_original_and_resaved(root / name):
        assert_same_outputs(model.predict(inputs), expected, tolerance=1e-4)


def test_a_format_1_model_requires_retraining_for_a_one_sided_limit(root):
    model = hybridml.load(root / "format_1_features" / "bounds")
    with pytest.raises(hybridml.InputError, match="train it again"):
        model.predict(pd.DataFrame({"a": [2.0], "b": [2.0]}), side="lower")


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_predictions_are_unchanged(root, name):
    inputs = pd.read_csv(root / name / "input.csv")
    for model in load_original_and_resaved(root / name):
        for file_name, options in (("expected", {}), ("expected_with_options", PREDICT_OPTIONS)):
            expected = pd.read_csv(root / name / f"{file_name}.csv")
            assert_same_apart_from_fixes(model.predict(inputs, **options), expected, model)


@pytest.mark.parametrize("name", DERIVATIVE_MODELS)
def test_format_2_derivatives_are_unchanged(root, name):
    inputs = pd.read_csv(root / name / "input.csv")
    expected = pd.read_csv(root / name / "derivatives.csv", skip_blank_lines=False)
    for model in load_original_and_resaved(root / name):
        actual = model.derivatives(inputs)
        if model.pipeline.physics.mechanism.has_states:  # see assert_same_apart_from_fixes
            actual = actual.where(expected.notna())
        assert_same_outputs(actual, expected, tolerance=1e-4)


@pytest.mark.parametrize("name", STREAMS)
def test_a_format_2_stream_resumes_with_unchanged_predictions(root, name):
    directory = root / name
    calls = json.loads((directory / "calls.json").read_text())
    expected = pd.DataFrame([call["expected"] for call in calls if "predict" in call])
    for model in load_original_and_resaved(directory.parent):
        sensor = model.without_feedback() if name.endswith("without_feedback") else model
        sensor.stream(directory / "state.safetensors").save("resaved.safetensors")
        for state_path in (directory / "state.safetensors", "resaved.safetensors"):
            stream, outputs = sensor.stream(state_path), []
            for call in calls:
                if "predict" in call:
                    outputs.append(stream.predict(call["predict"]))
                else:
                    stream.measure(**call["measure"])
            assert_same_apart_from_fixes(pd.DataFrame(outputs), expected, sensor)


def test_a_state_filter_in_stream_format_4_resumes_with_unchanged_predictions(root):
    directory = root / "stream_format_4" / "state_filter"
    calls = json.loads((directory / "calls.json").read_text())
    stream = hybridml.load(directory / "model").stream(directory / "state.safetensors")
    actual = pd.DataFrame([stream.predict(call["predict"]) for call in calls])
    expected = pd.DataFrame([call["expected"] for call in calls])
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["sensor_lags.py", "balances.fmu"])
def test_a_format_2_model_with_state_exports(root, name, monkeypatch):
    monkeypatch.setattr("hybridml.exporters.compilers.find_spec", lambda _name: None)  # no ziglang
    summary = export(hybridml.load(root / "format_2" / Path(name).stem), Path(name))
    assert "it differs from" in summary or "was not run" in summary
