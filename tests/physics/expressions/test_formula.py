import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.text import quote_name, to_text
from hybridml.physics.expressions.tree import ARITY, Call, Name, Number


def evaluate_text(text, **values):
    return float(
        Expression(text)({k: torch.tensor(v, dtype=torch.float64) for k, v in values.items()})
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("96 / 7 ** (x / 4)", 96 / 7**0.5),
        ("=3 * x^2 − 1e1", 2),
        ("-x ** 2", -4),
        ("r = x + 1; s = r * r\n  s - r", 6),
        ("where(1 < x <= 2 and not x == 3, 10, 20)", 10),
        ("where(x > 5 or x < 0, 10, 20)", 20),
        ("max(1, x, 0) + min(x, 7) + clip(x, 0, 1) + pow(x, 3)", 13),
        ("LN(x) + log(x)", 2 * math.log(2)),
        ("9 ** 9 ** 9 ** 9", math.inf),
    ],
)
def test_arithmetic(text, expected):
    assert evaluate_text(text, x=2.0) == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in ARITY if hasattr(math, name) and name != "pow"])
def test_functions_match_the_math_module(name):
    assert evaluate_text(f"{name}(x)", x=0.3) == pytest.approx(getattr(math, name)(0.3), rel=1e-14)


def test_any_column_can_be_named():
    assert (
        evaluate_text("yield * ω + `T (°C)` - `a^b`", **{"yield": 2, "ω": 3, "T (°C)": 4, "a^b": 1})
        == 9
    )


def test_missing_value_selects_no_branch():
    assert math.isnan(evaluate_text("where(x > 1, 2, 3)", x=math.nan))


def test_inactive_branch_does_not_affect_the_derivative():
    x = torch.tensor([-4.0, 4.0], dtype=torch.float64, requires_grad=True)
    Expression("where(x > 0, sqrt(x), 3 * x)")({"x": x}).sum().backward()
    assert x.grad.tolist() == [3, 0.25]


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os').system('true')", "x.real", "x[0]", "(lambda: 1)()", "open('f')", "'a'"),
        *("[x for x in y]", "import os", "x if y else z", "f'{x}'", "(y := 1)", "exp(x=1)", "1j"),
        *("", "1 +", "x y", "exp(1, 2)", "x; y", "x # + 1", "x @ y", "(x)(y)", "a = x; x = 1; a"),
        *("lag(x)", "lag(x, -1)", "lag(x, 1.5)", "lag(2 * x, 1)", "mean(x, 0)", "mean(x, y)"),
        *("mean(mean(x, 2), 2)", "a = x; lag(a, 1)", "0 < (" * 40 + "x" + ") < 1" * 40),
        "(" * 500 + "x" + ")" * 500,
        "-" * 5000 + "x",
        "x + " * 200 + "x",
        "x" * (limits.MAX_FORMULA_LENGTH + 1),
    ],
    ids=lambda text: text[:20],
)
def test_all_but_arithmetic_is_refused(text):
    with pytest.raises(InputError):
        Expression(text)


arithmetic = st.recursive(
    st.sampled_from(["x", "y", "2.0", "0.5", "1e1"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("{} {} -{}".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("{}({})".format, st.sampled_from(["tanh", "abs"]), inner)
    ),
    max_leaves=12,
)


@given(arithmetic)
def test_agrees_with_python(text):
    with suppress(ZeroDivisionError):
        expected = eval(text, {"x": 1.7, "y": -0.3, "tanh": np.tanh})
        assert evaluate_text(text, x=1.7, y=-0.3) == pytest.approx(expected, nan_ok=True)


@given(st.text("x1e.+-*/^()<=,;`_ \n'\\[:") | st.text())
def test_any_text_parses_or_raises_input_error(text):
    with suppress(InputError):
        expression = Expression(text)
        assert expression(dict.fromkeys(expression.symbols, torch.ones(()).double())).ndim == 0


@given(st.text(min_size=1))
def test_quoted_header_round_trips(header):
    assert Expression(quote_name(header)).symbols == [header]


def test_a_formula_is_a_tree():
    expression = Expression("r = a / 2; -r")
    assert expression.terms == {"r": Call("/", (Name("a"), Number(2)))}
    assert expression.result == Call("neg", (Name("r"),))


def test_inactive_row_does_not_affect_the_derivative_in_a_constant():
    c = torch.tensor(0.0, dtype=torch.float64, requires_grad=True)
    x = torch.tensor([-4.0, 4.0], dtype=torch.float64)
    Expression("where(x > c, sqrt(x - c), 0)")({"x": x, "c": c}).sum().backward()
    assert c.grad == -0.25


def test_lags_and_moving_means_are_symbols():
    expression = Expression("lag(moving_mean(x, 3), 5) - mean(lag(x, 5), 3) + LAG(`a b`, 2)")
    assert expression.windows == {"mean(lag(x, 5), 3)": ("x", 5, 3), "lag(a b, 2)": ("a b", 2, 1)}
    assert expression.symbols == list(expression.windows)


@given(
    arithmetic | st.sampled_from(["-(-x) ^ -2 ^ (a - (b - c))", "not (a < b < lag(`c d`, 2) or e)"])
)
def test_a_printed_tree_parses_to_itself(text):
    tree = Expression(text).result
    assert Expression(to_text(tree)).result == tree


def test_learn_is_zero_in_a_plain_call_and_its_terms_may_stand_in_any_order():
    assert (
        evaluate_text("a = 3 * exp(learn(b)); b = 2 * x; a + b + dx/dt", x=1.0, dx=6.0, dt=2.0) == 8
    )
