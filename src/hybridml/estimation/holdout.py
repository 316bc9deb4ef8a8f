"""Splits a table, fits on the training rows, and predicts the test rows once."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.data.loading import prepare_training_table
from hybridml.data.messages import RowMessages
from hybridml.data.screening import detect_sentinels, find_sentinel_rows
from hybridml.estimation.feedback.fit import create_delayed_measurements
from hybridml.estimation.fit import create_dataset, fit
from hybridml.estimation.result import FitResult
from hybridml.evaluation.baselines import WITHOUT_FEEDBACK
from hybridml.evaluation.comparison import Comparison
from hybridml.learners.task import Monitor
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.session import OUTPUTS, name_output
from hybridml.tables.table import Table


@dataclass(frozen=True)
class TargetEvaluation:
    """One target's scored test rows. The frames are indexed by position in the table."""

    dataset: Dataset
    predictions: pd.DataFrame  # with the columns of `TargetFit.out_of_fold`
    outputs: pd.DataFrame  # the `OUTPUTS` of the saved model, without a prefix
    test_sets: np.ndarray  # (rows,): the number of each row's test set; several under kfold
    excluded: pd.Series  # why each other test row is not scored


@dataclass(frozen=True)
class Evaluation:
    fit: FitResult
    dataset: Dataset  # the training rows and the test rows
    table: Table  # as it was predicted
    outputs: pd.DataFrame  # of the test rows as `predict` gives them, indexed by position
    targets: list[TargetEvaluation]
    groups: pd.Series | None  # the label of each of the table's rows
    left_out: pd.DataFrame  # row (as the user numbers it), left_out_of, reason

    def compare(self) -> tuple[str, Comparison] | None:
        """The test rows, or if a target has none, the out-of-fold rows; and which it is."""
        unit = self.fit.targets[0].head.unit if len(self.targets) == 1 else None
        for kind, frames in (
            ("test", [target.predictions for target in self.targets]),
            ("out-of-fold", [target.out_of_fold for target in self.fit.targets]),
        ):
            if all(len(frame) for frame in frames):
                return kind, Comparison(frames, self.dataset.plan, unit, self.dataset.mechanism)
        return None


def evaluate(table: Table, settings: Settings, target: str, monitor: Monitor) -> Evaluation:
    table = prepare_training_table(table, settings.data)
    dataset, errors = create_dataset(table, settings, target)
    tests, is_kfold = dataset.plan.tests, dataset.plan.kind == "kfold"
    held_out = tests[0] if tests and not is_kfold else np.zeros(len(table.cells), bool)
    training, test = dataset.split_rows(held_out)
    final = fit(training, settings, monitor)
    trials = [(final, test)]
    if is_kfold:
        quiet = replace(monitor, loggers=(), curves=False, checkpoints=None, profiles=False)
        trials = [(fit(a, settings, quiet), b) for a, b in map(dataset.split_rows, tests)]

    groups = None
    if settings.data.group is not None:
        groups = table.read_labels(
            table.find_header(settings.data.group, "data.group")
        ).reset_index(drop=True)
    if dataset.series is not None:  # a row without a measurement serves as history
        labels = [
            table.read_labels(header, settings.data.missing_values) for header in dataset.targets
        ]
        errors.mask &= np.any([column != "" for column in labels], axis=0)
        table = table if settings.data.keep_suspects else _blank_sentinels(table, dataset)
    outputs = [_predict_rows(result.model, rows, table) for result, rows in trials]
    targets = [
        _evaluate_target(index, dataset, trials, outputs, table, settings)
        for index in range(len(dataset.targets))
    ]
    left_out = _list_left_out(table, errors, final.excluded, pd.concat(x.excluded for x in targets))
    return Evaluation(
        final, dataset, table, pd.concat(outputs).sort_index(), targets, groups, left_out
    )


def select_outputs(model: HybridModel, outputs: pd.DataFrame, index: int) -> pd.DataFrame:
    """The `OUTPUTS` of one target, without their prefix."""
    columns = [name_output(model.pipeline.heads, index, name) for name in OUTPUTS]
    return outputs[columns].set_axis(list(OUTPUTS), axis=1)


def _blank_sentinels(table: Table, dataset: Dataset) -> Table:
    """A code for no reading would spoil the later rows of its group, which are scored."""
    cells = table.cells.copy(deep=False)
    for header in {*dataset.inputs.numeric, *dataset.targets}:
        values = table.read_numbers(header, dataset.inputs.missing_values)
        rows = np.flatnonzero(np.isfinite(values))
        if len(coded := rows[detect_sentinels(values[rows])]):
            values[coded] = np.nan
            cells[header] = values
    return replace(table, cells=cells)


def _predict_rows(model: HybridModel, rows: Dataset, table: Table) -> pd.DataFrame:
    """A model with history replays the whole table, just as `predict` would."""
    if rows.series is None:
        # The rows meet `data.where`, whose columns the frame may lack.
        model = replace(model, pipeline=replace(model.pipeline, row_filter=None))
        frame = rows.frame
        if groups := model.pipeline.physics.groups:
            frame = frame.assign(**{groups.column: rows.group_labels})
        return model.compute_outputs(Table(frame))
    return model.compute_outputs(table).iloc[rows.positions].set_axis(rows.frame.index)


def _evaluate_target(
    index: int,
    dataset: Dataset,
    trials: list[tuple[FitResult, Dataset]],
    trial_outputs: list[pd.DataFrame],
    table: Table,
    settings: Settings,
) -> TargetEvaluation:
    dataset, frames, saved = dataset.select_target(index), [], []
    for number, ((result, test), outputs) in enumerate(zip(trials, trial_outputs, strict=True)):
        rows = test.select_target(index)
        saved.append(select_outputs(result.model, outputs, index).loc[rows.positions])
        columns = _predict_baselines(result, index, dataset, rows, table, saved[-1], settings)
        frames.append(columns.assign(test_set=number))
    predictions, outputs = (pd.concat(parts).sort_index() for parts in (frames, saved))

    # A test row is scored however far off it is, unless it holds a code for no reading.
    excluded = outputs["note"][outputs["prediction"].isna()]
    if not settings.data.keep_suspects:
        sentinels = find_sentinel_rows(dataset)
        coded = sentinels.as_series(dataset.frame.index)[sentinels.mask]
        excluded = coded[coded.index.isin(outputs.index)].combine_first(excluded)
    predictions, outputs = predictions.drop(excluded.index), outputs.drop(excluded.index)
    scored = dataset.select_rows(dataset.frame.index.isin(predictions.index))
    test_sets = predictions.pop("test_set").to_numpy()
    return TargetEvaluation(scored, predictions, outputs, test_sets, excluded)


def _predict_baselines(
    result: FitResult,
    index: int,
    dataset: Dataset,
    rows: Dataset,
    table: Table,
    outputs: pd.DataFrame,
    settings: Settings,
) -> pd.DataFrame:
    """The truth of the test `rows`, the hybrid whatever the verdict, and each baseline."""
    model, target, delay = result.model, result.targets[index], settings.data.delay
    if not model.corrects and not delay:
        corrected = model.with_options(always_correct=True)
        outputs = select_outputs(model, _predict_rows(corrected, rows, table), index)
    constant, mechanism = float(np.median(target.dataset.truth)), outputs["mechanism"].to_numpy()
    frame = pd.DataFrame({"truth": rows.truth, "hybrid": outputs["prediction"]})
    frame["mechanism"] = mechanism if target.task.has_mechanism else constant
    if target.refit is not None:
        frame["refit"] = target.refit(mechanism)
    if not delay or dataset.series is None:
        return frame
    ordered = dataset.select_rows(dataset.series.find_indices(dataset.positions).argsort())
    static = select_outputs(model, _predict_rows(model.without_feedback(), ordered, table), index)
    delayed = create_delayed_measurements(ordered, delay)
    prediction = static["prediction"].to_numpy()
    if model.pipeline.state_filter:
        baselines = delayed.predict_run_baselines(prediction, constant, target.bias_gain)
    else:
        formula = static["mechanism"].to_numpy() if target.task.has_mechanism else None
        baselines = delayed.predict_baselines(formula, constant, target.bias_gain)
        baselines[WITHOUT_FEEDBACK] = prediction
    return frame.join(pd.DataFrame(baselines, ordered.frame.index))


def _list_left_out(
    table: Table, errors: RowMessages, training: pd.Series, test: pd.Series
) -> pd.DataFrame:
    invalid = errors.as_series(pd.RangeIndex(len(table.cells)))[errors.mask]
    rows = table.cells.index
    return pd.concat(
        pd.DataFrame(
            {"row": rows[reasons.index.to_numpy(int)], "left_out_of": part, "reason": reasons}
        )
        for part, reasons in {"all": invalid, "training": training, "test scores": test}.items()
    ).sort_index(kind="stable")
