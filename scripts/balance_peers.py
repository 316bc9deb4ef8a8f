"""The tanks and the reactor written for Diffrax and torchdiffeq, as bench_balances.py races them.

The peers take fixed steps from row to row, which is their fastest form, and so control no error.
Each returns its seconds and the loss that it reached.
"""

import time
from dataclasses import dataclass

import numpy as np

STEPS_PER_ROW = {"tanks": 1, "reactor": 4}  # the reactor is stiff when its substrate runs out
ADAM_RATE = 0.02


@dataclass
class Race:
    system: str
    times: np.ndarray  # (rows, runs)
    inputs: dict[str, np.ndarray]  # each (rows, runs)
    measured: np.ndarray  # (rows, runs, targets)
    spreads: np.ndarray
    constants: np.ndarray
    weights: np.ndarray  # (networks, size)
    centres: np.ndarray  # (networks, arguments)
    half_ranges: np.ndarray
    sizes: np.ndarray
    goal: float
    seconds: float

    @property
    def start(self) -> np.ndarray:
        """The constants move by factors, as they do in hybridml."""
        return np.r_[np.log(self.constants), self.weights.ravel()]


class Equations:
    """The model in `xp`, which is jax.numpy or torch. States are (runs, states)."""

    def __init__(self, race: Race, parameters, xp) -> None:
        self.race, self.xp, count = race, xp, len(race.constants)
        self.constants = xp.exp(parameters[:count])
        self.weights = parameters[count:].reshape(race.weights.shape)
        self.centres, self.half_ranges = xp.asarray(race.centres), xp.asarray(race.half_ranges)

    def learn(self, k: int, *arguments):
        z = (self.xp.stack(arguments, -1) - self.centres[k]) / self.half_ranges[k]
        units = self.weights[k, 1:].reshape(-1, 2 + len(arguments))
        drive = z @ units[:, 2:].T + units[:, 1]
        value = self.weights[k, 0] + (drive + (1 + drive**2) ** 0.5 - 1) / 2 @ units[:, 0]
        return float(self.race.sizes[k]) * value

    def start(self):
        first = self.xp.asarray(self.race.measured[0])
        if self.race.system == "tanks":
            return self.xp.stack([self.constants[4] + 0 * first[:, 0], first[:, 0]], -1)
        return self.xp.stack([first[:, 0], first[:, 1], 1.5 + 0 * first[:, 0]], -1)

    def rates(self, states, held):
        if self.race.system == "tanks":
            (k1, k2, k3, k4, _), (h1, h2), u = self.constants, states.T, held["u"]
            upper, lower = h1.clip(min=1e-12) ** 0.5, h2.clip(min=1e-12) ** 0.5
            fill = k4 * u - k1 * upper + self.learn(0, h1, h2, u)
            return self.xp.stack([fill, k2 * upper - k3 * lower + self.learn(1, h1, h2, u)], -1)
        (mu_max, Ks, Y), (X, S, V), feed = self.constants, states.T, held["feed"]
        mu = mu_max * S / (Ks + abs(S)) * self.xp.exp(self.learn(0, S, held["T"]))
        supply = feed / V * (held["S_in"] - S)
        return self.xp.stack([(mu - feed / V) * X, supply - mu * X / Y, feed], -1)

    def residuals(self, states):
        """From the states after each row but the first. Their squares sum to the loss."""
        race, known = self.race, np.isfinite(self.race.measured)
        found = states[..., 1:].clip(max=10) if race.system == "tanks" else states[..., :2]
        weights = known[1:] / race.spreads / known.sum() ** 0.5
        return (found - self.xp.asarray(np.nan_to_num(race.measured[1:]))) * self.xp.asarray(
            weights
        )


def until_goal(race: Race, began: float, step) -> tuple[float, float]:
    best = np.inf
    while best > race.goal and time.perf_counter() - began < race.seconds:
        best = np.fmin(best, step())
    return time.perf_counter() - began, float(best)


def diffrax_residuals(race: Race, loop: str):
    """The solver's `loop` is "lax" for forward derivatives, and "bounded" for reverse ones."""
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    count, solver = STEPS_PER_ROW[race.system], diffrax.Bosh3(scan_kind=loop)

    def residuals(parameters, _=None):
        model = Equations(race, parameters, jnp)
        term = diffrax.ODETerm(lambda _, y, row: model.rates(y, row[0]) * row[1][:, None])

        def across(states, row):
            def step(y, _):
                memory = solver.init(term, 0.0, 1.0, y, row)
                return solver.step(term, 0.0, 1.0, y, row, memory, False)[0], None

            states = jax.lax.scan(step, states, length=count)[0]
            return states, states

        held = {name: column[:-1] for name, column in race.inputs.items()}
        rows = held, np.diff(race.times, axis=0) / count
        return model.residuals(jax.lax.scan(across, model.start(), rows)[1]).ravel()

    return residuals


def diffrax_optimistix(race: Race) -> tuple[float, float]:
    import equinox
    import jax
    import optimistix

    residuals, began = diffrax_residuals(race, "lax"), time.perf_counter()
    solver, parameters = optimistix.LevenbergMarquardt(1e-12, 1e-12), jax.numpy.asarray(race.start)
    fixed = {"fn": lambda x, _: (residuals(x), None), "args": None, "options": {}}
    fixed["tags"] = frozenset()
    shape = jax.eval_shape(residuals, parameters)
    state = solver.init(y=parameters, f_struct=shape, aux_struct=None, **fixed)
    advance = equinox.filter_jit(lambda y, state: solver.step(y=y, state=state, **fixed))

    def step() -> float:
        nonlocal parameters, state
        parameters, state, _ = advance(parameters, state)
        return float(np.square(state.f_info.residual).sum())

    return until_goal(race, began, step)


def diffrax_optax(race: Race) -> tuple[float, float]:
    import jax
    import optax

    residuals, began = diffrax_residuals(race, "bounded"), time.perf_counter()
    optimiser, parameters = optax.adam(ADAM_RATE), jax.numpy.asarray(race.start)
    state = optimiser.init(parameters)

    @jax.jit
    def advance(parameters, state):
        loss, gradient = jax.value_and_grad(lambda x: (residuals(x) ** 2).sum())(parameters)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, loss

    def step() -> float:
        nonlocal parameters, state
        parameters, state, loss = advance(parameters, state)
        return float(loss)

    return until_goal(race, began, step)


def torchdiffeq_adam(race: Race) -> tuple[float, float]:
    import torch
    from torchdiffeq import odeint

    parameters = torch.tensor(race.start, requires_grad=True)
    optimiser, began = torch.optim.Adam([parameters], ADAM_RATE), time.perf_counter()
    inputs = {name: torch.tensor(column) for name, column in race.inputs.items()}
    spans = torch.tensor(np.diff(race.times, axis=0))
    options = {"step_size": 1 / STEPS_PER_ROW[race.system], "perturb": True}

    def step() -> float:
        model = Equations(race, parameters, torch)

        def rates(position, states):  # the position counts rows, so all runs share it
            row = int(position)
            return model.rates(states, {n: c[row] for n, c in inputs.items()}) * spans[row, :, None]

        rows = torch.arange(len(race.times), dtype=torch.float64)
        states = odeint(rates, model.start(), rows, method="rk4", options=options)
        loss = model.residuals(states[1:]).square().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return until_goal(race, began, step)


PEERS = {
    "Diffrax, Optimistix LM": diffrax_optimistix,
    "Diffrax, Optax Adam": diffrax_optax,
    "torchdiffeq, Adam": torchdiffeq_adam,
}
