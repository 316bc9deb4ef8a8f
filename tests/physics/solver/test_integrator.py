from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import ARITY, Name
from hybridml.physics.solver.compiler import count_network_weights
from hybridml.physics.solver.program import Program, Runs


def compile_balances(text, constants=(), inputs=(), units=(), outputs=None):
    system = System.from_balances(text, [], None)
    return Program(system, list(map(Name, outputs or system.states)), constants, inputs, units)


def make_runs(times, *inputs):
    columns = np.array(inputs, float).reshape(len(inputs), len(times)).T
    return Runs(np.array(times, float), columns, np.array([0, len(times)]))


ROBERTSON = """
da/dt = -0.04 * a + 1e4 * b * c
db/dt = -da/dt - dc/dt
dc/dt = 3e7 * b^2
a(0) = 1; b(0) = 0; c(0) = 0
"""


def compute_robertson_rates(_, y):
    a, c = -0.04 * y[0] + 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return a, -a - c, c


@pytest.mark.parametrize(
    ("text", "rates", "start", "times"),
    [
        (ROBERTSON, compute_robertson_rates, [1, 0, 0], [0, 1e-3, 1, 40, 1e4]),
        (
            "dx/dt = v; dv/dt = 50 * (1 - x^2) * v - x; x(0) = 2; v(0) = 0",
            lambda _, y: (y[1], 50 * (1 - y[0] ** 2) * y[1] - y[0]),
            [2, 0],
            [0, 20, 45, 100],
        ),
        (
            "dx/dt = 1e-9; dy/dt = max(x - 1e-9, 0); x(0) = 0; y(0) = 0",
            lambda _, y: (1e-9, max(y[0] - 1e-9, 0)),
            [0, 0],
            [0, 0.7, 3],
        ),
    ],
    ids=["robertson", "van der pol", "a tiny state that leaves zero late"],
)
def test_solutions_agree_with_solve_ivp(text, rates, start, times):
    expected = solve_ivp(rates, (0, times[-1]), start, "LSODA", times, rtol=1e-12, atol=1e-22).y.T
    actual = compile_balances(text).solve(np.zeros(0), make_runs(times), 1e-9).outputs
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-22)


def test_an_input_is_held_until_the_next_row():
    runs = make_runs([0, 1, 1, 3.5, 4], [2, 7, -1, 4, 100])
    actual = compile_balances("dV/dt = u; V(0) = 1", inputs=["u"]).solve(np.zeros(0), runs, 1e-8)
    np.testing.assert_allclose(actual.outputs[:, 0], [1, 3, 3, 0.5, 2.5])


def test_derivatives_agree_with_finite_differences():
    text = """
    mu = top * S / (K + S) * exp(learn(S, X))
    dX/dt = (mu - feed) * X
    dS/dt = -2 * mu * X + feed * (5 - S) + 0.1 * learn(X)
    X(0) = X0; S(0) = 3 * sqrt(X0) + feed
    total = X * K + S + mu
    """
    rng = np.random.default_rng(0)
    solver = compile_balances(text, ["top", "K", "X0"], ["feed"], [3, 2], ["X", "total"])
    parameters = np.r_[
        0.5,
        0.05,
        0.3,
        rng.normal(0, 0.2, count_network_weights(2, 3) + count_network_weights(1, 2)),
    ]
    runs = make_runs(np.sort(rng.uniform(0, 12, 14)), rng.uniform(0.05, 0.2, 14))
    runs, cells = replace(runs, edges=np.array([0, 10, 14])), rng.random((14, 2)) < 0.7

    def solve_shifted(shift):
        return solver.solve(parameters + shift, runs, 1e-11).outputs[cells]

    expected = np.stack(
        [(solve_shifted(h) - solve_shifted(-h)) / 2e-5 for h in 1e-5 * np.eye(len(parameters))], 1
    )
    actual = solver.solve(parameters, runs, 1e-9, cells).jacobian
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}({', '.join(['a', 'b', 'a * b'][:count])})" for name, count in ARITY.items()),
        *(f"a * (a {operator} b)" for operator in ("<", "<=", ">", ">=", "==", "!=", "and", "or")),
        *("-a / b + (not b)", "a ^ 2 - b", "max(a, b, 0.5)", "where(a > 0, sqrt(a), b)"),
    ],
)
def test_the_interpreter_agrees_with_torch(text):
    system = System.from_formula(Expression(text), "y")
    solver = Program(system, [Name("y")], ["a", "b"], [])
    for point in ([0.3, 0.8], [0.9, 0.2], [-0.4, 2.0], [np.nan, 1.0]):
        a, b = leaves = torch.tensor(point, dtype=torch.float64, requires_grad=True)
        expected = Expression(text)({"a": a, "b": b})
        actual = solver.solve(np.array(point), make_runs([0]), 1e-8, np.ones((1, 1), bool))
        np.testing.assert_allclose(actual.outputs[0, 0], expected.item(), rtol=1e-13)
        if expected.isfinite():
            np.testing.assert_allclose(actual.jacobian[0], torch.autograd.grad(expected, leaves)[0])


def test_diverging_run_reports_time_and_state_and_affects_no_other():
    solver = compile_balances("dy/dt = 1; dx/dt = k * x^2; x(0) = 1; y(0) = 0", inputs=["k"])
    runs = replace(make_runs([0, 1, 3, 0, 1, 3], [0.5] * 3 + [-1] * 3), edges=np.array([0, 3, 6]))
    actual = solver.solve(np.zeros(0), runs, 1e-8)
    np.testing.assert_allclose(actual.outputs[:, 1], [1, 2, np.nan, 1, 1 / 2, 1 / 4], rtol=1e-6)
    np.testing.assert_allclose(actual.failures, [[2, 1], [np.nan, np.nan]], rtol=1e-6)
