"""The built-in data, the benchmark tables, and the scores that they must reach."""

import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import chemicals
import numpy as np
import pandas as pd
import pytest
from helpers import BENCHMARKS, needs_benchmarks, read_metrics

from hybridml.data import datasets
from hybridml.errors import InputError


def test_fluids_use_lee_kesler_as_chemicals_does(cli):
    assert cli("train", "model=gp", "split=kfold", "split.folds=2", "out=run").code == 0
    rows = pd.read_csv("run/predictions.csv")
    assert len(rows) == 140
    np.testing.assert_allclose(
        rows["mechanism"], list(map(chemicals.LK_omega, rows["Tb"], rows["Tc"], rows["Pc"]))
    )


def test_a_download_is_checked_cached_and_explained_when_offline(monkeypatch):
    monkeypatch.setenv("HYBRIDML_DATA", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("data.txt").write_bytes(b"published")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/data.txt"
        with pytest.raises(InputError, match="could not download"):
            datasets.Download(address, "0" * 64).fetch()
        download = datasets.Download(address, hashlib.sha256(b"published").hexdigest())
        assert download.fetch().read_bytes() == b"published"
        server.shutdown()
    download.fetch().unlink()
    with pytest.raises(InputError, match=r"save it as cache/data\.txt"):
        download.fetch()


@needs_benchmarks
def test_the_papers_lee_kesler_row_and_half_its_error(cli):
    assert cli("train", "data=paper", "out=run").code == 0
    metrics = read_metrics("run")
    digits = {"mae": 4, "rmse": 4, "are": 2, "err_lt_1pct": 0, "err_gt_5pct": 0}
    assert [round(metrics["mechanism"][k], n) for k, n in digits.items()] == [
        0.0781,
        0.1534,
        5.35,
        17,
        17,
    ]
    assert metrics["hybrid"]["mae"] <= 0.0042 and metrics["hybrid"]["mir"] >= 88
    assert metrics["rows"]["left_out"] == 0


@needs_benchmarks
@pytest.mark.parametrize("data", [["data=energy", "data.target=cooling"], ["data=turbine"]])
def test_dinn_works_with_no_mechanism(cli, data):
    assert "beats a constant" in cli("train", *data, "model=dinn", "steps=200").out


@needs_benchmarks
@pytest.mark.parametrize(
    "name", ["petroleum", "fluids", "heating", "concrete", "pipe", "power_plant", "gas_turbine"]
)
def test_every_panel_table_trains(cli, name):
    task = json.loads((BENCHMARKS / "tasks.json").read_text())[name]
    task["path"], task["features"] = (
        BENCHMARKS / "panel" / task.pop("file"),
        f"[{','.join(task['features'])}]",
    )
    overrides = [f"data.{key}={value}" for key, value in task.items() if value]
    assert (
        cli("train", "data=table", *overrides, "split.column=split", "steps=20", "out=run").code
        == 0
    )
    peers = pd.read_csv(BENCHMARKS / "peers.csv", index_col="task")
    assert (read_metrics("run")["mechanism"]["mae"] or np.nan) == pytest.approx(
        peers["mechanism"][name], rel=1e-3, nan_ok=True
    )
    assert read_metrics("run")["rows"]["left_out"] == 0


@needs_benchmarks
def test_concrete_trains_from_its_formula_split_by_mix(cli):
    formula = "96 / 7 ** (water / (cement + slag + fly_ash)) * age_days / (4 + 0.85 * age_days)"
    table = [
        "data=table",
        f"data.path={BENCHMARKS / 'panel/concrete.csv'}",
        "data.target=strength_MPa",
    ]
    assert (
        cli(
            "train",
            *table,
            f"data.mechanism={formula}",
            "data.group=mix_id",
            "steps=300",
            "out=run",
        ).code
        == 0
    )
    rows, metrics = pd.read_csv("run/predictions.csv"), read_metrics("run")
    np.testing.assert_allclose(rows["mechanism"], rows["strength_abrams_aci"], rtol=1e-8)
    assert metrics["split"] == "group" and metrics["verdict"]["better"]
