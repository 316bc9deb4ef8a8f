"""The content of findings.json: the report's data that metrics.json does not hold."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from hybridml.data.scaling import needs_log_transform
from hybridml.estimation.holdout import Evaluation
from hybridml.estimation.result import FitResult
from hybridml.evaluation.effects import compute_local_effects
from hybridml.model.sensitivity import simulate_significance
from hybridml.physics.expressions.evaluation import Values
from hybridml.reporting.calculator import build_calculator
from hybridml.reporting.learned_terms import list_learned_curves
from hybridml.reporting.over_time import describe_lags, summarize_over_time
from hybridml.reporting.trajectories import list_horizon_errors, list_trajectories
from hybridml.stats.sampling import subsample_evenly

MAX_PLOTTED_ROWS, MAX_PLOTTED_INPUTS = 1_000, 12
SIGNIFICANCE_ROWS, ATTENTION_ROWS, EFFECT_ROWS, EFFECT_BINS = 100, 400, 400, 16
MAX_LISTED_ROWS, MAX_LISTED_GROUPS = 10, 200


def gather_findings(result: Evaluation) -> dict[str, Any]:
    fit, pipeline = result.fit, result.fit.model.pipeline
    first_target, numeric_columns = fit.targets[0], result.dataset.numeric_columns
    significance = effects = None
    plotted_inputs = numeric_columns[:MAX_PLOTTED_INPUTS]
    if len(pipeline.list_row_pipelines()) == 1:
        significance = _measure_significance(fit)
        ranked_inputs = [
            name for name in significance["shares"] if name in first_target.dataset.numeric_columns
        ]
        effects = _compute_effects(fit, ranked_inputs[:MAX_PLOTTED_INPUTS])
        plotted_inputs = [name for name in ranked_inputs if name in numeric_columns][
            :MAX_PLOTTED_INPUTS
        ]
    columns = first_target.dataset.frame[first_target.dataset.numeric_columns]
    findings = {
        "significance": significance,
        "effects": effects,
        "logarithmic": [name for name, x in columns.items() if needs_log_transform(x.to_numpy())],
        "units": pipeline.inputs.units,
        "formula": pipeline.physics.mechanism.list_statements(),
        "lengths": first_target.details.get("lengths"),
        "calculator": build_calculator(fit.model),
        "attention": {
            "features": [*pipeline.features.names, "(mechanism)"],
            "blocks": compute_attention_maps(fit),
        },
        "curves": fit.curves,
        "learned": list_learned_curves(
            pipeline.physics, first_target.task.values, fit.model.target
        ),
        "lags": describe_lags(fit),
        "trajectories": list_trajectories(result),
        "horizons": list_horizon_errors(result),
        "comparison": _compare_with_baseline(result, plotted_inputs),
    }
    return to_plain_json(findings)


def compute_attention_maps(fit: FitResult) -> list[np.ndarray]:
    """RP-CATE's Figure 4: each block's mean weights, (features, sorted training rows)."""
    task, residual = fit.targets[0].task, fit.targets[0].head.residual
    if residual is None:
        return []
    rows = subsample_evenly(
        task.features[:, task.sort_feature].argsort(stable=True).numpy(), ATTENTION_ROWS
    )
    blocks = residual.coupling.compute_attentions(task.features[rows], task.mechanism[rows])
    return [torch.nanmean(block, 0).numpy() for block in blocks]


def to_plain_json(value: Any) -> Any:
    """Convert to JSON-serialisable types, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_json(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _compare_with_baseline(result: Evaluation, plotted_inputs: list[str]) -> dict[str, Any] | None:
    """Compare on the test rows, or out of fold if there are none."""
    if (compared := result.compare()) is None:
        return None
    (kind, comparison), baseline = compared, result.fit.verdict.baseline
    column = baseline if baseline in comparison.frames[0] else "mechanism"
    frames = [frame.assign(baseline=frame[column]) for frame in comparison.frames]
    return {
        "kind": kind,
        "gain_interval": comparison.bootstrap_gain("hybrid", column),
        "resampled_by": result.dataset.plan.unit_name,
        "targets": [
            _describe_errors(result, k, kind, frame, plotted_inputs)
            for k, frame in enumerate(frames)
        ],
    }


def _describe_errors(
    result: Evaluation, index: int, kind: str, frame: pd.DataFrame, plotted_inputs: list[str]
) -> dict[str, Any]:
    """One target's errors. `frame` has the columns truth, hybrid and baseline."""
    head, positions = result.fit.targets[index].head, frame.index
    over_time = summarize_over_time(result, index, frame, kind == "test")
    frame = frame.rename(columns={"hybrid": "prediction"})[["truth", "baseline", "prediction"]]
    frame = frame.assign(error=frame["prediction"] - frame["truth"]).reset_index(drop=True)
    errors = pd.DataFrame(
        {"baseline": frame["baseline"] - frame["truth"], "hybrid": frame["error"]}
    )
    absolute_errors, row_numbers = errors.abs(), result.table.cells.index[positions]
    worst_indices = absolute_errors["hybrid"].nlargest(MAX_LISTED_ROWS).index

    def list_rows(indices: pd.Index) -> list[dict[str, Any]]:
        # Only the row's number is shown, since its other cells may be confidential.
        return [{"name": f"row {row_numbers[i]}", **frame.iloc[i].to_dict()} for i in indices]

    groups_made_worse, listed_groups = None, []
    if result.groups is not None:
        grouped = absolute_errors.groupby(result.groups[positions].to_numpy())
        by_group = grouped.mean().assign(rows=grouped.size())
        mae_increase = by_group["hybrid"] - by_group["baseline"]
        worst_first = by_group.loc[mae_increase.nlargest(MAX_LISTED_GROUPS).index].rename_axis(
            "name"
        )
        listed_groups = worst_first.reset_index().to_dict("records")
        groups_made_worse = {"count": (mae_increase > 0).sum(), "of": len(mae_increase)}
    plotted_indices = np.union1d(
        subsample_evenly(np.arange(len(frame)), MAX_PLOTTED_ROWS), worst_indices
    )
    return {
        "name": head.name,
        "header": head.target,
        "unit": head.unit,
        "rows": len(frame),
        "mae": absolute_errors.mean().to_dict(),
        "bias": errors.mean().to_dict(),
        "rows_made_worse": (absolute_errors["hybrid"] > absolute_errors["baseline"]).sum(),
        "most_over": list_rows(frame["error"][frame["error"] > 0].nlargest(1).index),
        "most_under": list_rows(frame["error"][frame["error"] < 0].nsmallest(1).index),
        "worst_rows": list_rows(worst_indices),
        "groups_made_worse": groups_made_worse,
        "by_group": listed_groups,
        "points": frame.iloc[plotted_indices].to_dict("list"),
        "inputs": result.dataset.frame.loc[positions[plotted_indices], plotted_inputs].to_dict(
            "list"
        ),
        "over_time": over_time,
    }


def _sample_values(fit: FitResult, row_count: int) -> Values:
    task = fit.targets[0].task
    rows = subsample_evenly(np.arange(len(task.truth)), row_count)
    return {name: column[rows] for name, column in task.values.items()}


def _measure_significance(fit: FitResult) -> dict[str, Any]:
    pipeline, values = fit.model.pipeline, _sample_values(fit, SIGNIFICANCE_ROWS)
    subject = "prediction" if pipeline.physics.mechanism.follows_inputs else "correction"
    shares = simulate_significance(pipeline, True, values, subject, draws=5, seed=0)
    return {"of": subject, "shares": shares.sort_values(ascending=False).to_dict()}


def _compute_effects(fit: FitResult, names: list[str]) -> dict[str, Any]:
    """The correction's local effects about its mean, and the typical half-widths at each value."""
    pipeline, values = fit.model.pipeline, _sample_values(fit, EFFECT_ROWS)

    def compute_correction(columns: Values) -> torch.Tensor:
        results = pipeline.evaluate_rows(columns)
        return results.prediction - results.mechanism

    mechanism, prediction, lower, upper, _ = pipeline.evaluate_rows(
        values, True, fit.model.interval
    )
    half_widths = pd.DataFrame({"lower": lower - prediction, "upper": upper - prediction})
    effects = {}
    for name in names if fit.verdict.has_correction else []:
        x = values[name].numpy()
        edges, effect = compute_local_effects(compute_correction, values, name, EFFECT_BINS)
        effect += float((prediction - mechanism).nanmean()) - np.interp(x, edges, effect).mean()
        bin_widths = half_widths.groupby(np.abs(x[:, None] - edges).argmin(1)).median()
        bin_widths = bin_widths.rolling(3, min_periods=1, center=True).mean()
        effects[name] = {"x": edges, "effect": effect, **bin_widths.to_dict("list")}
    return effects
