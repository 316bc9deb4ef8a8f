"""A design limit's stated assumption, its section in the report, and the formula's limit."""

from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, make_curved_table, read_metrics

import hybridml
from hybridml.errors import InputError
from hybridml.evaluation.limits import compute_formula_limit
from hybridml.model.percentages import format_coverage
from hybridml.model.stages.batch import IntervalOptions

LIMIT = {"side": "lower", "level": 0.95, "confidence": 0.95}
TRAINING = {"data.group": "g", "model": "linear"}


def make_grouped_table(group_count):
    return make_curved_table(5 * group_count).assign(g=np.arange(5 * group_count) % group_count)


def save_and_load(model, directory):
    model.save(directory)
    return hybridml.load(directory)


def test_normal_offsets_are_assumed_only_if_stated(tmp_path):
    frame = make_grouped_table(25)
    plain = fit_model(frame, TRAINING).model
    stated = fit_model(frame, TRAINING | LIMIT | {"group_offsets": "normal"}).model
    expected = stated.predict(frame)["lower"]
    assert plain.predict(frame, **LIMIT, group_offsets="normal")["lower"].notna().all()
    assert save_and_load(stated, tmp_path / "a").predict(frame)["lower"].equals(expected)
    for model in (
        plain,
        save_and_load(plain, tmp_path / "b"),
        stated.with_options(group_offsets="any"),
    ):
        with pytest.raises(InputError, match="59 independent groups, and there are 25"):
            model.predict(frame, **LIMIT)


def test_the_report_and_the_terminal_state_the_claim_and_the_misses_by_group(cli):
    frame = make_grouped_table(34)
    frame["part"] = np.where(frame["g"] < 30, "train", "test")
    frame.loc[frame["g"] == 33, "y"] -= 3
    frame.assign(g=frame["g"].map("<lab {}>".format)).to_csv("runs.csv", index=False)
    settings = (
        {"data": "table"}
        | TRAINING
        | LIMIT
        | {"group_offsets": "normal", "split.column": "part", "out": "run"}
    )
    settings |= {"data.path": "runs.csv", "data.target": "y", "data.mechanism": "2*a+5"}
    outcome = cli("train", *(f"{key}={value}" for key, value in settings.items()))
    assert outcome.code == 0, outcome.err
    page = Path("run/report.html").read_text(encoding="utf-8")
    section = page.split("<h2>The 95/95 limit</h2>")[1].split("<h2>")[0]
    for text in (outcome.out, section):
        for phrase in ("95/95 limit needs", "bootstrap", "group_offsets=normal", "in 30 groups"):
            assert phrase in text
        assert "Misses: 5 of 20 test rows, in 1 of 4 groups." in text
    assert "<td>&lt;lab 33&gt;</td><td>5</td><td>5</td>" in section and "lab 32" not in section
    assert read_metrics("run")["limit"]["claim"] == "95/95"

    predict = ("predict", "run=run", "input=runs.csv", "output=new.csv")
    assert "59 independent groups" in cli(*predict, "group_offsets=any").err
    assert cli(*predict).code == 0


@pytest.mark.parametrize(("side", "index"), [("lower", 1), ("upper", -2)])
def test_the_formulas_limit_has_the_same_confidence(side, index):
    errors = np.linspace(0.5, 1.5, 93)  # Wilks' 95/95 limit of 93 rows is the second most extreme
    interval, new = IntervalOptions(**LIMIT | {"side": side}, group_offsets="any"), np.array([10.0])
    formula = np.full(93, 2.0)
    factor = compute_formula_limit(interval, formula * errors, formula, None, new)
    offset = compute_formula_limit(interval, errors - formula, -formula, None, new)
    assert [*factor, *offset] == pytest.approx([10 * errors[index], 10 + errors[index]])


@pytest.mark.parametrize(
    ("share", "expected"),
    [(1, "100%"), (0.904, "90%"), (1 - 37 / 9000, "99.6%"), (0.99996, "99.996%")],
)
def test_a_coverage_with_misses_is_never_100_percent(share, expected):
    assert format_coverage(share) == expected
