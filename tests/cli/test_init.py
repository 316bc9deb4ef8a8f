"""`hybridml init`: its advice, and that whatever it writes will train."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import make_curved_table, read_metrics
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

ROWS = np.arange(40)
RANDOM = np.random.default_rng(0).random(40)
HOURS = pd.Series(pd.date_range("2024-01-30", periods=40, freq="5h"))
EDGE_CASE_COLUMNS = {
    r"\${oc.env:HOME}": RANDOM,
    "${": RANDOM**2 - 1,
    "???": np.cos(40 * RANDOM),
    "NO": np.where(ROWS % 9, RANDOM, -9999),
    "lambda": 10 ** (5 * RANDOM),
    "Re `x` # \x7f": 10 ** (4 - 4 * RANDOM),
    "Date": HOURS.dt.strftime("%d/%m/%y"),
    "Time": HOURS.dt.strftime("%H.%M.%S"),
    "Year": np.where(ROWS % 2, 2001 + ROWS, np.nan),
    "batch": [f"B{i // 4}" if i % 13 else "" for i in ROWS],
    "lot": ROWS // 20,
    "split": np.where(ROWS % 4, "train", "test"),
    "set": np.where(ROWS % 4, "train", ""),
    "fill": [f"{i % 10}\n%" for i in ROWS],
    "Remarks": np.where(ROWS % 11, "", "leak"),
    "on": RANDOM > 0.5,
    "constant": 0 * ROWS,
    "spare": [""] * 40,
    "b ": RANDOM,
}


def run_init(cli, frame, *options):
    frame.to_csv("t.csv", index=False)
    outcome = cli("init", "table=t.csv", "overwrite=true", *options)
    assert (outcome.code, outcome.err) == (0, "")
    return yaml.safe_load(Path("t.yaml").read_text(encoding="utf-8"))["data"], outcome.out


def run_train(cli):
    shutil.rmtree("run", ignore_errors=True)
    outcome = cli("train", "--config", "t.yaml", "model=linear", "out=run", "logger=none")
    assert (outcome.code, outcome.err) == (0, "")
    return read_metrics("run")


@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sets(st.sampled_from(list(EDGE_CASE_COLUMNS)), min_size=2).map(sorted),
    st.sampled_from([8, 40]),
)
@example(list(EDGE_CASE_COLUMNS), 40)
def test_whatever_init_writes_trains(cli, headers, rows):
    frame = pd.DataFrame({header: EDGE_CASE_COLUMNS[header] for header in headers}).join(
        make_curved_table(40, seed=3)
    )
    data, _ = run_init(cli, frame.head(rows))
    assert len(run_train(cli)["features"]) >= len(data["features"]) > 0


def test_a_header_is_text(cli):
    headers = list(EDGE_CASE_COLUMNS)[:3]
    run_init(
        cli,
        pd.DataFrame(EDGE_CASE_COLUMNS)[headers].join(make_curved_table(40)),
        f"mechanism=`{headers[0]}` + a",
    )
    assert run_train(cli)["features"] == [*headers, "a", "b"]


def test_each_unused_column_is_listed_with_its_reason(cli):
    frame = make_curved_table(40).assign(
        Number=ROWS, Remarks=EDGE_CASE_COLUMNS["Remarks"], copy=lambda f: f["y"]
    )
    frame = frame.assign(miss=frame["y"] - 2 * frame["a"], sd=RANDOM, **{"sd ": RANDOM})
    data, advice = run_init(cli, frame, "target=y", "mechanism=2*a")
    assert data["features"] == ["a", "b"]
    for line in (
        '"Number" looks like an identifier, since it counts the rows',
        '"Remarks" has no value in 36 of 40 rows',
        '"copy" is a copy of the target',
        '"miss" is the target\'s difference from the mechanism',
        '"sd" is the name of 2 columns',
    ):
        assert f"not used: {line}" in advice


@pytest.mark.parametrize("label", [lambda i: i + 1, "H-{:02}".format])
def test_a_column_that_labels_replicates_becomes_the_group(cli, label):
    frame = make_curved_table(20).loc[np.arange(100) // 5].assign(heat=lambda f: f.index.map(label))
    frame[["a", "b", "y"]] += np.random.default_rng(0).normal(0, 0.003, (100, 3))
    data, _ = run_init(cli, frame, "target=y")
    assert (data["group"], data["features"]) == ("heat", ["a", "b"])
    data, _ = run_init(
        cli, make_curved_table(100).assign(heat=frame["heat"].to_numpy()), "target=y"
    )
    assert "group" not in data and data["features"] == ["a", "b", "heat"]


def test_a_recurring_code_is_pointed_out(cli):
    data, advice = run_init(
        cli, make_curved_table(40).assign(b=lambda f: f["b"].mask(ROWS % 5 == 0, -200))
    )
    assert data["missing_values"] == [-200] and '"b" is -200 in 8 rows' in advice


def test_the_reading_options_reach_the_config(cli):
    Path("t.csv").write_text("x:z:w\n" + make_curved_table(40).to_csv(index=False, sep=":"))
    assert cli("init", "table=t.csv", "header=2", "delimiter=:").code == 0
    assert run_train(cli)["features"] == ["a", "b"]


def test_a_condition_with_a_label_passes_through_the_command_line(cli):
    run_init(
        cli, make_curved_table(40).assign(state=np.where(ROWS % 4, "running", "idle")), "target=y"
    )
    condition = 'state == "running" and a > 0'
    outcome = cli("train", "--config", "t.yaml", f"data.where={condition}", "--cfg", "job")
    assert yaml.safe_load(outcome.out)["data"]["where"] == condition
