"""`data=plant`: a simulated historian export, which needs no download."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

ROW_COUNT = 4_320  # thirty days at ten minutes
LAB_INTERVAL = 6  # rows
WARM_UP_ROWS = 100  # rows that are simulated before the export starts


def simulate_plant() -> pd.DataFrame:
    """A distillation column whose top impurity responds to its inputs with a delay, and drifts.

    The feed has a dead time of 60 minutes, and the reflux one of 30 minutes and a 50-minute holdup.
    The trays foul over the month. The lab samples hourly. There is one gap, one brief sensor
    outage, and one lab value that is ten times too large.
    """
    rng = np.random.default_rng(0)

    def simulate_ar1(mean: float, deviation: float, correlation: float) -> np.ndarray:
        innovations = rng.normal(
            0, deviation * (1 - correlation**2) ** 0.5, WARM_UP_ROWS + ROW_COUNT
        )
        return mean + np.asarray(lfilter([1], [1, -correlation], innovations))

    feed, reflux = simulate_ar1(100, 5, 0.9), simulate_ar1(2.5, 0.2, 0.9)
    temperature, pressure = simulate_ar1(62, 1.0, 0.95), simulate_ar1(7.0, 0.1, 0.98)
    fouling = np.linspace(0, 0.25, len(feed)) + simulate_ar1(0, 0.08, 0.998)
    held_reflux = pd.Series(reflux).rolling(5).mean().shift(3).to_numpy()
    exponent = 0.12 * (temperature - 62) - 0.9 * (held_reflux - 2.5) - 0.8 * (pressure - 7)
    exponent += 0.025 * (np.roll(feed, 6) - 100) + fouling + rng.normal(0, 0.015, len(feed))

    columns = {"feed": feed, "reflux": reflux, "top_temperature": temperature, "pressure": pressure}
    frame = pd.DataFrame(columns | {"impurity": 1.2 * np.exp(exponent)})
    frame = frame.iloc[WARM_UP_ROWS:].reset_index(drop=True).round(3)
    frame.loc[frame.index % LAB_INTERVAL > 0, "impurity"] = np.nan
    frame.loc[1_200, "impurity"] *= 10
    frame.loc[3_301:3_302, "pressure"] = np.nan
    stamps = pd.date_range("2024-05-01", periods=ROW_COUNT, freq="10min").strftime("%Y-%m-%d %H:%M")
    frame.insert(0, "time", stamps)
    return frame.drop(range(1_500, 1_572)).reset_index(drop=True)
