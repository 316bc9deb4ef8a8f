"""Made-up systems, each with one term that lacks a factor, and their simulated measurements."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.integrate import odeint

FUNCTIONS = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "pi")}
TIMES = np.linspace(0, 10, 11)


class PlantedSystem(NamedTuple):
    text: str  # as the engineer types it; a formula's result is y
    constants: dict[str, float]  # the true values
    ranges: dict[str, tuple[float, float]]  # in training; the first input is extrapolated
    term: str  # a named term or a constant
    factor: str  # that the term lacks; it does not read the first input

    @property
    def states(self) -> list[str]:
        return re.findall(r"\bd(\w+)/dt", self.text)

    def evaluate_terms(self, values: dict, is_planted: bool) -> dict:
        """Python's own arithmetic, so the truth is independent of the package."""
        values = FUNCTIONS | self.constants | values
        if is_planted and self.term in self.constants:
            values[self.term] = values[self.term] * eval(self.factor, values)
        for line in self.text.split("; "):
            name, expression = line.split(" = ")
            values[name] = eval(expression, values)
            if is_planted and name == self.term:
                values[name] = values[name] * eval(self.factor, values)
        return values

    def simulate(
        self, count: int, rng: np.random.Generator, is_planted: bool, is_outside: bool = False
    ) -> pd.DataFrame:
        """`count` rows or runs without noise. Outside is up to twice the first input's maximum."""
        frame = pd.DataFrame({name: rng.uniform(*x, count) for name, x in self.ranges.items()})
        if is_outside:
            name, (_, high) = next(iter(self.ranges.items()))
            frame[name] = high * rng.uniform(1.3, 2, count)
        if not self.states:
            return frame.assign(y=self.evaluate_terms(dict(frame), is_planted)["y"])

        def compute_rates(states: np.ndarray, _time: float, inputs: dict) -> list[float]:
            values = inputs | dict(zip(self.states, states, strict=True))
            terms = self.evaluate_terms(values, is_planted)
            return [terms[f"d{state}/dt"] for state in self.states]

        runs = []
        for run, inputs in enumerate(frame.to_dict("records")):
            start = [inputs[f"{state}0"] for state in self.states]
            states = odeint(compute_rates, start, TIMES, (inputs,), rtol=1e-8)
            runs.append(
                pd.DataFrame(states, columns=self.states).assign(run=run, t=TIMES, **inputs)
            )
        return pd.concat(runs, ignore_index=True)


EXCHANGER = (
    "U = U0; hot = 4.18 * hot_flow; cold = 4.18 * cold_flow; ratio = hot / cold; "
    "decay = exp(-U * area / hot * (1 - ratio)); y = (1 - decay) / (1 - ratio * decay) * hot * dT",
    {"U0": 1.2},
    {"area": (2, 6), "hot_flow": (0.5, 3), "cold_flow": (4, 10), "dT": (30, 70)},
)
PELLET = (
    "k = A * exp(-E * (1 / T - 1 / 500)); D = D0; phi = radius * sqrt(k / D); "
    "eta = tanh(phi) / phi; y = eta * k * C",
    {"A": 2.0, "E": 3000.0, "D0": 1.5},
    {"radius": (0.3, 2), "T": (450, 560), "C": (0.5, 3), "P": (1, 8)},
)
PIPELINE = (
    "v = flow / (pi * d ** 2 / 4); f = f0; friction = f * length / d * v ** 2 / 2; "
    "fittings = K * v ** 2 / 2; static = 9.81 * height; y = friction + fittings + static",
    {"f0": 0.02, "K": 6.0},
    {"length": (10, 60), "flow": (0.01, 0.03), "d": (0.07, 0.1), "height": (0, 5), "T": (10, 80)},
)
WALL = (
    "inside = 1 / h_in; layer = thickness / k; outside = 1 / h_out; "
    "y = dT / (inside + layer + outside)",
    {"h_in": 8.0, "k": 0.3, "h_out": 15.0},
    {"thickness": (0.01, 0.1), "dT": (10, 40), "wind": (0.5, 8), "moisture": (0, 10)},
)
CELL = (
    "activation = b * log(i / 0.001); ohmic = r * i * gap; y = 1.23 + activation + ohmic",
    {"b": 0.05, "r": 0.5},
    {"gap": (0.5, 2), "i": (0.1, 1.5), "T": (300, 360)},
)
LANGMUIR = (
    "K = K0 * exp(H * (1 / T - 1 / 300)); capacity = q0; y = capacity * K * P / (1 + K * P)",
    {"K0": 0.8, "H": 1500.0, "q0": 4.0},
    {"P": (0.2, 4), "T": (280, 340), "humidity": (0, 0.8)},
)
VEHICLE = (
    "drag = c * v ** 2; rolling = mu * mass * 9.81; climb = mass * 9.81 * slope; "
    "y = (drag + rolling + climb) * v",
    {"c": 0.4, "mu": 0.012},
    {"mass": (1000, 2000), "v": (10, 35), "slope": (0, 0.02), "tyre": (1.5, 3), "yaw": (0, 15)},
)
SYSTEMS = {
    "exchanger": PlantedSystem(
        *EXCHANGER, "U", "1 / (0.7 / hot_flow ** 0.8 + 2 / cold_flow ** 0.8)"
    ),
    "exchanger, fouling": PlantedSystem(*EXCHANGER, "U", "1 / (1 + (dT / 60) ** 4)"),
    "pellet, diffusion": PlantedSystem(*PELLET, "D", "(3 / P) ** 0.7"),
    "pellet, inhibition": PlantedSystem(*PELLET, "k", "1 / (1 + 0.4 * C)"),
    "pipeline, friction": PlantedSystem(*PIPELINE, "f", "(flow / 0.02) ** -0.25 * exp(-T / 150)"),
    "pipeline, fittings": PlantedSystem(*PIPELINE, "fittings", "(d / 0.085) ** -3"),
    "wall, moisture": PlantedSystem(*WALL, "k", "1 + 0.08 * moisture"),
    "wall, wind": PlantedSystem(*WALL, "h_out", "0.3 + 0.25 * wind"),
    "cell": PlantedSystem(*CELL, "ohmic", "exp(1200 * (1 / T - 1 / 330))"),
    "adsorbent, capacity": PlantedSystem(*LANGMUIR, "capacity", "1 - 0.6 * humidity ** 2"),
    "adsorbent, affinity": PlantedSystem(*LANGMUIR, "K", "1 / (1 + 2 * humidity)"),
    "vehicle, tyres": PlantedSystem(*VEHICLE, "rolling", "(2.2 / tyre) ** 0.8 * (1 + v / 100)"),
    "vehicle, yaw": PlantedSystem(*VEHICLE, "drag", "1 + 0.4 * tanh(yaw / 8) ** 2"),
    "stirred tank": PlantedSystem(
        "k = A * exp(-E * (1 / T - 1 / 350)); tau = volume / flow; y = feed / (1 + k * tau)",
        {"A": 0.5, "E": 4000.0},
        {"volume": (1, 4), "flow": (0.5, 2), "T": (330, 370), "feed": (1, 3), "pH": (4, 9)},
        "k",
        "exp(-((pH - 7) / 3) ** 2)",
    ),
    "membrane": PlantedSystem(
        "osmotic = c * salt; permeability = L0; y = permeability * (P - osmotic)",
        {"c": 0.7, "L0": 1.5},
        {"P": (40, 60), "salt": (5, 30), "crossflow": (0.1, 1)},
        "osmotic",
        "exp(0.1 / crossflow ** 0.7)",
    ),
    "filter": PlantedSystem(
        "cake = alpha * load; medium = R0; y = dP / (cake + medium)",
        {"alpha": 2.0, "R0": 3.0},
        {"load": (0.5, 4), "dP": (0.5, 4)},
        "cake",
        "dP ** 0.45",
    ),
    "furnace": PlantedSystem(
        "radiation = e * 5.67e-8 * (T ** 4 - 300 ** 4); convection = h * (T - 300); "
        "y = area * (radiation + convection)",
        {"e": 0.6, "h": 20.0},
        {"area": (1, 3), "T": (400, 900), "air": (0.5, 6)},
        "convection",
        "(air / 2) ** 0.6",
    ),
    "packed bed": PlantedSystem(
        "viscous = a * v * (1 - e) ** 2 / e ** 3; inertial = b * v ** 2 * (1 - e) / e ** 3; "
        "y = viscous + inertial",
        {"a": 3.0, "b": 2.0},
        {"v": (0.1, 2), "e": (0.35, 0.5), "T": (290, 360)},
        "viscous",
        "exp(1500 * (1 / T - 1 / 320))",
    ),
    "series reaction": PlantedSystem(
        "first = k1 * A; second = k2 * B; dA/dt = -first; dB/dt = first - second",
        {"k1": 0.3, "k2": 0.15},
        {"A0": (1, 2), "B0": (0.1, 0.4), "T": (300, 330)},
        "second",
        "exp(4000 * (1 / 315 - 1 / T))",
    ),
    "heated tank": PlantedSystem(
        "gain = g * power; loss = h * (T - 20); dT/dt = gain - loss",
        {"g": 4.0, "h": 0.2},
        {"power": (1, 3), "T0": (20, 60), "fan": (0.5, 3)},
        "loss",
        "fan ** 0.6",
    ),
    "fermenter": PlantedSystem(
        "growth = mu * X; death = kd * X; dX/dt = growth - death; dP/dt = q * growth",
        {"mu": 0.25, "kd": 0.08, "q": 0.6},
        {"X0": (0.5, 1), "P0": (0.2, 0.6), "pH": (5, 8)},
        "growth",
        "exp(-((pH - 7) / 2.5) ** 2)",
    ),
    "dosed vessel": PlantedSystem(
        "transfer = kla * (8 - C); uptake = q * load; dC/dt = transfer - uptake; dM/dt = uptake",
        {"kla": 0.6, "q": 1.0},
        {"M0": (1, 3), "C0": (2, 7), "load": (0.5, 3)},
        "uptake",
        "C / (2 + C)",
    ),
}
