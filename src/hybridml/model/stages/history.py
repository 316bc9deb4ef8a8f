"""The history stage: lags, moving means and held inputs."""

from collections.abc import Sequence

import torch

from hybridml.data.timeline import Timeline
from hybridml.data.windows import LagWindow, create_history_step
from hybridml.kernels.online import history
from hybridml.kernels.online.step import Step
from hybridml.model.stages.base import Stage, State
from hybridml.model.stages.batch import Batch, LaggedInputs

MAX_INTERPOLATION_FACTOR = 2  # a row whose error grows by more is flagged
FILLED_INPUT = ", so its last reading is used"
SHORT_HISTORY = "history is short, so the interval is wider"


class History(Stage, tag="history"):
    """Its state is a buffer of the group's latest rows, of bounded size."""

    timeline: Timeline
    columns: list[str]
    windows: list[LagWindow]  # the first are the present values of `columns`
    names: dict[str, int]  # the windows that later stages read as columns, by their index
    max_factor: float = 1.0  # on the interval's width, for a row without any history
    # Across ticks longer than `usual_ticks`, the squared error grows by this fraction for each unit
    # of the variance that `Readings.interpolate_windows` returns.
    interpolation_cost: float = 0.0
    usual_ticks: float = 1.0

    def __post_init__(self) -> None:
        self.windows = [LagWindow(*window) for window in self.windows]  # JSON holds them as lists
        self._lagged = [self.windows[k] for k in self.names.values() if self.windows[k].reach]
        self._steps: dict[float, Step] = {}  # by `usual_ticks`, which training sets late

    @property
    def step(self) -> Step:
        if self.usual_ticks not in self._steps:
            self._steps[self.usual_ticks] = create_history_step(
                self.timeline, self.columns, self.windows, self._lagged, self.usual_ticks
            )
        return self._steps[self.usual_ticks]

    @property
    def sparse_note(self) -> str:
        step = self.timeline.describe_step()
        return f"the rows are too far apart for the model's lags, which need one every {step}"

    def create_state(self) -> State:
        return history.create_history_state(len(self.columns))._asdict()

    @staticmethod
    def get_latest_time(state: State) -> float:
        return float(state["counters"][history.LATEST_TIME])

    def run(self, states: Sequence[State], batch: Batch) -> None:
        rows = batch.rows
        # Balances are integrated through a stop.
        ends_history = torch.as_tensor(rows.is_excluded & (not self.timeline.continuous)).double()
        inputs = [torch.as_tensor(rows.times), ends_history, *map(batch.values.get, self.columns)]
        results = rows.run_step(self.step, states, torch.stack(inputs, 1))  # type: ignore[arg-type]
        windows, statistics = results[:, history.FIRST_WINDOW :], results.T
        rows.lagged = LaggedInputs(
            windows, statistics[history.ROW_NUMBER], statistics[history.CLOCK]
        )
        columns = windows.T[torch.tensor([*self.names.values()], dtype=torch.long)].contiguous()
        batch.values |= dict(zip(self.names, columns.unbind(), strict=True))

        if rows.has_any(rows.messages.mask):
            is_filled = rows.messages.mask & rows.to_mask(statistics[history.IS_COMPLETE] > 0)
            is_filled = is_filled & rows.has_labels & ~rows.is_excluded
            rows.messages.extend(is_filled, FILLED_INPUT)
            rows.is_valid = rows.is_valid | is_filled
        missing_fraction = statistics[history.MISSING_FRACTION]
        batch.add_note(rows, missing_fraction > 0, SHORT_HISTORY)
        batch.history_factor = 1 + missing_fraction * (self.max_factor - 1)
        if self._lagged:
            variance = statistics[history.INTERPOLATION_VARIANCE]
            factor = (1 + self.interpolation_cost * variance).sqrt()
            batch.history_factor = batch.history_factor * factor
            is_sparse = statistics[history.IS_SPARSE] > 0
            batch.is_coarse = (factor > MAX_INTERPOLATION_FACTOR) | is_sparse
            batch.add_note(rows, batch.is_coarse, self.sparse_note)


class SteadyState(Stage):
    """Replaces the history stage: each lag and moving mean is its column's present value."""

    sources: dict[str, str]  # the column of each window, by the window's name
    timeline: None = None

    def forward(self, batch: Batch) -> None:
        batch.values = {name: batch.values[x] for name, x in self.sources.items()} | batch.values
