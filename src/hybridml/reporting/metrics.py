"""The content of metrics.json."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from hybridml.data.dataset import Dataset
from hybridml.data.neighbours import describe_autocorrelation
from hybridml.estimation.holdout import Evaluation, TargetEvaluation
from hybridml.estimation.result import TargetFit
from hybridml.evaluation.baselines import describe_drift
from hybridml.evaluation.coverage import compute_coverage
from hybridml.evaluation.limits import compare_margins, compute_formula_limit, describe_limit
from hybridml.evaluation.metrics import METRIC_NAMES, Scores
from hybridml.evaluation.targets import combine_scores, score_arrays

MAX_CENSORED_FRACTION = 0.03
# The keys of each target's scores: on the test rows and out of fold, for each of these columns.
SCORE_KEYS = {
    "hybrid": ("hybrid", "validation"),
    "mechanism": ("mechanism", "mechanism_validation"),
    "refit": ("refit", "refit_validation"),
}


def compute_metrics(result: Evaluation) -> dict[str, Any]:
    """With several targets, the top level has geometric means of the scores under `targets`."""
    fit, dataset, pipeline = result.fit, result.dataset, result.fit.model.pipeline
    pairs = list(zip(fit.targets, result.targets, strict=True))
    targets = {
        target_fit.head.name: _score_target(result, target_fit, test) for target_fit, test in pairs
    }
    first, *others = targets.values()
    overall = dict.fromkeys(first) | {"rivals": {}} if others else first
    keys = [key for pair in SCORE_KEYS.values() for key in pair]
    overall = overall | {
        key: combine_scores([scores[key] for scores in targets.values()]) for key in keys
    }
    folds = _score_test_sets(result) if dataset.plan.kind == "kfold" else None
    test_outputs = pd.concat(target.outputs for target in result.targets)
    measured = pd.DataFrame(dataset.measured)
    return {
        "target": fit.model.target,
        **overall,
        "targets": targets,
        "members": [] if folds or others or dataset.series else _score_members(result),
        "folds": folds,
        "fold_spread": folds and _compute_spread(folds),
        "verdict": _summarize_verdict(result),
        "relative_scores_reliable": bool(((measured.min() > 0) | (measured.max() < 0)).all()),
        "split": dataset.plan.kind,
        "correction": "ratio" if fit.targets[0].task.ratio else "additive",
        "rows": {
            "train": len({row for target in fit.targets for row in target.dataset.positions}),
            "test": test_outputs.index.nunique(),
            "left_out": result.left_out.index.nunique(),
            "out_of_domain": test_outputs.index[~test_outputs["in_domain"]].nunique(),
        },
        "runs": {
            "train": _count_groups(fit.dataset),
            "test": _count_groups(result.targets[0].dataset),
        },
        "left_out_examples": [
            f"row {row}: {reason}"
            for row, reason in result.left_out[["row", "reason"]].to_numpy()[:3]
        ],
        "features": _list_features(dataset if pipeline.heads[0].residual else fit.dataset),
        "unused_columns": fit.dataset.unused_columns,
        "sort_by": fit.sort_by,
        "learns": fit.verdict.has_correction,
        "formula": None if dataset.mechanism.is_absent else fit.dataset.mechanism.describe(),
        "refitted_formula": fit.verdict.refit and str(fit.verdict.refit),
        "constants": {name: asdict(estimate) for name, estimate in fit.constants.items()},
        "mechanism_constants": {name: asdict(x) for name, x in fit.mechanism_constants.items()},
        "wrong_term": fit.wrong_term and asdict(fit.wrong_term),
        "notes": [*result.table.notes, *dataset.plan.notes, *_list_warnings(result), *fit.notes],
    }


def _score_target(result: Evaluation, fit: TargetFit, test: TargetEvaluation) -> dict[str, Any]:
    frames, rows = (test.predictions, fit.out_of_fold), test.dataset

    def score_column(column: str) -> list[Scores]:
        return [_score(frame, column, fit.task.has_mechanism) for frame in frames]

    scores: dict[str, Scores] = {}
    for column, keys in SCORE_KEYS.items():
        scores |= dict(zip(keys, score_column(column), strict=True))
    baselines = [column for column in fit.out_of_fold if column not in ("truth", *SCORE_KEYS)]
    inputs = rows.frame[rows.numeric_columns]
    labels = None if result.groups is None else result.groups[rows.positions].to_numpy()
    return {
        "unit": fit.head.unit,
        **scores,
        "rivals": {
            c: dict(zip(("test", "validation"), score_column(c), strict=True)) for c in baselines
        },
        "intervals": compute_coverage(
            rows.truth, test.outputs, result.fit.model.level, inputs, labels
        ),
        **_evaluate_limit(result, fit, test),
    }


def _score(frame: pd.DataFrame, column: str, has_mechanism: bool) -> Scores:
    if column not in frame or (column == "mechanism" and not has_mechanism):
        return dict.fromkeys(METRIC_NAMES)
    mechanism = frame["mechanism"].to_numpy() if has_mechanism else None
    return score_arrays(frame[column].to_numpy(), frame["truth"].to_numpy(), mechanism)


def _score_test_sets(result: Evaluation) -> list[Scores]:
    has_mechanism = not result.dataset.mechanism.is_absent
    return [
        combine_scores(
            [
                _score(x.predictions[x.test_sets == k], "hybrid", has_mechanism)
                for x in result.targets
            ]
        )
        for k in range(len(result.dataset.plan.tests))
    ]


def _score_members(result: Evaluation) -> list[Scores]:
    pipeline, rows = result.fit.model.pipeline, result.targets[0].dataset
    if not len(rows):
        return []
    results = pipeline.evaluate_rows(pipeline.features.to_tensors(rows.frame))
    mechanism = None if rows.mechanism.is_absent else results.mechanism.numpy()
    return [score_arrays(member, rows.truth, mechanism) for member in results.members.numpy()]


def _compute_spread(folds: list[Scores]) -> Scores:
    """The standard deviation of each score over the test sets."""
    deviations = pd.DataFrame(folds, dtype=float).std()
    return {str(name): None if np.isnan(x) else float(x) for name, x in deviations.items()}


def _count_groups(dataset: Dataset) -> int:
    return min(len(dataset), 1) if dataset.groups is None else len(np.unique(dataset.groups))


def _list_features(dataset: Dataset) -> list[str]:
    selection = dataset.selection
    names = [*selection.formulas, *(f"{column} (category)" for column in selection.categorical)]
    return names or dataset.mechanism.required_columns or ["none"]


def _list_warnings(result: Evaluation) -> list[str]:
    """Warnings that the split overstates the accuracy, or that feedback would reduce the error."""
    dataset, test, warnings = result.fit.dataset, result.targets[0], []
    if dataset.series is None:
        ordered = dataset.select_rows(dataset.positions.argsort())
        warnings.append(describe_autocorrelation(ordered.select_target(0)))
    rows, prediction = test.dataset, test.outputs["prediction"].to_numpy()
    can_drift = dataset.plan.is_by_time and not result.fit.model.pipeline.has_feedback
    if can_drift and rows.times is not None and len(rows):
        warnings.append(describe_drift(rows.truth, prediction, rows.times, rows.groups))
    return [warning for warning in warnings if warning]


def _summarize_verdict(result: Evaluation) -> dict[str, Any]:
    verdict = result.fit.verdict.summarize(result.fit.model.corrects)
    censored = np.any(
        [result.table.find_censored(name) for name in result.dataset.targets], 0
    ).mean()
    if (limits := result.dataset.table_limits) is not None:
        count = np.isfinite(limits[..., 0]).sum()
        verdict["text"] += (
            f" Results that give only a limit, such as <0.5, enter the fit of the equations as "
            f"censored, but no score ({count} of them)."
        )
        censored -= np.isfinite(limits).any((1, 2)).mean()
    if censored > MAX_CENSORED_FRACTION:
        verdict["text"] += (
            f" {censored:.0%} of the rows give only a limit for the target, such as <0.5, "
            f"and are left out. That biases the fit and its scores near the limit."
        )
    return verdict


def _evaluate_limit(result: Evaluation, fit: TargetFit, test: TargetEvaluation) -> dict[str, Any]:
    """The claim of a design limit, and its margin compared with that of the formula's limit."""
    model, task = result.fit.model, fit.task
    if (uncertainty := fit.head.interval.get_uncertainty(model.corrects)) is None:
        return {"limit": None, "margins": None}
    limit = describe_limit(model.interval, len(uncertainty.scores), uncertainty.independent_groups)
    if model.side == "both" or not task.has_mechanism:
        return {"limit": limit, "margins": None}
    training = fit.dataset.truth, fit.mechanism, task.clusters
    formula = compute_formula_limit(model.interval, *training, test.outputs["mechanism"].to_numpy())
    limits = {"hybrid": test.outputs[model.side].to_numpy(), "formula": formula}
    return {"limit": limit, "margins": compare_margins(model.side, test.dataset.truth, limits)}
