import numpy as np
import pandas as pd

from hybridml.data.messages import RowMessages
from hybridml.data.timeline import Timeline
from hybridml.data.timestamps import Timestamps
from hybridml.tables.table import Table


def fit_timeline(cells):
    """The timeline of a time column, its rows in time order, and the steps between them."""
    table = Table(pd.DataFrame({"t": cells}))
    stamps = Timestamps.from_table(table, "t", None, (), RowMessages(len(cells)))
    (rows,) = stamps.sequences
    steps = np.diff(stamps.monotonic_times[rows])
    return Timeline.fit(table, "t", None, stamps, steps), rows.tolist(), steps


def test_the_hour_that_the_clocks_repeat_keeps_its_order():
    stamps = pd.date_range("2023-10-28 23:00", periods=30, freq="10min", tz="UTC")
    local = stamps.tz_convert("Europe/Berlin").tz_localize(None)
    timeline, rows, steps = fit_timeline(local)
    assert rows == list(range(30))
    assert "clocks go back" in timeline.describe_steps(steps)[0]
    assert fit_timeline(local + pd.Timedelta("1D"))[1] != rows  # on a Monday, the rows are sorted


def test_irregular_steps_are_reported_and_are_not_gaps():
    times = np.append(np.random.default_rng(0).uniform(20, 100, 500), 5_000).cumsum()
    timeline, _, steps = fit_timeline(times)
    gaps, irregular = timeline.describe_steps(steps)
    assert "after 1 gap" in gaps
    assert "irregular" in irregular
