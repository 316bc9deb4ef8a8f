"""The scikit-learn face. It calls the same `fit` as the command, with the same YAML defaults."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from hybridml.config.presets import make_settings
from hybridml.config.unknowns import has_balances
from hybridml.data.censoring import SIDES
from hybridml.data.loading import prepare_training_table
from hybridml.errors import InputError
from hybridml.estimation.fit import create_dataset, fit
from hybridml.estimation.holdout import select_outputs
from hybridml.tables.table import Table

GROUP_COLUMN, TARGET_COLUMN = "(group)", "(target)"
COMMAND_ONLY = re.compile(
    r"split(?!\.seed)\b.*|logger\b.*|out|data(\.(path|sheet|decimal|encoding|delimiter|header))?"
)


class HybridRegressor(RegressorMixin, BaseEstimator):
    """A mechanism plus a learned correction, as a scikit-learn regressor.

    The parameters are the settings of `hybridml train`, and None means the model's default. The
    columns of an array are called x0, x1 and so on.

    Parameters
    ----------
    model : str, optional
        The learner, such as "auto", "gp", "trees" or "mlp". The default is "rpcate", or "learn"
        for equations with `learn(...)` or states.
    mechanism : str or callable, optional
        A formula, a built-in, a column of X, or a function of NumPy arrays.
    features : sequence of str, optional
        Columns and formulas. By default, every column of X that has no other job.
    correction : {"auto", "additive", "ratio"}, default "auto"
        What is learned. "auto" is the ratio for a positive target that spans decades.
    sort_by : str, optional
        The feature by which RP-CATE and the sequence models sort the rows.
    w, N : int, optional
        The window and the number of blocks.
    lr, steps, batch_rows : optional
        A network's peak learning rate, its optimiser steps, and the most rows in a step.
    members : int, optional
        The number of validation folds, which are also a network's members.
    seed : int, default 0
        The seed of the training.
    options : mapping, optional
        Any other setting by its dotted key, such as {"data.constants": {"A": 1.0}}.

    Attributes
    ----------
    model_ : HybridModel
        The fitted model, which also gives intervals and the domain flag.
    gain_ : Gain or None
        The out-of-fold drop in MAE: its `mean`, its `uncertainty`, and whether it is `clear`.
    constants_ : dict of str to Estimate
        The fitted constants, each with a `value`, a `standard_error`, the `lower` and `upper` ends
        of its 95% interval, and with `per_group` its `group_sd` and its values by group, `groups`.
    notes_ : list of str
        What the fit has to say, such as the rows and columns that it left out.

    Examples
    --------
    >>> X = pd.DataFrame({"a": np.linspace(1, 3, 40)})
    >>> estimator = HybridRegressor("gp", mechanism="2 * a").fit(X, 2 * X["a"] + np.sin(X["a"]))
    >>> estimator.gain_.clear
    True
    >>> estimator.predict(pd.DataFrame({"a": [2.0]})).round(2)
    array([4.91])
    """

    def __init__(
        self,
        model: str | None = None,
        mechanism: str | Callable[..., Any] | None = None,
        *,
        features: Sequence[str] | None = None,
        correction: str = "auto",
        sort_by: str | None = None,
        w: int | None = None,
        N: int | None = None,
        lr: float | None = None,
        steps: int | None = None,
        batch_rows: int | None = None,
        members: int | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.mechanism = mechanism
        self.features = features
        self.correction = correction
        self.sort_by = sort_by
        self.w = w
        self.N = N
        self.lr = lr
        self.steps = steps
        self.batch_rows = batch_rows
        self.members = members
        self.seed = seed
        self.options = options

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on all rows.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The inputs, with no missing cell.
        y : array of shape (rows,)
            The measured target. With lags, feedback or balances, X and y may have blanks. Balances
            take a named Series, or a DataFrame of several targets, as does a formula with constants
            and a term for each. With constants, a result may be a limit such as "<0.5".
        groups : array of shape (rows,), optional
            Labels that keep the rows of one experiment in one validation fold.
        """
        if y is None:
            raise ValueError("HybridRegressor requires y to be passed, but the target y is None")
        frame = self._read_inputs(X, reset=True)
        targets = _read_targets(frame, y, has_balances(self.mechanism))
        group = None if groups is None else _name_group_column(groups, frame)
        settings = make_settings(self._list_overrides(list(targets), group))
        columns = targets | ({} if group is None else {group: np.asarray(groups)})
        function = self.mechanism if callable(self.mechanism) else None
        table = prepare_training_table(Table.from_frame(frame.assign(**columns)), settings.data)
        row_labels = table.cells.index
        dataset, errors = create_dataset(table, settings, next(iter(targets)), function, True)
        if len(dataset.targets) < len(targets):
            raise InputError(
                f"y has {len(targets)} columns, but several targets need balances, or a formula "
                f"with data.constants that has a term named after each"
            )
        # Preparing the table, which leaves a note, may blank the target on valid rows.
        is_invalid = errors.mask & dataset.plan.available if table.notes else errors.mask
        if dataset.condition:
            is_invalid = is_invalid & ~dataset.condition.match_notes(errors.as_series(row_labels))
        # A caller who passes arrays can clean them, unless the rows must stay as history.
        if is_invalid.any() and dataset.series is None:
            row = int(is_invalid.argmax())
            raise InputError(f"row {row_labels[row]} (NaN, inf or text?): {errors.text[row]}")
        result = fit(dataset, settings)
        self.model_, self.gain_, self.constants_ = result.model, result.gain, result.constants
        self.notes_ = table.notes + result.notes + dataset.plan.notes
        self.notes_ += [f"left out row {row_labels[i]}: {x}" for i, x in result.excluded.items()]
        if not self.features:
            self.notes_ += [
                f"left out '{h}': {x}" for h, x in result.dataset.unused_columns.items()
            ]
        if not result.model.corrects:
            baseline = result.verdict.baseline
            self.notes_.append(
                f"the correction does not clearly beat {baseline}, and is not applied"
            )
        return self

    def predict(self, X: Any, groups: Any = None) -> np.ndarray:
        """The predictions alone. `model_.predict(frame)` adds the intervals and the domain flag.

        X holds no measurements, so a soft sensor gives feedback only through `model_.predict`.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The same columns as in `fit`. For balances, also those that the states start from.
        groups : array of shape (rows,), optional
            As in `fit`. A model with history or states needs them if X holds several groups.
            They also select each group's values of `per_group` constants.

        Returns
        -------
        ndarray of shape (rows,), or (rows, targets) for several
            NaN for a row that does not meet `data.where`.
        """
        check_is_fitted(self)
        frame, model = self._read_inputs(X, reset=False), self.model_
        timeline, effects = model.pipeline.timeline, model.pipeline.physics.groups
        column = effects.column if effects else timeline.group if timeline else None
        if groups is not None and column:
            frame = frame.assign(**{column: np.asarray(groups)})
        outputs, columns = model.compute_frame_outputs(frame), []
        for index in range(len(model.pipeline.heads)):
            target = select_outputs(model, outputs, index)
            notes = target["note"][target["prediction"].isna()]
            if row_filter := model.pipeline.row_filter:
                notes = notes[~row_filter.condition.match_notes(notes)]
            if len(notes):
                raise InputError(f"row {notes.index[0]} of X (NaN, inf or text?): {notes.iloc[0]}")
            columns.append(target["prediction"].to_numpy(copy=True))
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    def save(self, folder: str | Path) -> None:
        """Write the model as the command does, for `hybridml.load` and `hybridml predict`."""
        check_is_fitted(self)
        self.model_.save(folder)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.correction == "ratio"
        return tags

    def _read_inputs(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            # A model with history finds its columns by name, and may need some that y had.
            if reset or self.model_.pipeline.history is None:
                validate_data(self, X, reset=reset, skip_check_array=True)
            return X
        array = validate_data(
            self, X, reset=reset, dtype=float, ensure_min_samples=2 if reset else 1
        )
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(array.shape[1])])
        return pd.DataFrame(array, columns=names)

    def _list_overrides(self, targets: list[str], group: str | None) -> dict[str, Any]:
        options = dict(self.options or {})
        if ignored := [key for key in options if COMMAND_ONLY.fullmatch(key)]:
            raise InputError(
                f"{ignored[0]} has no effect here: the estimator fits all the rows of X"
            )
        keys = ("model", "correction", "w", "N", "lr", "steps", "batch_rows", "members", "seed")
        overrides = {key: getattr(self, key) for key in keys} | {
            "data.target": targets,
            "split": "none",
            "data.features": None if self.features is None else list(self.features),
            "data.mechanism": None if callable(self.mechanism) else self.mechanism,
            "data.sort_by": self.sort_by,
            "data.group": group,
        }
        return {key: value for key, value in overrides.items() if value is not None} | options


def _read_targets(frame: pd.DataFrame, y: Any, may_repeat: bool) -> dict[str, np.ndarray]:
    """The columns of y, by the names under which they join X.

    With `may_repeat`, X may hold them too, as balances need their start values in `predict`.
    """
    names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    cells = np.asarray(y)
    if cells.dtype.kind in "OU" and any(str(cell)[:1] in SIDES for cell in cells.flat):
        y = cells.astype(object)
    else:
        y = check_array(
            y, ensure_2d=False, input_name="y", dtype=float, ensure_all_finite="allow-nan"
        )
    check_consistent_length(frame, y)
    if len(names) > 1:
        return dict(zip(map(str, names), y.T, strict=True))
    truth = column_or_1d(y, warn=not isinstance(names[0], str))
    name = names[0] if isinstance(names[0], str) else TARGET_COLUMN
    if name in frame and not may_repeat:
        if np.array_equal(frame[name], truth):
            raise InputError(f"the target '{name}' is also a column of X")
        name = TARGET_COLUMN  # pandas passes a column's name on to what is computed from it
    return {name: truth}


def _name_group_column(groups: Any, frame: pd.DataFrame) -> str:
    """A Series keeps its name, so that a table with that column can be predicted."""
    name = getattr(groups, "name", None)
    is_free = isinstance(name, str) and (name not in frame or np.array_equal(frame[name], groups))
    return str(name) if is_free else GROUP_COLUMN
