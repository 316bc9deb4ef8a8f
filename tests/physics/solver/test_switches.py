"""Discontinuities, narrow pulses, sliding modes and roots of zero, against closed forms."""

import numpy as np
import pytest
from scipy.integrate import quad, solve_ivp
from scipy.special import exprel, wrightomega

from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Name
from hybridml.physics.solver.program import Program, Runs


def solve_text(text, times, outputs, constants=None, tolerance=1e-8, inputs=None):
    """The outputs (rows, outputs) and their Jacobian (rows, outputs, constants)."""
    constants, inputs = constants or {}, inputs or {}
    has_clock = "t" in System.from_balances(text, [], None).symbols
    system = System.from_balances(text, [], "t" if has_clock else None)
    columns = {"t (measured)": times} | inputs
    program = Program(system, list(map(Name, outputs)), list(constants), list(columns))
    runs = Runs(np.array(times), np.array([*columns.values()]).T, np.array([0, len(times)]))
    parameters, cells = np.array([*constants.values()]), np.ones((len(times), len(outputs)), bool)
    solution = program.solve(parameters, runs, tolerance, cells, max_steps=5000)
    plain = program.solve(parameters, runs, tolerance, max_steps=5000)
    np.testing.assert_allclose(plain.outputs, solution.outputs, rtol=1e-9, atol=1e-12)
    return solution.outputs, solution.jacobian.reshape(*cells.shape, len(constants))


def assert_jacobian_matches_differences(text, times, outputs, constants, inputs=None):
    _, jacobian = solve_text(text, times, outputs, constants, 1e-9, inputs)
    for index, (name, value) in enumerate(constants.items()):
        up, down = (
            solve_text(text, times, outputs, constants | {name: value + shift}, 1e-10, inputs)[0]
            for shift in (1e-4, -1e-4)
        )
        np.testing.assert_allclose(jacobian[..., index], (up - down) / 2e-4, rtol=2e-3, atol=2e-4)


PULSE_AREAS = {
    "where(T > 4.2 and T < 4.4, 5, 0)": 1.0,
    "where(abs(T - 4.3) < 0.001, 1, 0)": 0.002,
    "((T - 4.3)^2 <= 1e-6)": 0.002,
    "(T * T - 8.6 * T + 18.4899 < 0)": 0.02,
    "max(0, 1 - abs(T - 4.3) / 0.01)": 0.01,
    "max(0, 18.4901 - 18.49 - (T - 4.3)^2)": 4e-6 / 3,
    "clip((T - 4.3) / 0.01, 0, 1) - clip((T - 4.32) / 0.01, 0, 1)": 0.02,
    "where(sin(T) > 0.99, 1, 0)": 4 * np.arccos(0.99),
    "where(cos(2 * 3.141592653589793 * (T - 0.4)) > 0.9999, 1, 0)": 10 * np.arccos(0.9999) / np.pi,
    "exp(-((T - 4.3) / 0.02)^2)": 0.02 * np.sqrt(np.pi),
    "exp(-(T - 4.3) * (T - 4.3) / 1e-6)": 1e-3 * np.sqrt(np.pi),
    "exp(-(T^2 - 8.6 * T + 18.49) / 4e-4)": 0.02 * np.sqrt(np.pi),
    "where(exp(-((T - 4.3) / 0.02)^2) > 0.5, 1, 0)": 0.04 * np.sqrt(np.log(2)),
    "tanh((T - 4.3) / 0.002) - tanh((T - 4.35) / 0.002)": 0.1,
    "1 / (1 + ((T - 4.3) / 0.01)^8)": 0.02 * (np.pi / 8) / np.sin(np.pi / 8),
    "1 / cosh((T - 4.3) / 0.02)^2": 0.04,
    "exp(2000 * (sin(T) - 1))": 2 * quad(lambda x: np.exp(2000 * (np.cos(x) - 1)), -0.3, 0.3)[0],
}


@pytest.mark.parametrize("pulse", PULSE_AREAS)
@pytest.mark.parametrize(("row_count", "time_unit"), [(2, 1.0), (6, 3600.0), (101, 1e-3)])
def test_pulse_area_is_independent_of_sampling_and_time_unit(pulse, row_count, time_unit):
    text = f"T = t / {time_unit}; dC/dt = ({pulse}) / {time_unit}; C(0) = 0"
    times = np.linspace(0, 10 * time_unit, row_count)
    for tolerance in (1e-5, 1e-8):
        values, _ = solve_text(text, times, ["C"], tolerance=tolerance)
        np.testing.assert_allclose(values[-1, 0], PULSE_AREAS[pulse], rtol=200 * tolerance)


def test_threshold_that_a_state_exceeds_briefly_is_located():
    text = "dx/dt = v; dv/dt = -2; dy/dt = (x > 0.9999); x(0) = 0; v(0) = 2; y(0) = 0"
    np.testing.assert_allclose(solve_text(text, [0, 7], ["y"])[0][-1], 0.02, rtol=1e-6)


@pytest.mark.parametrize("lag", [4.6, 2.0])
def test_switching_time_has_exact_sensitivity(lag):
    times, text = np.arange(13.0), "dX/dt = where(t > t0, mu * X, 0); X(0) = 0.35"
    values, jacobian = solve_text(text, times, ["X"], {"t0": lag, "mu": 0.33})
    elapsed = np.maximum(times - lag, 0)
    expected = 0.35 * np.exp(0.33 * elapsed)
    gradient = np.c_[-0.33 * expected * (times > lag), elapsed * expected]
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-6)
    np.testing.assert_allclose(jacobian[times != lag, 0], gradient[times != lag], rtol=1e-4)


def test_output_at_the_switching_time_follows_the_comparison():
    text = "dx/dt = -x; x(0) = 1; on = (t >= 4); after = (t > 4)"
    values, _ = solve_text(text, [0, 0.1, 0.7, 4, 5], ["on", "after"])
    np.testing.assert_array_equal(values[-2:], [[1, 0], [1, 1]])


@pytest.mark.parametrize("overflow", ["h > top", "h >= top", "not h < top", "2 * top - 2 * h < 0"])
def test_overflowing_tank_slides_and_conserves_mass(overflow):
    text = f"""
    inflow = where(t < 8, q, 0); filling = where(h > top, 0, inflow)
    dh/dt = filling - 0.1 * h; dW/dt = where({overflow}, inflow, 0); h(0) = 0; W(0) = 0
    """
    times, constants = np.array([0, 2, 6, 7.5, 12]), {"q": 3.0, "top": 10.0}
    full_time = 10 * np.log(1.5)
    level = np.minimum(30 * (1 - np.exp(-0.1 * times)), 10 * np.exp(-0.1 * (times - 8).clip(0)))
    expected = np.c_[level, 2 * (times.clip(full_time, 8) - full_time), [3, 3, 1, 1, 0]]
    values, _ = solve_text(text, times, ["h", "W", "filling"], constants)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-9)
    assert_jacobian_matches_differences(text, times, ["h", "W", "filling"], constants)


def test_thermostat_matches_the_limit_of_fast_switching():
    """The setpoint is curved, the heater saturates, and the cost is nonlinear in the power."""
    text = """
    power = where(T < base + sin(t), top, 0)
    dT/dt = min(power, 9) - 0.2 * (T - 10); dE/dt = power^2; T(0) = 15; E(0) = 0
    """
    times, constants = np.array([0, 9, 14.5, 30]), {"base": 20.0, "top": 2.8}

    def compute_rates(time, y):
        duty = np.clip((20 + np.sin(time) - y[0]) / 1e-6, 0, 1)
        return 2.8 * duty - 0.2 * (y[0] - 10), 2.8**2 * duty

    expected = solve_ivp(compute_rates, (0, 30), [15, 0], "LSODA", times, rtol=1e-11, atol=1e-11)
    np.testing.assert_allclose(solve_text(text, times, "TE", constants)[0], expected.y.T, rtol=1e-5)
    assert_jacobian_matches_differences(text, times, "TE", constants)


def test_thermostat_follows_a_step_of_its_setpoint():
    text = "dT/dt = where(T < where(t > t0, high, 20), 3, 0) - 1; T(0) = 18"
    times, constants = [0, 4, 5.5, 9], {"t0": 5.0, "high": 22.0}
    values, jacobian = solve_text(text, times, "T", constants)
    np.testing.assert_allclose(values[:, 0], [18, 20, 21, 22], rtol=1e-7)
    np.testing.assert_allclose(jacobian[:, 0], [[0, 0], [0, 0], [-2, 0], [0, 1]], atol=1e-7)


def test_cascade_slides_on_two_surfaces_under_changing_inputs():
    text = """
    q1 = where(a > 1, q * u, 0); q2 = where(b > top, q1, 0)
    da/dt = q * u - q1 - 0.5; db/dt = q1 - q2 - 0.25; dc/dt = q2; a(0) = 0; b(0) = 1; c(0) = 0
    """
    times, inputs = [0, 4, 6, 7], {"u": [1, 2, 0, 0]}
    constants = {"q": 1.5, "top": 2.0}
    values, _ = solve_text(text, times, "abc", constants, inputs=inputs)
    np.testing.assert_allclose(values[1:], [[1, 2, 1], [1, 2, 5.5], [0.5, 1.75, 5.5]], rtol=1e-7)
    assert_jacobian_matches_differences(text, times, "abc", constants, inputs)


def test_branch_that_is_undefined_past_its_switch_is_integrated():
    text = "dx/dt = -1; dy/dt = where(x > 0, x * log(x), 0); x(0) = 1; y(0) = 0"
    np.testing.assert_allclose(solve_text(text, [0, 3], "y")[0][-1], -0.25, rtol=1e-6)


@pytest.mark.parametrize("tolerance", [1e-5, 1e-8])
@pytest.mark.parametrize(
    ("rate", "order"),
    [
        ("sqrt(A)", 0.5),
        ("sqrt(max(A, 0))", 0.5),
        ("where(A > 0, sqrt(A), 0)", 0.5),
        ("A^0.7", 0.7),
        ("A^n", 0.3),
        ("A^n", 0.8),
        ("(A > 0)", 0.0),
    ],
)
def test_depleted_state_stays_at_zero_with_exact_sensitivity(rate, order, tolerance):
    text = f"r = k * {rate}; dA/dt = -r; dB/dt = 2 * r; A(0) = 1.8; B(0) = 0"
    times = np.array([0, 1, 3, 5, 25, 40])
    values, jacobian = solve_text(text, times, "ABr", {"k": 0.3, "n": order}, tolerance)
    base = np.maximum(1.8 ** (1 - order) - (1 - order) * 0.3 * times, 0)
    expected = base ** (1 / (1 - order))
    slope = -times * np.where(base > 0, expected**order, 0)
    np.testing.assert_allclose(
        values[:, :2], np.c_[expected, 3.6 - 2 * expected], atol=30 * tolerance
    )
    np.testing.assert_allclose(jacobian[:, :2, 0], np.c_[slope, -2 * slope], atol=tolerance**0.5)
    np.testing.assert_array_equal(values[-2:, [0, 2]], 0)


@pytest.mark.parametrize("tolerance", [1e-5, 1e-8])
@pytest.mark.parametrize("initial_level", [0.0, 1.0])
def test_empty_tank_refills(initial_level, tolerance):
    text = f"dh/dt = where(t > 5, 0.5, 0) - sqrt(h); h(0) = {initial_level}"
    expected = solve_ivp(lambda _, h: 0.5 - h**0.5, (5, 6), [0.0], rtol=1e-11, atol=1e-13).y[0, -1]
    values, _ = solve_text(text, [0, 4, 6], "h", tolerance=tolerance)
    np.testing.assert_allclose(values[1:, 0], [0, expected], rtol=50 * tolerance)


@pytest.mark.parametrize("flow", ["sqrt(a - b)", "where(a > b, 1, -1) * sqrt(abs(a - b))"])
def test_connected_tanks_level_out(flow):
    text = f"q = k * {flow}; da/dt = -q; db/dt = q; a(0) = 3; b(0) = 2"
    values, jacobian = solve_text(text, [0, 1, 5, 50], "ab", {"k": 0.5})
    np.testing.assert_allclose(values[1:], [[2.625, 2.375], [2.5, 2.5], [2.5, 2.5]], rtol=1e-6)
    np.testing.assert_allclose(jacobian[1:, 0, 0], [-0.5, 0, 0], atol=1e-3)


def test_root_of_a_clearly_negative_value_stays_undefined():
    values, _ = solve_text("dx/dt = -1; dy/dt = sqrt(x); x(0) = 1; y(0) = 0", [0, 1, 1.01], "y")
    np.testing.assert_allclose(values[:, 0], [0, 2 / 3, np.nan], rtol=1e-6)


def test_resumed_run_needs_no_start_values():
    system = System.from_balances("dx/dt = where(t > 3, -x, 0)", ["x"], "t")
    program = Program(system, [Name("x")], [], system.symbols)
    runs = Runs(np.array([2.0, 5.0]), np.full((2, 2), np.nan), np.array([0, 2]))
    solution = program.solve(np.zeros(0), runs, 1e-8, restarts=np.array([[4, 2], [np.nan] * 2]))
    np.testing.assert_allclose(solution.outputs[:, 0], [4, 4 * np.exp(-2)], rtol=1e-6)


@pytest.mark.parametrize(
    "saturation", ["S / (K + S)", "1 / (1 + K / S)", "S * (K + S)^-1", "S / (K + S + (S / 1e6)^2)"]
)
@pytest.mark.parametrize("half_saturation", [1e-1, 1e-4, 1e-8])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-8])
def test_a_saturated_rate_stops_when_its_substrate_is_depleted(
    saturation, half_saturation, tolerance
):
    """The rate is almost constant on both sides of its pole at S = −K."""
    times, constants = np.array([0, 3, 7, 13, 20.0]), {"k": 2.0, "K": half_saturation}
    text = f"dS/dt = -k * {saturation}\nS(0) = 10"
    outputs, _ = solve_text(text, times, ["S"], constants, tolerance)
    exponent = np.log(10 / half_saturation) + (10 - 2 * times) / half_saturation
    expected = half_saturation * wrightomega(exponent)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=50 * tolerance)


@pytest.mark.parametrize("row_count", [2, 7])
def test_a_removable_singularity_is_crossed(row_count):
    text = "dx/dt = 1\ndy/dt = (x - 0.7) / (1 - exp(0.7 - x))\nx(0) = 0\ny(0) = 0"
    outputs, _ = solve_text(text, np.linspace(0, 2, row_count), ["y"])
    assert outputs[-1, 0] == pytest.approx(quad(lambda x: 1 / exprel(0.7 - x), 0, 2)[0], rel=1e-6)
