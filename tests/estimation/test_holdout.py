"""A run's scores and verdict, and the behaviour of its saved model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table, read_metrics

import hybridml

TRAIN = ["train", "data=table", "data.path=runs.csv", "data.target=y", "model=gp", "out=run"]


@pytest.fixture
def run_training(cli):
    def train(frame, *overrides, mechanism="2*a+5"):
        frame.to_csv("runs.csv", index=False)
        outcome = cli(*TRAIN, f"data.mechanism={mechanism}", *overrides)
        assert outcome.code == 0, outcome.err
        return read_metrics("run"), outcome.out

    return train


def make_presplit_table(rows):
    return make_curved_table(rows).assign(part=np.where(np.arange(rows) % 5, "train", "test"))


def is_green():
    return 'class="verdict good"' in Path("run/report.html").read_text(encoding="utf-8")


def test_only_a_sentinel_excludes_a_test_row(run_training):
    frame = make_presplit_table(200)
    frame.loc[0, "y"] += 400
    frame.loc[5, "y"] = -9999
    metrics, _ = run_training(frame, "split.column=part")
    assert metrics["rows"]["test"] == 39
    assert metrics["hybrid"]["mae"] == pytest.approx(400 / 39, abs=0.03)
    assert pd.read_csv("run/left_out.csv")["row"].tolist() == [7]


def test_a_target_that_spans_decades_gets_a_ratio_by_default(run_training):
    frame = make_curved_table(150).assign(
        y=lambda f: 10 ** (4 * f["a"]) * (1 + 0.2 * np.sin(3 * f["b"]))
    )
    metrics, stdout = run_training(frame, mechanism="10^(4*a)")
    assert "correction=ratio was chosen" in stdout
    assert metrics["hybrid"]["are"] < 1 < 10 < metrics["mechanism"]["are"]
    assert not fit_model(make_curved_table()).targets[0].task.ratio


def test_rows_invalid_for_a_ratio_are_listed_but_a_zero_test_target_is_scored(run_training):
    frame = make_presplit_table(100).assign(m=lambda f: 2 * f["a"] + 5)
    frame.loc[[0, 1], "m"], frame.loc[[2, 5], "y"] = -0.5, 0
    metrics, _ = run_training(
        frame, "split.column=part", "correction=ratio", "data.keep_suspects=true", mechanism="m"
    )
    assert pd.read_csv("run/left_out.csv")["row"].tolist() == [2, 3, 4]
    assert (metrics["rows"]["train"], metrics["rows"]["test"]) == (78, 19)


def test_rows_are_validated_at_the_fitted_constants(run_training):
    frame = make_curved_table(60).assign(y=lambda f: 3 * (f["a"] - 0.8) ** 1.5)
    constants = ["data.constants.c=1", "data.constants.h=1.5"]
    metrics, _ = run_training(frame, *constants, mechanism="c*(a-h)^1.5")
    assert metrics["rows"]["left_out"] == 0
    assert metrics["constants"]["h"]["value"] == pytest.approx(0.8)


def test_the_saved_model_follows_the_verdict_and_the_scores_stay_the_learners(run_training):
    frame = make_curved_table(100)
    frame["y"] = 2 * frame["a"] + 5 + np.random.default_rng(0).normal(size=100)
    metrics, stdout = run_training(frame)
    assert "Use the formula alone" in stdout and not is_green()
    predictions = pd.read_csv("run/predictions.csv")
    assert not predictions["correction"].any()
    assert predictions["y"].between(predictions["lower"], predictions["upper"]).mean() >= 0.8
    forced = hybridml.load("run").predict(predictions[["a", "b"]], always_correct=True)
    assert (forced["prediction"] - predictions["y"]).abs().mean() == pytest.approx(
        metrics["hybrid"]["mae"]
    )
    assert metrics["hybrid"]["mae"] != metrics["mechanism"]["mae"]
    assert fit_model(frame, {"always_correct": True}).model.predict(frame)["correction"].all()


@pytest.mark.parametrize(
    ("refit", "expected"), [(lambda m: 1.3 * m, "times 1.3"), (lambda m: m - 2, "minus 2")]
)
def test_a_gain_that_a_factor_or_offset_explains_is_reported(run_training, refit, expected):
    frame = make_curved_table(200)
    frame["y"] = refit(2 * frame["a"] + 5) + np.random.default_rng(3).normal(0, 0.002, 200)
    metrics, stdout = run_training(frame)
    assert metrics["verdict"]["better"] and not is_green()
    assert f"One number gives all of that gain: the formula {expected}" in stdout
    for part in ("refit", "refit_validation"):
        assert metrics[part]["mae"] == pytest.approx(0.002 * (2 / np.pi) ** 0.5, rel=0.25)


def test_a_real_gain_with_sound_intervals_is_green(run_training):
    metrics, stdout = run_training(make_curved_table(200))
    assert metrics["verdict"]["beats_refit"] and "One number" not in stdout and is_green()


def test_one_badly_covered_group_and_a_one_sided_miss_are_named(run_training):
    frame = make_curved_table(600, noise=0.05).assign(lot=[f"L{i // 20}" for i in range(600)])
    frame["part"] = np.where(frame.index < 300, "train", "test")
    frame.loc[frame["lot"] == "L20", "y"] -= 0.4
    frame.loc[frame["part"] == "test", "y"] -= 0.02
    metrics, stdout = run_training(frame, "split.column=part", "data.group=lot")
    for text in (stdout, Path("run/report.html").read_text("utf-8").replace("&#39;", "'")):
        assert "come from 15 groups. The worst is 'L20', with 100% of its 20 rows outside" in text
        assert "a bias: the predictions are too high" in text
    assert metrics["verdict"]["better"] and not is_green()


def test_targets_below_a_detection_limit_are_mentioned_in_the_verdict(run_training):
    frame = make_curved_table(100)
    frame["y"] = frame["y"].astype(object).where(frame["y"] > 9, "<9")
    assert "That biases the fit" in run_training(frame)[0]["verdict"]["text"]


def test_a_lower_limit_leaves_the_other_end_empty_and_reports_both_margins(run_training):
    metrics, stdout = run_training(
        make_curved_table(300), "side=lower", "level=0.95", "confidence=0.95"
    )
    predictions = pd.read_csv("run/predictions.csv")
    assert (
        predictions["upper"].isna().all()
        and (predictions["y"] > predictions["lower"]).mean() >= 0.93
    )
    assert metrics["margins"]["hybrid"]["median"] < metrics["margins"]["formula"]["median"] / 3
    assert "median margin" in stdout


def test_the_verdict_gives_its_gain_in_the_targets_unit(run_training):
    metrics, _ = run_training(make_curved_table(60).rename(columns={"y": "y (kW)"}))
    assert metrics["verdict"]["text"].endswith(" kW (95%).")
