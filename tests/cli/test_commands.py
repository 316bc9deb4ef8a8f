"""Single runs, predict and init, through the command line."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, make_curved_table, read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hybridml.config.presets import list_choices, make_settings
from hybridml.evaluation.metrics import METRIC_NAMES
from hybridml.runs.composer import Composer

OUTPUTS = ["mechanism", "correction", "prediction", "lower", "upper", "in_domain", "note"]


def test_a_run_prints_a_short_summary_and_writes_its_files(cli, tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "hybridml.train", "steps=40"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "formula, test" in process.stdout and len(process.stdout.splitlines()) <= 24
    (run,) = (tmp_path / "outputs").iterdir()
    metrics, predictions = read_metrics(run), pd.read_csv(run / "predictions.csv")
    for scores in (
        metrics["hybrid"],
        metrics["mechanism"],
        metrics["validation"],
        *metrics["members"],
    ):
        assert list(scores) == list(METRIC_NAMES)
    assert len(metrics["members"]) == 5 and metrics["rows"]["train"] + len(predictions) == 140
    assert list(predictions)[-7:] == OUTPUTS
    assert (predictions["prediction"] - predictions["omega"]).abs().mean() == pytest.approx(
        metrics["hybrid"]["mae"]
    )

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for tag in ("loss/train", *(f"validation/{name}" for name in METRIC_NAMES)):
        assert len(events.Scalars(tag)) == 20
    assert events.Scalars("validation/mae")[-1].value == pytest.approx(
        metrics["validation"]["mae"], rel=1e-4
    )
    assert events.Scalars("test/mae")[0].value == pytest.approx(metrics["hybrid"]["mae"])
    assert events.Tags()["images"] == ["attention/block_1", "attention/block_2"]
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("w=0", "w=0"),
        ("N=0", "N=0"),
        ("-m N=0 w=4,9", "N=0"),
        ("lr=-1", "lr=-1"),
        ("w=wide", "w=wide"),
        ("w=4,9", "add -m"),
        ("model=resnet", "unknown model 'resnet'"),
        ("stepz=3", "no setting 'stepz'"),
        ("+stepz=3", "no setting 'stepz'"),
        ("data.target=nope", "no column 'nope'"),
        ("data.features=[a,c]", "no column 'c'"),
        ("data.sort_by=y", "not a numeric feature"),
        ("data.mechanism=lee_kessler", "the built-ins are"),
        ("data.mechanism=no_module:f", "cannot import"),
        ("data.path=gone.csv", "no file gone.csv"),
        ("split=group", "needs data.group"),
        ("split=column split.column=a", "not train or test"),
        ("correction=ratio data.mechanism=a-2", "needs positive values"),
        ("trainer.devices=2", "one device"),
        ("model=transformer model.network.heads=5", "heads"),
        ("model=trees model.options.linear_tree=true", "linear_tree"),
        ("model=trees model.method=extra model.options.leaves=3", "leaves"),
        ("out=runs.csv", "is a file"),
        ("--config gone.yaml", "no file"),
        ("--frobnicate", "unrecognized"),
        ("model=auto steps=5", "steps has no effect"),
        ("model=mlp w=9", "w has no effect"),
        ("steps=5 model.training.steps=7", "steps has no effect"),
        ("time_budget=5", "time_budget has no effect"),
        ("model=gp data.sort_by=a", "does not sort"),
        ("model=gp +trainer.max_time=00:00:00:05", "trains no network"),
        ("model.training.momentum=0.5", "has no effect"),
        ("model=gp trainer=gpu", "trains no network"),
        ("model=null", "must be a string"),
        ("data.mechanism=null extrapolation.fade=1", "no mechanism is set"),
        ("split.folds=3", "only split=kfold"),
        ("split=kfold split.test_fraction=0.3", "has no effect"),
        ("validation=none level=0.8", "level has no effect"),
        ("hydra/launcher=basic", "add -m"),
        ("hydra.job.chdir=true", "has no effect"),
        ("hydra.run.dir=here out=there", "give one of them"),
        ("-m hydra.run.dir=here", "has no effect in a sweep"),
        ("-m lr=interval(0.1,1)", "needs hydra/sweeper=optuna"),
        ("-m hydra/sweeper=optuna split.seed=1,2", "different rows"),
        ("-m hydra/sweeper=optuna lr=tag(log,interval(0,1))", "above 0"),
        ("experiment=nope", "unknown experiment 'nope'"),
        pytest.param(
            "trainer.accelerator=gpu",
            "finds 0 GPUs",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_an_invalid_setting_gives_a_one_line_error(cli, on_curved, arguments, cause):
    outcome = cli("train", *on_curved, *arguments.split())
    assert outcome.refused(cause), outcome
    assert not list(Path().glob("outputs/*"))


@pytest.mark.parametrize(
    "arguments", ["train --help", "train w=0", "train model=x", "predict rnu=x", "export"]
)
def test_help_and_argument_errors_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hybridml", *arguments.split()]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "hybridml.config.section" in imports and "torch" not in imports


@pytest.mark.parametrize(
    ("group", "name"), [(g, n) for g in ("model", "data", "split") for n in list_choices(g)]
)
def test_hydra_and_the_estimator_read_the_same_defaults(group, name):
    overrides = {
        "data": "table",
        "data.target": "y",
        "data.group": "g",
        "data.time": "t",
        group: name,
    }
    overrides |= {"split.column": "c"} if name in ("column", "extrapolate") else {}
    composed = Composer().compose_settings([f"{k}={v}" for k, v in overrides.items()])[0]
    assert composed == make_settings(overrides)


def test_help_lists_every_model(cli):
    words = cli("train", "--help").out.replace(",", " ").split()
    assert set(MODELS) <= set(words)


def test_a_repeated_run_is_skipped_rejected_or_overwritten(cli, trained):
    initial_metrics = read_metrics("run")
    Path("run/user.txt").write_text("user")
    assert "Already finished" in cli(*trained).out
    assert cli(*trained, "split.seed=1").refused("overwrite=true")
    make_curved_table(seed=1).to_csv("runs.csv", index=False)
    assert cli(*trained).refused("other settings, data")
    assert cli(*trained, "overwrite=true", "data.target=nope").refused("nope")
    assert read_metrics("run") == initial_metrics
    assert cli(*trained, "overwrite=true").code == 0
    assert read_metrics("run") != initial_metrics and Path("run/user.txt").exists()


def test_editing_a_mechanism_function_invalidates_the_run(cli, on_curved):
    train = ["train", *on_curved, "model=gp", "data.mechanism=edited:f", "out=run"]
    Path("edited.py").write_text("def f(a):\n    return 2 * a\n")
    assert cli(*train).code == 0
    assert (
        cli("predict", "run=run", "input=runs.csv", "output=p.csv", "mechanism=edited:f").code == 0
    )
    Path("edited.py").write_text("def f(a):\n    return 3 * a\n")
    assert cli(*train).refused("other settings")


def test_test_rows_do_not_affect_the_model(cli, on_curved):
    frame = make_curved_table().assign(part=["train", "train", "test"] * 40)
    for name in ("one", "two"):
        frame.to_csv("runs.csv", index=False)
        assert (
            cli(
                "train", *on_curved, "steps=20", "split=column", "split.column=part", f"out={name}"
            ).code
            == 0
        )
        frame.loc[frame["part"] == "test", ["a", "b", "y"]] *= 3
    assert Path("one/model/model.json").read_text() == Path("two/model/model.json").read_text()


def test_twelve_noisy_rows_give_a_negative_verdict(cli, on_curved):
    frame = make_curved_table(12)
    frame.assign(y=2 * frame["a"] + 5 + np.random.default_rng(0).normal(size=12)).to_csv("runs.csv")
    assert "does not clearly beat the formula" in cli("train", *on_curved, "steps=300").out


def test_kfold_none_and_no_validation(cli, on_curved):
    train = ["train", *on_curved, "model=gp"]
    assert "spread over folds" in cli(*train, "split=kfold", "split.folds=3", "out=k").out
    assert pd.read_csv("k/predictions.csv")["a"].tolist() == pd.read_csv("runs.csv")["a"].tolist()
    assert "there is no verdict" in cli(*train, "split=none", "validation=none", "out=n").out
    assert read_metrics("n")["hybrid"]["mae"] is read_metrics("n")["validation"]["mae"] is None


def test_special_headers_several_targets_and_left_out_rows(cli):
    frame = (
        make_curved_table(60)
        .set_axis(["T (°C)", "NO", "ω"], axis=1)
        .assign(**{"../z": lambda f: -f["ω"]})
    )
    frame.loc[4, "NO"] = np.nan
    frame.to_csv("odd.csv", index=False)
    outcome = cli(
        *(
            "train",
            "data=table",
            "data.path=odd.csv",
            "model=gp",
            "out=run",
            "data.target=[ω,../z]",
        ),
        *(
            "data.features=[T (°C),log10(NO)]",
            "data.mechanism=A * max(`T (°C)`, 0)",
            "data.constants.A=1",
        ),
    )
    assert outcome.code == 0 and "row 6: 'NO' is empty" in outcome.out
    assert pd.read_csv("run/ω/left_out.csv")["row"].tolist() == [6]
    constants = [read_metrics(f"run/{name}")["constants"]["A"]["value"] for name in ("ω", "_._z")]
    assert constants[0] == pytest.approx(-constants[1])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_predict_passes_columns_through_in_any_format(cli, trained, suffix):
    Path("new.csv").write_text("id;A;b;note\n007;1,5;2;user\n008;;2;x\n009;9;2;x\n")
    outcome = cli("predict", "run=run", "input=new.csv", f"output=out.{suffix}")
    assert "1 are outside" in outcome.out and "1 rows have no prediction" in outcome.out
    read = {
        "xlsx": partial(pd.read_excel, engine="openpyxl"),
        "csv": pd.read_csv,
        "tsv": pd.read_table,
    }.get(suffix)
    result = read(f"out.{suffix}", dtype={"id": str}) if read else pd.read_parquet("out.parquet")
    assert list(result) == ["id", "A", "b", "note", *OUTPUTS[:-1], "note_hybrid"]
    assert result.loc[0, :"mechanism"].tolist() == ["007", 1.5, 2, "user", 8]
    assert result["prediction"][0] == pytest.approx(9 + np.sin(3), abs=0.03)
    assert cli("predict", "run=run", f"input=out.{suffix}", "output=again.csv").code == 0
    assert cli("predict", "run=run", "input=new.csv", "output=./new.csv").refused("overwrite input")


def test_init_writes_advice_that_train_accepts(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"Sample ID": range(100, 160), "batch": np.arange(60) // 5})
    frame["Date"] = pd.date_range("2024-01-01", periods=60)
    frame["NO"], frame["Re (${x})"] = rng.normal(size=60), 10 ** rng.uniform(2, 6, 60)
    frame["rate: k"] = frame["Re (${x})"] ** 0.6 * np.exp(frame["NO"] / 2)
    frame.loc[3, "NO"] = -9999
    frame.to_excel("lab.xlsx", index=False)
    stdout = cli("init", "table=lab.xlsx", "output=lab.yaml").out
    for hint in (
        'group "batch"',
        'time "Date"',
        '"Sample ID" looks like',
        "log10(",
        '"ratio"',
        "-9999",
    ):
        assert hint in stdout
    assert cli("train", "--config", "lab.yaml", "model=gp", "out=run").code == 0
    assert read_metrics("run")["features"] == ["NO", "log10(`Re (${x})`)"]
    assert cli("init", "table=lab.xlsx", "output=lab.yaml").refused("exists")


def test_predict_takes_the_options_of_the_interval_and_of_the_file(cli, trained):
    Path("new.csv").write_text("a|b\n-|-\n1.5|2\n")
    predict = ["predict", "run=run", "input=new.csv", "delimiter=|", "header=1", "level=0.8"]
    lower = {}
    for name, extra in {
        "both": [],
        "one": ["side=lower"],
        "tolerance": ["confidence=0.99"],
    }.items():
        assert cli(*predict, f"output={name}.csv", *extra).code == 0
        lower[name] = pd.read_csv(f"{name}.csv")["lower"].iloc[-1]
    assert lower["tolerance"] < lower["both"] < lower["one"]
    assert pd.read_csv("one.csv")["upper"].isna().all()
