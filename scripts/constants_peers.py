"""The problems of bench_constants.py in lmfit, and in CasADi with Ipopt."""

import re
import time

import numpy as np
import pandas as pd

TIMED_REPEATS, TIMEOUT = 3, 12.0  # the latter in seconds
ELEMENT_COUNT, DEGREE = 4, 3  # of the collocation, between two rows


def time_lmfit(problem: dict, start: dict, frame: pd.DataFrame) -> tuple[float, list[float]]:
    """Seconds and values of one Levenberg-Marquardt descent, with tolerances for six digits."""
    import lmfit

    code = compile(problem["mechanism"].replace("^", "**"), "formula", "eval")
    columns = vars(np) | {name: frame[name].to_numpy(float) for name in frame}

    def compute_residuals(parameters: lmfit.Parameters) -> np.ndarray:
        predicted = eval(code, columns, parameters.valuesdict())
        return np.fmin(predicted - columns[problem["target"]], 1e100).clip(-1e100)

    seconds = []
    for _ in range(TIMED_REPEATS):
        start_time = time.perf_counter()
        with np.errstate(all="ignore"):
            parameters = lmfit.create_params(**start)
            result = lmfit.minimize(compute_residuals, parameters, ftol=1e-15, xtol=1e-15)
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), [result.params[name].value for name in start]


def time_ipopt(problem: dict, frame: pd.DataFrame, method: str) -> tuple[float, bool]:
    """Seconds in Ipopt until a start reaches the published optimum, and whether one did.

    `method` is Radau collocation from simulated trajectories, or shooting with CVODES and L-BFGS.
    The variables are the constants' logarithms.
    Building the problem is not timed, and the search stops at an optimum that a user cannot know.
    """
    import casadi

    names, targets = list(problem["constants"]), problem["target"]
    states = re.findall(r"d(\w+)/dt", problem["mechanism"])
    t, x, p = casadi.SX.sym("t"), casadi.SX.sym("x", len(states)), casadi.SX.sym("p", len(names))
    values = {"exp": casadi.exp, "t": t}
    values |= dict(
        zip(states + names, casadi.vertsplit(casadi.vertcat(x, casadi.exp(p))), strict=True)
    )
    for line in problem["mechanism"].splitlines():
        name, expression = line.split(" = ")
        values[name] = eval(expression, values)
    rates = casadi.vertcat(*(values[f"d{state}/dt"] for state in states))
    compute_rates = casadi.Function("rates", [t, x, p], [rates])
    observe = casadi.Function("observe", [x], [casadi.vertcat(*(values[n] for n in targets))])

    times, points = frame["t"].to_numpy(float), casadi.collocation_points(DEGREE, "radau")
    edges = np.interp(np.arange(0, len(times) - 0.999, 1 / ELEMENT_COUNT), range(len(times)), times)
    grid = (edges[:-1, None] + np.outer(np.diff(edges), points)).ravel()
    initial = casadi.DM([values[f"{state}(0)"] for state in states])
    dae, quiet = {"t": t, "x": x, "p": p, "ode": rates}, {"show_eval_warnings": False}
    options, defects = {"print_level": 0, "sb": "yes", "max_cpu_time": 4}, []
    if method == "shooting":
        simulate = casadi.integrator("simulate", "cvodes", dae, 0, times, quiet)
        p, unknowns = casadi.MX.sym("p", len(names)), casadi.MX(0, 1)
        solution = simulate(x0=initial, p=p)["xf"]
        options |= {"hessian_approximation": "limited-memory", "tol": 1e-3}
    else:
        simulate = casadi.integrator("simulate", "cvodes", dae, 0, grid, quiet)
        unknowns = casadi.SX.sym("z", len(states), len(grid))
        path, slopes = casadi.horzcat(initial, unknowns), casadi.collocation_coeff(points)[0]
        for k, step in enumerate(np.diff(edges)):
            element = path[:, k * DEGREE : (k + 1) * DEGREE + 1]
            moments = casadi.DM(grid[k * DEGREE : (k + 1) * DEGREE]).T
            defects.append(element @ slopes - step * compute_rates(moments, element[:, 1:], p))
        solution = path[:, :: ELEMENT_COUNT * DEGREE]

    measured = frame[targets].to_numpy().T
    errors = (observe(solution) - np.nan_to_num(measured)) * np.isfinite(measured).astype(float)
    squares, counts = casadi.sum2(errors**2), np.isfinite(measured).sum(1).astype(float)
    if "reference_sse" in problem:
        cost, limit = casadi.sum1(squares), 1.001 * problem["reference_sse"]
    else:
        cost = casadi.sum1((casadi.log(2 * np.pi * squares / counts) + 1) * counts / 2)
        limit = problem["reference_nll"] + 0.1
    nlp = {"x": casadi.veccat(p, unknowns), "f": cost, "g": casadi.veccat(*defects)}
    solver = casadi.nlpsol("solver", "ipopt", nlp, quiet | {"print_time": False, "ipopt": options})

    with np.errstate(divide="ignore"):
        low, high = np.log([[a, b or np.inf] for a, b in problem["bounds"].values()]).T
    start, rng = np.log(list(problem["constants"].values())), np.random.default_rng(0)
    free, start_time = np.full(unknowns.numel(), np.inf), time.perf_counter()
    while time.perf_counter() < start_time + TIMEOUT:
        guess = casadi.veccat(start, simulate(x0=initial, p=start)["xf"] if defects else [])
        result = solver(x0=guess, lbx=np.r_[low, -free], ubx=np.r_[high, free], lbg=0, ubg=0)
        if 0 < result["f"] <= limit and np.allclose(result["g"].full(), 0, atol=1e-4):
            return time.perf_counter() - start_time, True
        start = rng.uniform(np.maximum(low, start - 25), np.minimum(high, start + 25))
    return time.perf_counter() - start_time, False
