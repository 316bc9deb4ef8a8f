import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit_model, make_curved_table
from torch import Tensor, nn

import hybridml
from hybridml.model import storage
from hybridml.parts import Part


@pytest.fixture
def model_directory():
    fit_model(make_curved_table(30)).model.save("model")
    return Path("model")


@pytest.mark.parametrize("name", ["model.json", "tensors.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b"[]",
        lambda b: b.replace(b"1", b"3"),
        None,
    ],
    ids=["truncated", "empty", "replaced", "altered", "missing"],
)
def test_damage_gets_a_clear_error(model_directory, name, damage):
    path = model_directory / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(hybridml.InputError, match="damaged or incomplete"):
        hybridml.load(model_directory)


def test_a_newer_format_asks_for_an_upgrade(model_directory):
    description = json.loads((model_directory / "model.json").read_text())
    (model_directory / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(hybridml.InputError, match="upgrade"):
        hybridml.load(model_directory)


def test_loading_never_imports_the_function_that_the_file_names():
    Path("my_physics.py").write_text("def line(a):\n    return 2 * a + 5\n")
    model = fit_model(make_curved_table(30), {"data.mechanism": "my_physics:line"}).model
    model.save("model")
    function = sys.modules.pop("my_physics").line
    with pytest.raises(hybridml.InputError, match="pass mechanism=my_physics:line"):
        hybridml.load("model")
    assert "my_physics" not in sys.modules
    pd.testing.assert_frame_equal(
        hybridml.load("model", mechanism=function).predict(make_curved_table()),
        model.predict(make_curved_table()),
    )


def test_a_fresh_process_predicts_from_the_model_directory_without_training_libraries():
    model = fit_model(make_curved_table(), {"model": "rpcate", "steps": 10}).model
    model.save("model")
    make_curved_table(seed=1).to_csv("new.csv", index=False)
    command = [sys.executable, "-X", "importtime", "-m", "hybridml.predict"]
    process = subprocess.run(
        [*command, "run=model", "input=new.csv", "output=out.csv"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"lightning", "torchmetrics", "matplotlib", "sklearn", "numba", "hydra"}
    np.testing.assert_allclose(
        pd.read_csv("out.csv")["prediction"], model.predict(make_curved_table(seed=1))["prediction"]
    )


def test_a_part_is_known_by_its_tag_and_keeps_its_parameters(monkeypatch):
    monkeypatch.setattr(Part, "by_tag", dict(Part.by_tag))

    class Before(Part, tag="example"):
        weight: Tensor

    storage.save_parts(Before(nn.Parameter(torch.ones(2))), Path("part"))
    del Part.by_tag["example"]

    class Renamed(Part, tag="example"):
        weight: Tensor
        added_later: int = 7

    part = storage.load_parts(Path("part"), None)
    assert (type(part), part.added_later) == (Renamed, 7)
    assert [parameter.tolist() for parameter in part.parameters()] == [[1, 1]]


def test_saving_never_replaces_another_librarys_model():
    Path("model.json").write_text('{"learner": "mine"}')
    with pytest.raises(hybridml.InputError, match="not a hybridml model"):
        fit_model(make_curved_table(30)).model.save(".")
    assert Path("model.json").read_text() == '{"learner": "mine"}'
