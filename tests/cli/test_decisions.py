"""`hybridml optimize` and `hybridml suggest`."""

from pathlib import Path

import pandas as pd
import pytest

from hybridml.cli.decision_options import split_items

OPTIMIZE = (
    "optimize",
    "run=run",
    "maximize=y",
    "vary.a=[0,9]",
    "input=cases.csv",
    "output=best.csv",
)
SUGGEST = ("suggest", "run=run", "count=2", "vary={a: [1,3], b: [1,3]}", "output=next.csv")


@pytest.fixture
def cases(trained):
    Path("cases.csv").write_text("a;b;remark\n1,5;2,5;=1+1\n")


def test_optimize_reports_the_gain_and_the_binding_limits(cli, cases):
    outcome = cli(*OPTIMIZE)
    assert outcome.code == 0 and "± " in outcome.out and "90% interval" in outcome.out
    assert "Binding limits: the domain (the training range of 'a')" in outcome.out
    best = pd.read_csv("best.csv").iloc[0]
    assert (best["b"], best["remark"], best["in_domain"]) == (2.5, "'=1+1", True)
    assert Path("best.html").read_text().count("<img") == 1


def test_an_infeasible_case_fails_and_is_not_written(cli, cases):
    assert cli(*OPTIMIZE, "subject_to=[y <= 1]").refused("'y <= 1'")
    assert not list(Path().glob("best.*"))
    Path("cases.csv").write_text("b\n2\n50\n")
    outcome = cli(*OPTIMIZE, "subject_to=[max(a, b) < 60, y <= 11]")
    assert outcome.code == 1 and outcome.refused("row 3: every setting is outside the domain")
    assert pd.read_csv("best.csv")["b"].tolist() == [2]
    assert "y &lt;= 11" in Path("best.html").read_text()


@pytest.mark.parametrize("name", ["best.csv", "best.html"])
def test_optimize_replaces_only_its_own_unedited_files(cli, cases, name):
    assert cli(*OPTIMIZE).code == cli(*OPTIMIZE, "subject_to=a < 2").code == 0
    Path(name).write_text(text := Path(name).read_text() + "my remark\n")
    assert cli(*OPTIMIZE).refused(f"{name} exists") and Path(name).read_text() == text
    assert cli(*OPTIMIZE, "output=cases.csv", "overwrite=true").refused("would overwrite input")


def test_suggest_keeps_the_results_that_were_typed_in(cli, trained):
    assert cli(*SUGGEST).code == 0
    assert cli(*SUGGEST, "pending=next.csv").refused("would overwrite input")
    pd.read_csv("next.csv").assign(y=1.5).to_csv("next.csv", index=False)
    assert cli(*SUGGEST).refused("next.csv exists") and "y" in pd.read_csv("next.csv")


@pytest.mark.parametrize(("choices", "expected"), [("(1,3)", 2.2), ("{1,3}", 3)])
def test_parentheses_give_a_range_and_braces_the_choices(cli, cases, choices, expected):
    arguments = "run=run", "minimize=(a - 2.2) ** 2", f"vary.a={choices}", "output=best.csv"
    assert cli("optimize", *arguments).code == 0
    assert pd.read_csv("best.csv")["a"].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[min(a, b) < 1, `x, y` > 2]", ["min(a, b) < 1", "`x, y` > 2"]),
        ('[solvent == "a,b"]', ['solvent == "a,b"']),
        ("""["2,2'-bipyridine", 'water', 3'-ol]""", ["2,2'-bipyridine", "water", "3'-ol"]),
        ("y <= 1", ["y <= 1"]),
        ("[]", []),
    ],
)
def test_lists_are_split_at_their_own_commas(text, expected):
    assert split_items(text) == expected
