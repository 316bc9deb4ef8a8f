"""Implicit equations and events, in the compiled solver and in torch."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from hybridml.errors import InputError
from hybridml.graph.nodes import POINTWISE, sort_topologically
from hybridml.graph.tracing import trace_graph
from hybridml.model.unknowns.functions import apply_network
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.terms import (
    calibrate_newton_steps,
    describe_unsolved_rows,
    evaluate_terms,
)
from hybridml.physics.expressions.text import format_terms
from hybridml.physics.expressions.tree import ARITY, Name
from hybridml.physics.mechanisms.arguments import append_target_result
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.solver.compiler import count_network_weights
from hybridml.physics.solver.program import Program, Runs
from hybridml.tables.table import Table


def make_runs(times, *inputs):
    columns = np.array(inputs, float).reshape(len(inputs), len(times)).T
    return Runs(np.array(times, float), columns, np.array([0, len(times)]))


def solve_formula(text, inputs, **options):
    """The compiled solution for the column `a`, differentiated in it."""
    program = Program(System.from_formula(Expression(text), "y"), [Name("y")], [], ["a"])
    runs, cells = make_runs(np.zeros(len(inputs)), inputs), np.ones((len(inputs), 1), bool)
    return program.solve(np.zeros(0), runs, 1e-8, cells, by_inputs=True, **options)


def compute_differences(program, parameters, runs):
    shifts = 1e-5 * np.eye(len(parameters))
    up, down = (
        [program.solve(parameters + h, runs, 1e-11).outputs for h in s] for s in (shifts, -shifts)
    )
    return (np.array(up) - down).reshape(len(parameters), -1).T / 2e-5


CLOSED_FORMS = {
    "saturating rate": (
        "0 = 10 - C - a * C / (0.1 + C); guess(C) = 10",
        [0.5, 9.0, 30.0, 1e4],
        lambda a: 2 / (((9.9 - a) ** 2 + 4).sqrt() - 9.9 + a),
    ),
    "charge balance": (
        "0 = H + a - 1e-14 / H; guess(H) = 1e-7",
        [0.1, 1e-5, 1e-9, -1e-7],
        lambda a: 2e-14 / ((a * a + 4e-14).sqrt() + a),
    ),
    "sign change": (
        "0 = q * abs(q) - a; guess(q) = 1",
        [-4.0, 1e-6, 1e6],
        lambda a: a / a.abs().sqrt(),
    ),
    "singular guess": ("0 = q^2 - a; guess(q) = 0", [0.01, 50.0], torch.sqrt),
    "overshoot": ("0 = atan(x - a); guess(x) = 0", [5.0, -20.0], lambda a: a),
    "exponential": ("guess(x) = 0; 0 = exp(x) - a", [1e-8, 1.0, 1e5], torch.log),
    "pivoting": (
        "0 = 1e-9 * v - 2e-9 * a; 0 = u * v - 6; guess(u) = 1; guess(v) = u + 1; u + v",
        [0.5, 3.0],
        lambda a: 3 / a + 2 * a,
    ),
}


@pytest.mark.parametrize("case", CLOSED_FORMS)
def test_both_evaluators_match_the_closed_form_and_its_derivative(case):
    text, inputs, closed_form = CLOSED_FORMS[case]
    a = torch.tensor(inputs, dtype=torch.float64, requires_grad=True)
    expected, actual = closed_form(a), Expression(text)({"a": a})
    (slope,), (actual_slope,) = (torch.autograd.grad(y.sum(), a) for y in (expected, actual))
    solution = solve_formula(text, inputs)
    for values, slopes in ((actual.detach(), actual_slope), (solution.outputs, solution.jacobian)):
        np.testing.assert_allclose(values.ravel(), expected.detach(), rtol=1e-9, atol=1e-15)
        np.testing.assert_allclose(slopes.ravel(), slope, rtol=1e-6)


@pytest.mark.parametrize("left_side", ["q * abs(q)", "sqrt(q)", "q + q^3"])
def test_root_at_zero_converges(left_side):
    text = f"0 = {left_side} - a; guess(q) = 1"
    assert abs(Expression(text)({"a": torch.zeros(1).double()}).item()) < 1e-10
    assert abs(solve_formula(text, [0.0]).outputs.item()) < 1e-10


@pytest.mark.parametrize("function", ARITY)
def test_derivative_of_each_function_agrees_between_evaluators(function):
    arguments = ", ".join(["x / 4", "x / 3", "x"][: ARITY[function]])
    text = f"0 = 3 * x + {function}({arguments}) - a; guess(x) = 1"
    a = torch.tensor([3.5], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(Expression(text)({"a": a}), a)
    np.testing.assert_allclose(slope, solve_formula(text, [3.5]).jacobian[0], rtol=1e-9)


def test_unsolved_row_names_its_equation_and_affects_no_other():
    text, inputs = "0 = u - 2\n0 = v^2 - a\nguess(v) = 1; guess(u) = 0\nu * v", [4, -1, 9]
    system, values = (
        System.from_formula(Expression(text), "y"),
        {"a": torch.tensor(inputs).double()},
    )
    solution = solve_formula(text, inputs)
    np.testing.assert_allclose(solution.outputs[:, 0], [4, np.nan, 6])
    np.testing.assert_allclose(Expression(text)(values), [4, np.nan, 6])
    assert solution.failed_equations.tolist() == [
        -1,
        system.equations.index("equation 2 (line 2)"),
        -1,
    ]
    notes = describe_unsolved_rows(system.terms, values)
    flagged = {note: mask.tolist() for note, mask in notes.items() if mask.any()}
    assert flagged == {"equation 2 (line 2) has no solution near the guess": [False, True, False]}


def test_a_guess_selects_the_root():
    text = "0 = x^2 - a; guess(x) = 1"
    solution = solve_formula(text, [4, 4, 4], guesses=np.array([[np.nan], [-3], [np.nan]]))
    np.testing.assert_allclose(solution.unknowns[:, 0], [2, -2, 2])


def test_learn_inside_an_equation_matches_brentq_and_differences():
    text = "0 = a - C - k * C * exp(learn(C)); guess(C) = a"
    system, inputs = System.from_formula(Expression(text), "y"), [0.5, 1.0, 3.0]
    weights = torch.from_numpy(
        np.random.default_rng(0).normal(0, 0.3, (1, count_network_weights(1, 3)))
    )

    def compute_residual(c, a):
        return (
            a
            - c
            - 2 * c * apply_network(weights, [torch.tensor([c], dtype=torch.float64)]).exp().item()
        )

    expected = [brentq(compute_residual, 0, a, (a,)) for a in inputs]
    values = {"a": torch.tensor(inputs).double(), "k": torch.tensor(2.0).double()}
    actual = evaluate_terms(system.terms, values, ["y"], lambda _, z: apply_network(weights, z))[
        "y"
    ]
    program, runs = Program(system, [Name("y")], ["k"], ["a"], [3]), make_runs([0] * 3, inputs)
    parameters = np.r_[2, weights[0]]
    solution = program.solve(parameters, runs, 1e-8, np.ones((3, 1), bool))
    np.testing.assert_allclose([actual[0], solution.outputs[:, 0]], [expected] * 2, rtol=1e-9)
    np.testing.assert_allclose(
        solution.jacobian, compute_differences(program, parameters, runs), atol=1e-8
    )
    assert system.learned_terms == ["learn(C)"]


def test_newton_steps_can_be_traced_for_export():
    text, inputs, closed_form = CLOSED_FORMS["pivoting"]
    with calibrate_newton_steps(lambda: Expression(text)({"a": torch.tensor(inputs).double()})):
        result = trace_graph(lambda columns: {"y": Expression(text)({"a": columns[0]})}, [0])["y"]
    assert len(sort_topologically([result])) < 2000
    values = {}
    for node in sort_topologically([result]):
        if node.arguments:
            values[node] = POINTWISE[node.operation](*(values[x] for x in node.arguments))
        else:
            values[node] = np.array(inputs) if node.operation == "input" else node.value
    np.testing.assert_allclose(values[result], closed_form(np.array(inputs)), rtol=1e-12)


def test_terms_print_as_text_with_the_same_value():
    expression = Expression("guess(x) = a; r = x^2; 0 = r - a; y = 2 * x")
    text = "; ".join([*format_terms(expression.terms), "y"])
    assert Expression(text)({"a": torch.tensor(9.0).double()}).item() == pytest.approx(6)
    assert Expression(
        append_target_result("0=u-a; 0=v-u; guess(u)=1; guess(v)=1", "v")
    ).result == Name("v")


def test_unknown_beside_states_matches_solve_ivp():
    text = """
    dT/dt = where(free > low, -k * free, 0); 0 = free + K * free / (1 + free) - T
    guess(free) = T; T(0) = 5; dP/dt = free; P(0) = 2 * free
    """
    system, times = System.from_balances(text, [], None), [0, 1, 4, 20]
    program = Program(system, [Name("T"), Name("free"), Name("P")], ["k", "K", "low"], [])

    def compute_free(total):
        return (total - 4 + np.sqrt((total - 4) ** 2 + 4 * total)) / 2

    total = solve_ivp(
        lambda _, y: -0.7 * compute_free(y), (0, 20), [5], t_eval=times, rtol=1e-11
    ).y[0]
    total = total.clip(0.2 + 3 * 0.2 / 1.2)
    parameters, runs = np.array([0.7, 3, 0.2]), make_runs(times)
    solution = program.solve(parameters, runs, 1e-9, np.ones((4, 3), bool))
    np.testing.assert_allclose(
        solution.outputs[:, :2], np.c_[total, compute_free(total)], rtol=1e-5
    )
    assert solution.outputs[0, 2] == pytest.approx(2 * compute_free(5))
    differences = compute_differences(program, parameters, runs)
    np.testing.assert_allclose(solution.jacobian, differences, rtol=1e-4, atol=1e-4)


BOLUS = """
dC/dt = -k * C; dV/dt = 0; C(0) = 1; V(0) = 2
V(+) = V + added - sampled
C(+) = (C * V + strength * added) / (V + added)
"""


def test_events_apply_together_after_the_row_and_once_on_resuming():
    system = System.from_balances(BOLUS, [], None)
    program = Program(system, [Name("C"), Name("V")], ["k", "strength"], ["added", "sampled"])
    parameters, runs = np.array([np.log(2), 5]), make_runs([0, 1, 1, 2], [2, 0, 1, 9], [0, 1, 0, 0])
    solution = program.solve(parameters, runs, 1e-9, np.ones((4, 2), bool))
    expected = np.array([[1, 2], [1.5, 4], [1.5, 3], [9.5 / 8, 4]])
    np.testing.assert_allclose(solution.outputs, expected, rtol=1e-7)
    differences = compute_differences(program, parameters, runs)
    np.testing.assert_allclose(solution.jacobian, differences, atol=1e-6)
    restarts = np.array([expected[2], [np.nan] * 2])
    resumed = program.solve(parameters, make_runs([1, 2], [1, 9], [0, 0]), 1e-9, restarts=restarts)
    np.testing.assert_allclose(resumed.outputs, expected[2:], rtol=1e-7)


def bind_balances(text, **constants):
    columns = ["t", "C", "feed", "added", "sampled", "lag(feed, 2)"]
    return Balances.from_table(
        Table(pd.DataFrame(dict.fromkeys(columns, (1.0, 2.0)))), text, ["C"], "t", constants
    )


def test_event_columns_are_those_that_only_events_read():
    text = "dC/dt = -feed * C; dose = 2 * added; C(+) = C + dose * feed - sampled + learn(C)"
    assert bind_balances(text).event_columns == ["added", "sampled"]


def test_balances_read_windows_of_inputs_only():
    balances = bind_balances("dC/dt = lag(feed, 2) - C")
    assert balances.inputs == ["lag(feed, 2)"]
    assert balances.system.windows == {"lag(feed, 2)": ("feed", 2, 1)}
    with pytest.raises(InputError, match="'C' is a state or a term"):
        bind_balances("dC/dt = -lag(C, 1)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 = x + y - a\nguess(x) = 1\nguess(y) = 1", r"line 3 .*determines the unknown 'y'"),
        ("r = 2 * x\n0 = a - r", r"line 2 .*add 'guess\(NAME\) = ...' .* a, x"),
        ("0 = x - a\n0 = x - y\nguess(x) = 1", r"line 2 .*1 unknown\(s\) and 2 .* among y"),
        ("0 = a - 1\nguess(x) = 1", r"line 2 .*determines the unknown 'x'"),
        (
            "0 = x - a\nguess(x) = 1\nx = 2",
            r"line 2 .*'x' has a guess, but is also defined on line 3",
        ),
        ("0 = x - a\nguess(x) = x", r"line 2 .*'x' is circular"),
        ("x + 1 = a\nguess(x) = 1", r"line 1 .*or 0 in an implicit equation"),
        ("0 = x - a\n0 = y - x\nguess(x) = 1\nguess(y) = 1", "end the formula with its result"),
        ("dC/dt = z\n0 = C - feed\nguess(z) = 1", r"line 3 .*determines the unknown 'z'"),
        ("dC/dt = -C\nV(+) = V + added", r"line 2 .*'V' has an event, but no line 'dV/dt"),
    ],
)
def test_invalid_equations_name_the_line_and_the_symbol(text, message):
    with pytest.raises(InputError, match=message):
        bind_balances(text) if "dt" in text else Expression(text)
