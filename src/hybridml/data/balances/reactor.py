"""A synthetic fed-batch reactor, whose growth is inhibited by its own substrate."""

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

FEED_CONCENTRATION = 100.0  # g/L
YIELD = 0.5  # g of biomass a g of substrate


def compute_growth_rate(substrate: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    """Haldane's law with a best temperature, in 1/h. The example's equations know neither."""
    haldane = 0.5 * substrate / (1 + substrate + substrate**2 / 15)
    return haldane * np.exp(-(((temperature - 32) / 8) ** 2))


def fed_batch_runs(
    runs: int = 15, noise: float = 0.02, seed: int = 0, events: bool = False
) -> pd.DataFrame:
    """Runs of 20 h on uneven grids. Assays have relative noise, and a third of them are missing.

    With `events`, the column `bolus` holds the litres of feed that are added at once on one row of
    each run, and `sample` the litres that are withdrawn on every fourth row.
    """
    rng = np.random.default_rng(seed)

    def compute_rates(
        _: float, state: np.ndarray, feed: float, temperature: np.ndarray
    ) -> list[float]:
        biomass, substrate, volume = state
        growth, dilution = compute_growth_rate(substrate, temperature) * biomass, feed / volume
        supply = dilution * (FEED_CONCENTRATION - substrate)
        return [growth - dilution * biomass, supply - growth / YIELD, feed]

    frames = []
    for run in range(runs):
        times = np.r_[0, np.arange(1, 21) + rng.uniform(-0.3, 0.3, 20)].round(2)
        feeds = (rng.uniform(0, 1, 3) * [0.01, 0.03, 0.05]).repeat(7).round(4)
        temperatures = rng.uniform(26, 38, 3).repeat(7).round(1)
        states = [np.array([rng.uniform(0.2, 1), rng.uniform(2, 25), 1.5]).round(2)]
        boluses, samples = np.zeros((2, 21))
        if events:
            boluses[rng.integers(5, 16)], samples[2::4] = round(rng.uniform(0.05, 0.2), 2), 0.02
        for row in range(20):
            (biomass, substrate, volume), bolus = states[-1], boluses[row]
            fraction, inputs = bolus / (volume + bolus), (feeds[row], temperatures[row])
            substrate += fraction * (FEED_CONCENTRATION - substrate)
            start = [biomass * (1 - fraction), substrate, volume + bolus - samples[row]]
            step = solve_ivp(
                compute_rates, times[row : row + 2], start, args=inputs, rtol=1e-7, atol=1e-9
            )
            states.append(step.y[:, -1])
        exact = np.array(states)[:, :2]
        assays = exact * (1 + noise * rng.normal(size=exact.shape))
        assays[rng.random(exact.shape) < 1 / 3] = np.nan
        assays[0] = exact[0]  # the first charge is weighed, not assayed
        columns = {"t": times, "feed": feeds, "T": temperatures, "S_in": FEED_CONCENTRATION}
        if events:
            columns["bolus"], columns["sample"] = np.where(
                [boluses, samples], [boluses, samples], np.nan
            )
        measured = {"X": assays[:, 0].round(4), "S": assays[:, 1].round(4)}
        frames.append(pd.DataFrame({"batch": f"B{run + 1:02}", **columns, **measured}))
    return pd.concat(frames, ignore_index=True)
