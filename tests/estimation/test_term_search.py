"""`auto`'s search for the wrong term."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, get_out_of_fold, make_dataset, make_fast_overrides, read_metrics

import hybridml
from hybridml.estimation.fit import fit
from hybridml.estimation.term_search.factors import EquationEditor, LearnedFactor
from hybridml.estimation.wrong_term import TermSearch
from hybridml.physics.expressions.parsing import parse_statements
from hybridml.physics.expressions.text import format_statement
from hybridml.physics.expressions.tree import Name

AUTO = make_fast_overrides("auto") | {"always_correct": False}
AUTO["model.candidates"] |= {"small_trees": None, "small_mlp": None}
FILTER = AUTO | {
    "data.mechanism": "cake = alpha * load; medium = R; 10 / (cake + medium)",
    "data.constants": {"alpha": 1, "R": 1},
}


def make_filter_table(exponent=0.5, seed=0, loads=(0.5, 4), noise=0.01):
    """The cake's resistance grows with a pressure that the formula does not read."""
    rng = np.random.default_rng(seed)
    load, pressure, other = rng.uniform([loads[0], 1, 0], [loads[1], 4, 1], (60, 3)).T
    flux = 10 / (2 * load * pressure**exponent + 3) * rng.normal(1, noise, 60)
    return pd.DataFrame({"load": load, "p (bar)": pressure, "other": other, "y": flux})


@pytest.fixture(scope="module")
def planted():
    return fit_model(make_filter_table(), FILTER)


def test_the_planted_term_is_first_with_its_argument(planted):
    findings = planted.wrong_term
    first, second, *_ = findings.ranking
    assert (first.term, first.arguments, first.equivalent) == ("cake", ["`p (bar)`"], ["alpha"])
    assert 1 > first.share > second.share and not findings.indistinguishable
    assert findings.lines == ["cake = alpha * load * exp(learn(`p (bar)`))"] and findings.applied


def test_the_saved_model_extrapolates_and_flags_the_rows(planted, tmp_path):
    planted.model.save(tmp_path / "model")
    rows = make_filter_table(seed=1, loads=(6, 8), noise=0)
    outputs = hybridml.load(tmp_path / "model").predict(rows[["load", "p (bar)"]])
    assert (outputs["prediction"] / rows["y"] - 1).abs().mean() < 0.01
    assert not outputs["in_domain"].any()


def test_the_pasted_equations_give_the_same_model(planted):
    frame, text = make_filter_table(), planted.wrong_term.mechanism
    overrides = {"data.mechanism": text, "data.constants": FILTER["data.constants"], "members": 3}
    pasted = fit_model(frame, overrides | {"model": "learn"})
    predictions = [result.model.predict(frame)["prediction"] for result in (pasted, planted)]
    np.testing.assert_allclose(*predictions, rtol=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_an_exact_formula_names_no_term_and_fits_none(seed, monkeypatch):
    monkeypatch.delattr(TermSearch, "_fit_factor")
    assert fit_model(make_filter_table(exponent=0, seed=seed), FILTER).wrong_term is None


def test_a_fold_is_scored_with_the_term_that_its_own_rows_choose(planted, monkeypatch):
    rank_terms, task = TermSearch._rank_terms, planted.targets[0].task
    monkeypatch.setattr(  # fold 0 takes the runner-up, fold 1 finds no term
        TermSearch,
        "_rank_terms",
        lambda self, fold: rank_terms(self, fold)[{0: 1, 1: 99}.get(fold, 0) :],
    )
    monkeypatch.setattr(TermSearch, "_prefers_term", lambda *_: True)
    result, folds = fit_model(make_filter_table(), FILTER), task.folds.scored_by
    actual, original = get_out_of_fold(result), get_out_of_fold(planted)
    errors = np.abs(np.array([actual, original]) - task.truth.numpy())[:, folds == 0].mean(1)
    assert errors[0] > 1.2 * errors[1]
    mechanism = result.targets[0].out_of_fold["mechanism"].to_numpy()
    np.testing.assert_array_equal(actual[folds == 1], mechanism[folds == 1])
    np.testing.assert_array_equal(actual[folds == 2], original[folds == 2])


def test_a_better_output_correction_is_kept():
    frame = make_filter_table().assign(kind=["a", "b"] * 30)
    frame["y"] *= np.where(frame["kind"] == "a", 1, 1.1)  # no term can read a category
    result = fit_model(frame, FILTER)
    assert not result.wrong_term.applied and result.model.pipeline.heads[0].residual is not None
    assert not result.model.pipeline.physics.mechanism.has_learned_terms


@pytest.mark.parametrize("setting", [{"model.term_search": False}, {"time_budget": 1e-6}])
def test_the_search_can_be_turned_off_or_time_out(setting):
    result = fit_model(make_filter_table(), FILTER | setting)
    note = "auto went without a learned term: time_budget ran out"
    assert result.wrong_term is None and (note in result.notes) == ("time_budget" in setting)


def test_balances_get_a_factor_of_a_column_that_they_did_not_read():
    rng, t = np.random.default_rng(0), np.arange(8.0)
    runs = []
    for run, (power, fan) in enumerate(rng.uniform([1, 0.5], [3, 2], (12, 2))):
        steady = power / (0.3 * fan)
        y = steady + (1 - steady) * np.exp(-0.3 * fan * t) + rng.normal(0, 0.02, len(t))
        runs.append(pd.DataFrame({"run": run, "t": t, "power": power, "fan": fan, "y": y}))
    overrides = {"data.time": "t", "data.group": "run", "data.constants": {"g": 2, "h": 1}}
    overrides["data.mechanism"] = "dy/dt = g * power - h * y; y(0) = 1"
    dataset, settings = make_dataset(frame := pd.concat(runs, ignore_index=True), AUTO | overrides)
    result = fit(dataset, settings)
    assert result.wrong_term.lines == ["dy/dt = g * power - h * exp(learn(fan)) * y"]
    prediction = result.model.predict(frame.drop(columns="y"))["prediction"]
    assert (prediction - frame["y"]).abs().mean() < 0.03


def test_the_command_says_which_terms_cannot_be_told_apart(cli, tmp_path):
    make_filter_table().to_csv("filter.csv", index=False)
    text = "specific = 2; cake = specific * load; 10 / (cake + 3)"
    candidates = [f"model.candidates.{name}=null" for name in AUTO["model.candidates"]]
    candidates = [x for x in candidates if "small" not in x and ".extra_trees" not in x]
    options = ["data.path=filter.csv", "data.target=y", f"data.mechanism={text}", "members=3"]
    outcome = cli("train", "data=table", "model=auto", "out=run", *options, *candidates)
    line = "specific = 2 * exp(learn(`p (bar)`))"
    for output in (outcome.out, (tmp_path / "run" / "report.html").read_text("utf-8")):
        assert line in output and "The data cannot tell specific apart from cake." in output
    findings = read_metrics(tmp_path / "run")["wrong_term"]
    assert (findings["lines"], findings["indistinguishable"]) == ([line], ["cake"])


def test_a_constant_that_is_read_twice_gets_one_shared_factor():
    overrides = {"data.mechanism": "k * load / (1 + k * load)", "data.constants": {"k": 1}}
    editor = EquationEditor(make_dataset(make_filter_table(), overrides)[0], ["k"])
    assert editor.list_changed_lines(LearnedFactor("k", (Name("other"),))) == [
        "k_learned = k * exp(learn(other))",
        "k_learned * load / (1 + k_learned * load)",
    ]


def test_every_kind_of_statement_is_written_as_it_parses():
    text = (
        "d`C a`/dt = -z\n`C a`(0) = 1\n`C a`(+) = `C a` + lag(u, 2)\nguess(z) = 1\n0 = z - r\nr = 2"
    )
    assert "\n".join(map(format_statement, parse_statements(text))) == text
