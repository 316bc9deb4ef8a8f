"""Scores a saved model on new rows that carry measurements, and says when to retrain."""

from collections import Counter

import numpy as np

from hybridml.data.screening import detect_sentinels
from hybridml.model.data_faults import BLANK_INPUTS, find_data_faults
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.percentages import format_coverage
from hybridml.model.session import TablePrediction, name_output
from hybridml.tables.table import Table

MIN_ROWS = 30
MAX_ERROR_RATIO = 1.5  # of the MAE to that in training
MAX_BIAS_RATIO = 0.6  # of the bias to the MAE
MAX_FLAGGED_FRACTION = 0.25
OUTLIER_RATIO = 10  # errors are capped at this multiple of the MAE in training
MAX_FAULTY_FRACTION = 0.02  # more faulty rows than this can corrupt the feedback on the others


class DriftMonitor:
    """Running totals over one target's measured rows, in a table that is read in chunks.

    The advice rests on the rows that no fault of the data affects.
    """

    def __init__(self, model: HybridModel, target_index: int) -> None:
        heads, history = model.pipeline.heads, model.pipeline.history
        self._model, self._head, self._index = model, heads[target_index], target_index
        names = ("prediction", "lower", "upper", "in_domain", "note")
        self._columns = [name_output(heads, target_index, name) for name in names]
        self._training = self._head.validation or {}
        self._reach = max((x.reach for x in history.windows), default=0) if history else 0
        self._row_count = 0
        self._totals: Counter[str] = Counter()
        self._valid_totals: Counter[str] = Counter()  # without the rows that a fault affects
        self._fault_counts: Counter[str] = Counter()

    def update(self, result: TablePrediction, table: Table) -> None:
        """`result` is the prediction of `table`."""
        truth = result.new_measurements[:, self._index]
        *numbers, notes = (result.outputs[column] for column in self._columns)
        prediction, lower, upper, in_domain = (column.to_numpy(float) for column in numbers)
        is_scored, errors = np.isfinite(truth + prediction), prediction - truth
        is_flagged = np.isfinite(prediction) & (in_domain == 0)
        faults = find_data_faults(self._model, table, notes, is_flagged)
        # A faulty input also affects the later rows whose lags read it.
        fault_totals = np.any([np.zeros_like(is_scored), *faults.values()], 0).cumsum()
        is_affected = fault_totals > np.pad(fault_totals, (self._reach + 1, 0))[: len(truth)]
        is_code = is_scored.copy()
        is_code[is_scored] = detect_sentinels(truth[is_scored])
        faults[f"'{self._head.target}' holds a code for no reading"] = is_code
        self._fault_counts += Counter({name: int(mask.sum()) for name, mask in faults.items()})
        self._row_count += len(truth)

        # One wrong lab value must not decide the advice.
        cap = OUTLIER_RATIO * (self._training.get("mae") or np.inf)
        terms = {
            "rows": np.ones(len(truth)),
            "mae": np.abs(errors),
            "bias": errors,
            "capped_mae": np.abs(errors).clip(max=cap),
            "capped_bias": errors.clip(-cap, cap),
            "bounded": np.isfinite(lower) | np.isfinite(upper),
            "missed": (truth < lower) | (truth > upper),
            "flagged": is_flagged,
        }
        is_valid = is_scored & ~is_affected & ~is_code
        for totals, rows in ((self._totals, is_scored), (self._valid_totals, is_valid)):
            totals.update({name: values[rows].sum() for name, values in terms.items()})

    def describe(self) -> list[str]:
        """The faults, the scores beside those in training, and the advice."""
        faults = [f"{name} on {_format_rows(n)}" for name, n in self._fault_counts.most_common()]
        lines = [f"Faults in the data: {'; '.join(faults)}."] if faults else []
        if not (row_count := int(self._totals["rows"])):
            return lines
        means = {name: total / row_count for name, total in self._totals.items()}

        def format_score(key: str, spec: str) -> str:
            reference = f" ({self._training[key]:{spec}} at training)" if self._training else ""
            return f"{means[key]:{spec}}{reference}"

        scores = f"MAE {format_score('mae', '.3g')}, bias {format_score('bias', '+.3g')}"
        if means["bounded"]:
            coverage = format_coverage(1 - means["missed"])
            scores += f", coverage {coverage} ({100 * self._model.level:g}% intended)"
        rows = f"{_format_rows(row_count)} with a measurement of '{self._head.target}'"
        if not (pipeline := self._model.pipeline).has_feedback:
            lines += pipeline.physics.describe_unused_measurements(self._head.target)
        return [*lines, f"On {rows}: {scores}.", self._give_advice()]

    def _give_advice(self) -> str:
        row_count = int(self._valid_totals["rows"])
        fix_first = "Correct the faults in the data first; they say nothing about the model."
        if row_count < MIN_ROWS:
            is_faulty = self._totals["rows"] >= MIN_ROWS
            return (
                fix_first
                if is_faulty
                else f"It takes {MIN_ROWS} such rows to tell whether to retrain."
            )
        means = {name: total / row_count for name, total in self._valid_totals.items()}
        training_mae, miss_rate = self._training.get("mae"), 1 - self._model.level
        mae, bias = means["capped_mae"], means["capped_bias"]
        reasons = []
        if training_mae and mae > MAX_ERROR_RATIO * training_mae:
            reasons.append(f"the error is {means['mae'] / training_mae:.1f} times that at training")
        if training_mae and abs(bias) > MAX_BIAS_RATIO * max(mae, training_mae):
            reasons.append(f"the predictions run too {'high' if bias > 0 else 'low'}")
        if means["missed"] > 1.5 * miss_rate + 2 * (miss_rate / row_count) ** 0.5:
            reasons.append("the intervals miss too often")
        if means["flagged"] > MAX_FLAGGED_FRACTION:
            reasons.append(f"{means['flagged']:.0%} of these rows are outside the training domain")
        faulty_count = self._fault_counts.total() - self._fault_counts[BLANK_INPUTS]
        if reasons and faulty_count > MAX_FAULTY_FRACTION * self._row_count:
            return fix_first
        if reasons:
            return f"Retrain with these rows included: {', and '.join(reasons)}."
        if training_mae and means["mae"] > MAX_ERROR_RATIO * training_mae:
            return "A few very large errors raise that MAE: check those measurements first."
        return "Nothing here calls for retraining."


def _format_rows(row_count: int) -> str:
    return f"{row_count:,} row{'s' * (row_count > 1)}"
