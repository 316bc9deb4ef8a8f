from pathlib import Path

import numpy as np
import pandas as pd
from helpers import read_metrics
from plants import NUMBERS, make_plant

from hybridml import load
from hybridml.data.plant.example import simulate_plant
from hybridml.tables import reading


def test_the_built_in_plant_from_training_to_a_replay(cli, monkeypatch):
    trained = cli("train", "data=plant", "model=linear", "out=run")
    assert "beats its best simple baseline" in trained.out
    page = Path("run/report.html").read_text()
    assert "<td>feed</td><td>6 rows (1 h)</td><td>none</td>" in page
    assert "<td>reflux</td><td>3 rows (30 min)</td><td>5 rows (50 min)</td>" in page
    assert all(f"{what} against time" in page for what in ("predicted", "bias", "flagged share"))
    assert cli("report", "run=run").code == 0
    assert Path("run/report.html").read_text() == page
    assert read_metrics("run")["hybrid"]["are"] < 2.5  # the lab's own noise is 1.2%

    frame = simulate_plant()
    expected = load("run").predict(frame)[NUMBERS]
    monkeypatch.setattr(reading, "CHUNK_ROWS", 1_000)
    for name, rows in (("sorted", frame), ("reversed", frame[::-1])):
        rows.to_csv(f"{name}.csv", index=False)
        replayed = cli("predict", "run=run", f"input={name}.csv", f"output={name}-out.csv")
        actual = pd.read_csv(f"{name}-out.csv")[NUMBERS]
        np.testing.assert_allclose(actual, expected.loc[rows.index], rtol=1e-8, equal_nan=False)
        assert "at training" in replayed.out
        assert "Retrain" not in replayed.out  # though one lab value is ten times too large

    assert cli("export", "run=run", "output=m.onnx").refused("history")


def test_predict_says_to_retrain_a_static_model_whose_plant_has_moved(cli):
    frame = make_plant(400, drift=0)
    frame.to_csv("old.csv", index=False)
    frame.assign(y=frame["y"] + 2).to_csv("new.csv", index=False)
    table = ["data=table", "data.path=old.csv", "data.target=y", "data.features=[a,b]"]
    cli("train", *table, "data.time=t", "model=linear", "out=run")
    assert "Nothing here" in cli("predict", "run=run", "input=old.csv", "output=a.csv").out
    advice = cli("predict", "run=run", "input=new.csv", "output=b.csv").out
    assert "Retrain" in advice
    assert "too low" in advice
