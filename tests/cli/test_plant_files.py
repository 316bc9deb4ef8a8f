"""`init`, `train` and `predict` on several files, tag records and a lab's file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

TRAIN = ["train", "--config", "job.yaml", "model=linear", "out=run", "logger=none"]
PREDICT = ["predict", "run=run", "output=out.csv"]


@pytest.fixture
def log():
    """A log in which y = 2a - b on every row."""
    a, b = np.random.default_rng(0).normal(10, 1, (2, 300)).round(3)
    times = pd.date_range("2026-01-20", periods=300, freq="10min")
    return pd.DataFrame({"time": times, "a": a, "b": b, "y": (2 * a - b).round(3)})


def make_lab(log):
    return pd.DataFrame({"time": log["time"] + pd.Timedelta("4min"), "y": log["y"]})[::4]


def run_init(cli, *arguments):
    outcome = cli("init", "output=job.yaml", *arguments)
    assert outcome.code == 0, outcome.err
    return yaml.safe_load(Path("job.yaml").read_text())["data"]


def test_daily_files_with_a_lab_file(cli, log):
    log[:160].drop(columns="y").to_csv("day1.csv", index=False)
    log[150:].drop(columns="y").to_csv("day2.csv", index=False)
    lab = make_lab(log).rename(columns={"time": "taken"})
    lab.assign(reported=lab["taken"] + pd.Timedelta("1h")).to_csv("lab.csv", index=False)
    data = run_init(cli, "table=day*.csv", "measurements=lab.csv")
    assert (data["target"], data["time"], data["features"]) == ("y", "time", ["a", "b"])
    assert (data["measurements"]["time"], data["measurements"]["known_at"]) == ("taken", "reported")
    assert cli(*TRAIN).code == 0

    files = ["input=[day1.csv,day2.csv]", "measurements=lab.csv"]
    assert "On 75 rows with a measurement" in cli(*PREDICT, *files).out
    expected = pd.concat([log[:160], log[150:]])["y"]
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected, rtol=0.01)
    for name in ("day2.csv", "lab.csv"):
        assert cli(*PREDICT, *files, f"output={name}", "overwrite=true").refused("overwrite input")
    lab[1:].assign(reported="").to_csv("lab.csv", index=False)
    assert cli(*TRAIN).refused("other settings, data")


def test_tag_records_train_and_either_form_predicts(cli, log):
    records = pd.concat([log.melt("time", ["a", "b"]), make_lab(log).melt("time")])
    records.rename(columns={"variable": "Tag"}).to_csv("long.csv", index=False)
    log[["time", "a", "b"]].to_csv("wide.csv", index=False)
    data = run_init(cli, "table=long.csv")
    assert (data["pivot"], data["target"]) == ({"names": "Tag", "values": "value"}, "y")
    assert cli(*TRAIN).code == 0
    for name in ("long.csv", "wide.csv"):
        assert cli(*PREDICT, f"input={name}", "overwrite=true").code == 0
        np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"].dropna(), log["y"], 0.01)


def test_predict_returns_the_lab_rows_as_they_were(cli, log):
    mixed = pd.concat([log.drop(columns="y"), make_lab(log)]).sort_values("time")
    mixed.to_csv("mixed.csv", index=False)
    assert run_init(cli, "table=mixed.csv")["time"] == "time"
    assert cli(*TRAIN).code == 0
    assert "On 75 rows with a measurement" in cli(*PREDICT, "input=mixed.csv").out
    result = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(result[list(mixed)], pd.read_csv("mixed.csv"))
    assert result["prediction"].isna().tolist() == mixed["y"].notna().tolist()
    assert result["note"][1].startswith("this lab result")
