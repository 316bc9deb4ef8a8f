"""A run replaces only its recorded files, and detects when it is up to date."""

import json
import shutil
from pathlib import Path

import pytest

from hybridml.config.presets import make_settings
from hybridml.config.settings import CONF, PACKAGE
from hybridml.runs import job
from hybridml.runs.directories import list_recorded_files

USER_FILES = [Path("run/model/notes.txt"), Path("run/tensorboard/notes.txt")]


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_overwriting_preserves_user_files_and_removes_the_old_run(cli, trained):
    for path in USER_FILES:
        path.write_text("user text")
    events = set(Path("run/tensorboard").glob("events*"))
    assert cli(*trained, "overwrite=true", "members=2").code == 0
    assert [path.read_text() for path in USER_FILES] == ["user text"] * 2
    assert events and not any(path.exists() for path in events)


def test_completing_a_run_preserves_user_files_and_edits(cli, trained):
    USER_FILES[0].write_text("user text")
    shutil.rmtree("run/tensorboard")
    assert cli(*trained).code == 0
    assert USER_FILES[0].read_text() == "user text" and Path("run/tensorboard").is_dir()

    shutil.rmtree("run/tensorboard")
    Path("run/predictions.csv").write_text("annotated")
    assert cli(*trained).refused("predictions.csv was edited")


@pytest.mark.parametrize("name", ["predictions.csv", "left_out.csv"])
def test_an_input_is_never_replaced(cli, trained, name):
    shutil.copy("runs.csv", f"run/{name}")
    before = read_files("run")
    assert cli(*trained, f"data.path=run/{name}", "overwrite=true").refused("replace the input")
    assert read_files("run") == before


@pytest.mark.parametrize("name", ["report.html", "job.json", "model/model.json"])
def test_a_file_that_no_record_lists_is_never_replaced(cli, on_curved, name):
    Path("model").mkdir()
    Path(name).write_text('{"user text": 1}')
    assert cli("train", *on_curved, "out=.", "overwrite=true").refused(name)
    assert Path(name).read_text() == '{"user text": 1}'


def test_a_record_cannot_list_a_file_outside_its_directory(trained):
    expected, record = (
        list_recorded_files(Path("run")),
        json.loads(Path("run/job.json").read_text()),
    )
    record["files"] = [*record["files"], "../runs.csv", str(Path("runs.csv").resolve())]
    Path("run/job.json").write_text(json.dumps(record))
    assert list_recorded_files(Path("run")) == expected


def test_a_failed_move_restores_the_old_run(cli, trained, monkeypatch):
    replace, before = Path.replace, read_files("run")

    def replace_unless_locked(path, target):
        if path == Path("run/predictions.csv"):
            raise PermissionError(13, "The file is being used by another process", str(path))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert cli(*trained, "overwrite=true", "members=2").refused("predictions.csv")
    assert read_files("run") == before


@pytest.mark.parametrize(
    ("directory", "file", "changed"),
    [("CONF", "model/mlp.yaml", [False, True]), ("PACKAGE", "learners/gp.py", [True, True])],
)
def test_the_hash_covers_the_code_and_the_auto_candidates(monkeypatch, directory, file, changed):
    def compute_hashes(copy):
        monkeypatch.setattr(job, directory, copy)
        settings = [make_settings({"data": "fluids", "model": name}) for name in ("gp", "auto")]
        return [job.Job.from_settings(each, "")[0].hash for each in settings]

    original = {"CONF": CONF, "PACKAGE": PACKAGE}[directory]
    for copy in ("moved", "edited"):
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns("__pycache__"))
    with Path("edited", file).open("a") as edited:
        edited.write("steps: 7\n")
    before, moved, after = map(
        compute_hashes, [original, Path("moved").resolve(), Path("edited").resolve()]
    )
    assert moved == before and [a != b for a, b in zip(before, after, strict=True)] == changed
