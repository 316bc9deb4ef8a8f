"""The fitted model that users hold: tables in, tables out."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from torch import Tensor

from hybridml.config.prediction import IntervalSettings
from hybridml.data.loading import prepare_table
from hybridml.decisions.cases import Observations
from hybridml.decisions.goal import Request
from hybridml.decisions.optimization import optimize
from hybridml.decisions.suggestion import suggest
from hybridml.errors import InputError
from hybridml.model.pipeline import Pipeline
from hybridml.model.sensitivity import Subject, compute_derivatives, compute_significance
from hybridml.model.session import OUTPUTS, Session
from hybridml.model.simulator import PipelineSimulator
from hybridml.model.stages.batch import IntervalOptions
from hybridml.model.storage import load_parts, save_parts
from hybridml.model.stream import Stream
from hybridml.networks.blueprint import Architecture
from hybridml.parts import Part
from hybridml.tables.options import TableOptions
from hybridml.tables.table import Table


class HybridModel(Part, tag="hybrid_model"):
    """A mechanism and what was learned of its error.

    `hybridml.load` returns one, and so does a fitted `HybridRegressor` as its `model_`. With lags,
    balances or feedback, a row's prediction depends on the earlier rows of its group. Every call
    starts from the saved model, and none changes it.

    Attributes
    ----------
    target : str
        The column that it predicts.
    level, side, confidence, group_offsets
        The interval that `predict` gives by default, as it was set in training.

    Examples
    --------
    >>> import numpy as np
    >>> from hybridml import HybridRegressor
    >>> X = pd.DataFrame({"a": np.linspace(1, 3, 40)})
    >>> model = HybridRegressor("gp", "2 * a").fit(X, 2 * X["a"] + np.sin(X["a"])).model_
    >>> row = model.predict(pd.DataFrame({"a": [2.0]})).iloc[0]
    >>> print(f"{row['mechanism']:.2f} + {row['correction']:.2f}, {row['in_domain']}")
    4.00 + 0.91, True
    """

    pipeline: Pipeline
    examples: Tensor  # (rows, numeric inputs): a few training rows, on which an export is checked
    level: float
    side: str = "both"
    confidence: float | None = None
    group_offsets: str = "any"
    corrects: bool = True  # false if the verdict is to use the mechanism alone
    earlier_hashes: list[str] = field(default_factory=list)  # in its stream states of format 2
    observations: Observations | None = None  # None if an earlier version saved the model

    @property
    def target(self) -> str:
        return ", ".join(head.target for head in self.pipeline.heads)

    @property
    def interval(self) -> IntervalOptions:
        return IntervalOptions(self.level, self.side, self.confidence, self.group_offsets)

    def predict(
        self,
        frame: pd.DataFrame,
        level: float | None = None,
        *,
        side: str | None = None,
        confidence: float | None = None,
        always_correct: bool = False,
        group_offsets: str | None = None,
    ) -> pd.DataFrame:
        """Predict each row, with its interval and its domain flag.

        Parameters
        ----------
        frame : DataFrame
            Rows with the columns that the model was trained on.
        level : float, optional
            The share of rows that the interval should cover.
        side : {"both", "lower", "upper"}, optional
            The ends to give. The other column stays empty.
        confidence : float, optional
            Makes the interval a tolerance limit, which covers `level` with this confidence.
        always_correct : bool, default False
            Apply the correction even if the verdict was to use the formula alone.
        group_offsets : {"any", "normal"}, optional
            What a tolerance limit may assume of the distribution of the groups' mean errors.

        Returns
        -------
        DataFrame
            The frame's columns, then mechanism, correction, prediction, lower, upper, in_domain
            and note. A row that cannot be answered is left empty, and its note says why. If the
            frame already has one of these names, the output gets the suffix `_hybrid`. With
            several targets, each is a prefix, as in `X_prediction`.
        """
        model = self.with_options(level, side, confidence, always_correct, group_offsets)
        return append_outputs(frame, model.compute_frame_outputs(frame))

    def with_options(
        self,
        level: float | None = None,
        side: str | None = None,
        confidence: float | None = None,
        always_correct: bool = False,
        group_offsets: str | None = None,
    ) -> Self:
        """The same model with other defaults. The parameters are those of `predict`."""
        requested = zip(
            IntervalOptions._fields, (level, side, confidence, group_offsets), strict=True
        )
        changes = {key: value for key, value in requested if value is not None}
        if not changes and not always_correct:
            return self
        interval = IntervalSettings.parse(self.interval._asdict() | changes).model_dump()
        return replace(self, corrects=self.corrects or always_correct, **interval)

    def without_feedback(self) -> Self:
        """The same model with its lags, but without any use of measurements."""
        heads = [replace(head, feedback=None) for head in self.pipeline.heads]
        return replace(self, pipeline=replace(self.pipeline, heads=heads, state_filter=None))

    def create_session(self) -> Session:
        """For a table that is read in chunks. Every session starts from the saved model."""
        return Session(self.pipeline, self.corrects, self.interval, is_scored=True)

    def compute_outputs(self, table: Table) -> pd.DataFrame:
        """The output columns alone, indexed as the table is."""
        return Session(self.pipeline, self.corrects, self.interval).predict(table).outputs

    def compute_frame_outputs(self, frame: pd.DataFrame) -> pd.DataFrame:
        """As `compute_outputs`, after the preparation that `hybridml predict` gives a file."""
        options = TableOptions(**self.pipeline.inputs.table_options or {})
        # The result has the frame's rows, so tag records are not pivoted.
        prepared = prepare_table(Table.from_frame(frame), replace(options, pivot_names=None))
        return prepared.restore_rows(self.compute_outputs(prepared.table))

    def stream(self, state: str | Path | None = None) -> Stream:
        """Start predicting one row at a time.

        Parameters
        ----------
        state : str or Path, optional
            A file that `Stream.save` wrote, to resume from.

        Returns
        -------
        Stream
        """
        stream = Stream(self.pipeline, self.corrects, self.interval)
        if state is not None:
            stream.load(Path(state), self.earlier_hashes)
        return stream

    def derivatives(self, frame: pd.DataFrame, of: Subject = "prediction") -> pd.DataFrame:
        """The slope of the prediction in each numeric input, through the mechanism too.

        Parameters
        ----------
        frame : DataFrame
            The rows at which to take the slopes.
        of : {"prediction", "correction"}, default "prediction"
            "correction" leaves the mechanism's own slope out. It is the only choice for a
            mechanism that was given as a column.

        Returns
        -------
        DataFrame
            A column for each input and each of its lags, in the training table's units. For
            balances, an input is shifted over the whole run so far, and each measurement that a
            state starts from is an input too. With several targets, each is a prefix, as in
            `X_feed`.
        """
        return compute_derivatives(self.pipeline, self.corrects, Table.from_frame(frame), of)

    def significance(
        self, frame: pd.DataFrame, of: Subject = "prediction", *, draws: int = 20, seed: int = 0
    ) -> pd.Series:
        """Each input's share of the response to noise of a tenth of its spread.

        Parameters
        ----------
        frame : DataFrame
            The rows to disturb, which also set each input's spread.
        of : {"prediction", "correction"}, default "prediction"
            As for `derivatives`.
        draws : int, default 20
            How many times each row is disturbed.
        seed : int, default 0
            The seed of the noise.

        Returns
        -------
        Series
            Percentages by input, which sum to 100 for each target.
        """
        table = Table.from_frame(frame)
        return compute_significance(self.pipeline, self.corrects, table, of, draws, seed)

    def create_simulator(self) -> PipelineSimulator:
        return PipelineSimulator(self.pipeline, self.corrects, self.interval, self.observations)

    def optimize(
        self,
        frame: pd.DataFrame | None = None,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        vary: Mapping[str, Any] | None = None,
        profile: Sequence[str] = (),
        subject_to: Sequence[str] = (),
        extrapolate: bool = False,
    ) -> pd.DataFrame:
        """The best settings for each row, or for balances each run.

        Parameters
        ----------
        frame : DataFrame, optional
            The cases, which give the inputs outside `vary`. The default is typical of training.
        maximize, minimize : str
            A formula of inputs, targets and named terms. For balances, it is read at the last row.
        vary : mapping
            The inputs to choose, each with its range (low, high) or its list of labels.
        profile : sequence of str, optional
            For balances, those of them that take a value on each row.
        subject_to : sequence of str, optional
            Conditions on every row. One on a target holds at the unfavourable end of its interval.
        extrapolate : bool, default False
            Let the optimum leave the domain.

        Returns
        -------
        DataFrame
            What `predict` gives for the chosen inputs. A case without a feasible setting is left
            out with a warning; if that leaves none, InputError names the condition.
        """
        request = Request(maximize, minimize, vary, profile, subject_to, extrapolate)
        result = optimize(self.create_simulator(), request, _to_table(frame))
        for failure in result.failures:
            warnings.warn(failure, stacklevel=2)
        return append_outputs(result.table.cells, result.outputs)

    def suggest(
        self,
        count: int = 1,
        frame: pd.DataFrame | None = None,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        vary: Mapping[str, Any] | None = None,
        profile: Sequence[str] = (),
        subject_to: Sequence[str] = (),
        extrapolate: bool = True,
        candidates: pd.DataFrame | None = None,
        pending: pd.DataFrame | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The next experiments: the most promising, or without an objective the most informative.

        Parameters
        ----------
        count : int, default 1
            How many. For balances, an experiment is a run.
        frame : DataFrame, optional
            One row or run that gives the inputs outside `vary`. The default is typical of training.
        maximize, minimize, vary, profile, subject_to, extrapolate
            As for `optimize`. If no experiment meets a condition at the end of the interval, those
            that are likely to meet it are chosen.
        candidates : DataFrame, optional
            The rows or runs to choose from, in place of `vary`. They keep their index.
        pending : DataFrame, optional
            The experiments that are already under way.
        seed : int, default 0
            The seed of the search within `vary`.

        Returns
        -------
        DataFrame
            What `predict` gives for the chosen inputs, in the order of choice. Without an
            objective, `attrs["standard_errors"]` has each constant's, now and after them.
        """
        request = Request(maximize, minimize, vary, profile, subject_to, extrapolate)
        table, pool, started = map(_to_table, (frame, candidates, pending))
        result = suggest(self.create_simulator(), request, count, table, pool, started, seed)
        experiments = append_outputs(result.table.cells, result.outputs)
        experiments.attrs["standard_errors"] = result.standard_errors
        return experiments

    def save(self, folder: str | Path) -> None:
        """Write the model for `hybridml.load` and `hybridml predict`.

        Parameters
        ----------
        folder : str or Path
            It gets model.json and tensors.safetensors. An earlier model there is replaced.
        """
        save_parts(self, Path(folder))


def _to_table(frame: pd.DataFrame | None) -> Table | None:
    if frame is not None and not isinstance(frame, pd.DataFrame):
        raise InputError(f"a table should be a DataFrame, and not a {type(frame).__name__}")
    return None if frame is None else Table.from_frame(frame)


def append_outputs(cells: pd.DataFrame, outputs: pd.DataFrame) -> pd.DataFrame:
    names = resolve_output_names(cells.columns, outputs.columns)
    return pd.concat([cells, outputs.set_axis([*names.values()], axis=1)], axis=1)


def resolve_output_names(
    existing: Iterable[object], outputs: Iterable[str] = OUTPUTS
) -> dict[str, str]:
    """Each output's column name. Spreadsheets and databases ignore letter case, so we do too."""
    lowered = {str(name).lower() for name in existing}
    names = {}
    for output in outputs:
        names[output] = output
        while names[output].lower() in lowered:
            names[output] += "_hybrid"
    return names


def load(
    folder: str | Path,
    *,
    mechanism: Callable[..., Any] | None = None,
    network: Architecture | None = None,
) -> HybridModel:
    """Open a saved model. Loading never runs code that the files name.

    Parameters
    ----------
    folder : str or Path
        A run's directory, its `model/` directory, or a directory that `save` wrote.
    mechanism : callable, optional
        Your own function, if the model was trained with one.
    network : class, optional
        Your own network class, likewise.

    Returns
    -------
    HybridModel

    Examples
    --------
    >>> import numpy as np
    >>> from hybridml import HybridRegressor
    >>> X = pd.DataFrame({"a": np.linspace(1, 3, 20)})
    >>> HybridRegressor("gp", "2 * a").fit(X, (X["a"] ** 2).rename("y")).save("squares")
    >>> load("squares").target
    'y'
    """
    folder = Path(folder)
    model = load_parts(folder / "model" if (folder / "model").is_dir() else folder, network)
    if not isinstance(model, HybridModel):
        raise InputError(f"the files in {folder} hold no whole model")
    model.pipeline.physics.mechanism.attach_function(mechanism)
    return model
