"""Exports and the report hold no training row, in the user's units or in the model's."""

import re
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit_model, make_curved_table, make_fast_overrides

from hybridml.exporters.formats import PRINTED, export
from hybridml.exporters.languages import excel
from hybridml.model.coupling import Corrector
from hybridml.model.predictors import GaussianProcess
from hybridml.reporting.calculator import build_calculator
from hybridml.reporting.redaction import remove_directories

ROWS = make_curved_table(60)
NUMBER = re.compile(r"\d+\.\d+(?:[eED][+-]?\d+)?")


def read_text(path):
    if not zipfile.is_zipfile(path):
        return path.read_text()
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("binaries")]
        return " ".join(archive.read(name).decode() for name in names)


def count_leaked_rows(text, model):
    """The rows whose every input is among the text's numbers, under any scaling in the model."""
    numbers = np.unique([float(x.replace("D", "e")) for x in NUMBER.findall(text)])
    x = torch.tensor(ROWS[["a", "b"]].to_numpy())
    scalings = [x, model.pipeline.heads[0].guard.domain.to_coordinates(x)]
    for corrector in model.pipeline.modules():
        if isinstance(corrector, Corrector):
            scalings.append(corrector.scale_inputs(x, 2 * x[:, 0] + 5)[:, :2])
            if isinstance(corrector.predictor, GaussianProcess):
                scalings.append(scalings[-1] / corrector.predictor.lengths[:2])
    leaked = np.zeros(len(ROWS), bool)
    for values in (factor * scaled.abs().numpy() for scaled in scalings for factor in (1, 2)):
        leaked |= np.isclose(values[..., None], numbers, rtol=3e-7, atol=0).any(2).all(1)
    return leaked.sum()


@pytest.mark.parametrize("name", ["gp", "equation", "trees"])
def test_no_format_holds_a_training_row(name, monkeypatch):
    monkeypatch.setattr(excel, "run_file", lambda *_: None)
    monkeypatch.setattr(excel, "READY_ROWS", 3)
    model = fit_model(
        ROWS, make_fast_overrides(name) | ({"model.max_numbers": 4} if name == "equation" else {})
    ).model
    for suffix in PRINTED if name == "gp" else [".c"]:
        export(model, path := Path(f"model{suffix}"))
        assert count_leaked_rows(read_text(path), model) == 0
    assert count_leaked_rows(str(build_calculator(model)), model) == 0


def test_the_search_finds_the_rows_of_an_exact_export():
    model = fit_model(ROWS).model
    assert "It holds the inputs of training rows" in export(model, Path("model.c"), exact=True)
    assert count_leaked_rows(Path("model.c").read_text(), model) == len(ROWS)


def test_the_anchors_of_an_older_model_are_summarised():
    model = fit_model(ROWS, make_fast_overrides("linear")).model
    domain = model.pipeline.heads[0].guard.domain
    domain.anchors = domain.to_coordinates(torch.tensor(ROWS[["a", "b"]].to_numpy())).float()
    domain.holds_rows, domain.axis_weights = True, None
    assert "replaced by cluster centres" in export(model, Path("model.c"))
    assert count_leaked_rows(Path("model.c").read_text(), model) == 0
    assert model.pipeline.heads[0].guard.domain.holds_rows


def test_the_printed_error_of_the_refit_holds_on_new_rows():
    model, rows = fit_model(ROWS).model, make_curved_table(500, seed=1)
    summary = export(model, Path("model.py"))
    stated = float(re.search(r"mean absolute error of ([\d.e-]+),", summary)[1])
    expected = model.predict(rows)["prediction"]
    errors = np.abs(runpy.run_path("model.py")["predict"](**rows[["a", "b"]]) - expected)
    assert 0 < errors.mean() < 10 * stated
    assert errors.mean() < 0.1 * np.abs(expected - rows["y"]).mean()


def test_the_report_holds_no_comment_and_no_directory(cli):
    ROWS.assign(comment=[f"confidential remark {i}" for i in range(60)]).to_csv("runs.csv", index=0)
    paths = [f"data.path={Path.cwd() / 'runs.csv'}", f"out={Path.cwd() / 'run'}"]
    settings = ["data=table", "data.target=y", "data.mechanism=2*a+5", "model=linear"]
    assert cli("train", *settings, *paths).code == 0
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "data.path=runs.csv" in page
    assert "confidential" not in page and Path.cwd().name not in page


def test_directories_are_removed_from_paths_alone():
    record = {
        "command": "hybridml train -cd /srv/conf 'data.path=[/a b/x.csv,/c/y.csv]' 'm=a /b/c'",
        "settings": {"data": {"path": ["C:\\plant, north\\x.csv", "sub/y.csv"], "target": "/a/b"}},
    }
    assert remove_directories(record) == {
        "command": "hybridml train -cd conf 'data.path=[x.csv,y.csv]' 'm=a /b/c'",
        "settings": {"data": {"path": ["x.csv", "sub/y.csv"], "target": "/a/b"}},
    }
