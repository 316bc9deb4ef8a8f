"""The report's recommendation on using a model, and its reasons."""

from typing import Any, NamedTuple

from hybridml.model.percentages import format_coverage
from hybridml.reporting.terminal import format_number, has_baseline

MIN_GAIN = 0.01  # of the baseline's MAE; a smaller gain is not recommended, even if significant


class Recommendation(NamedTuple):
    advice: str
    reasons: list[str]
    is_confirmed: bool = False  # the test rows confirm the gain and the intervals


def build_recommendation(
    metrics: dict[str, Any], comparison: dict[str, Any] | None
) -> Recommendation:
    """The verdict comes from the training rows. The test rows can only weaken the advice."""
    advice, reason, is_confirmed = _choose_advice(metrics, comparison)
    errors = (
        [_describe_error(metrics, comparison, x) for x in comparison["targets"]]
        if comparison
        else []
    )
    return Recommendation(advice, [*errors, reason], is_confirmed)


def _choose_advice(
    metrics: dict[str, Any], comparison: dict[str, Any] | None
) -> tuple[str, str, bool]:
    verdict = metrics["verdict"]
    is_compared = has_baseline(metrics)
    if comparison is None or (is_compared and verdict["better"] is None):
        return "Do not rely on this model yet.", "It was trained without validation.", False
    if is_compared and (objection := _check_verdict(metrics)):
        return *objection, False
    if comparison["kind"] != "test":
        return "Test this model on new rows before you use it.", "No rows were set aside.", False
    if is_compared and (objection := _check_test_gain(comparison, verdict["rival"])):
        return *objection, False
    coverages = [target["intervals"] for target in metrics["targets"].values()]
    if not all(coverages):
        reason = "There are too few training rows to say how far off a prediction may be."
        return "Use this model's predictions, with a margin of your own.", reason, False
    if not all(coverage["borne_out"] for coverage in coverages):
        reason = "The test rows do not bear the intervals out; see the notes below."
        return "Use this model's predictions, but not its intervals.", reason, False
    lowest = min(coverages, key=lambda coverage: coverage["coverage"])
    limit = next(iter(metrics["targets"].values()))["limit"]
    claim = limit["claim"] if limit else f"{100 * lowest['level']:g}%"
    coverage_text = "At least " * (len(coverages) > 1) + format_coverage(lowest["coverage"])
    interval_name = "intervals" if lowest["side"] == "both" else "limits"
    reason = f"{coverage_text} of the test rows lie within its {claim} {interval_name}."
    return "Use this model, for inputs inside its domain.", reason, True


def _check_verdict(metrics: dict[str, Any]) -> tuple[str, str] | None:
    """The advice and its reason, if the verdict is against the correction."""
    verdict, baseline = metrics["verdict"], metrics["verdict"]["rival"]
    if verdict["refit_is_enough"]:
        reason = "That one number improves the formula, and the model adds nothing clear to it."
        return f"Use {metrics['refitted_formula']}.", reason
    if verdict["better"]:
        return None
    advice = "Do not use this model." if baseline == "a constant" else f"Use {baseline} alone."
    return advice, f"Within the training rows, the model was not clearly better than {baseline}."


def _check_test_gain(comparison: dict[str, Any], baseline: str) -> tuple[str, str] | None:
    """The advice and its reason, if the test rows do not confirm the gain on every target."""
    (low, high), targets = comparison["gain_interval"] or (0, 0), comparison["targets"]
    if high < 0:
        return "Do not use this model yet.", f"On new rows it is clearly worse than {baseline}."
    if any(x["over_time"] and not x["over_time"]["has_positive_r2"] for x in targets):
        return (
            "Do not use this model yet.",
            "Yet these rows' own mean would have a smaller squared error (R² is not above 0): "
            "the plant has moved on from the training rows.",
        )
    gains = [_compute_relative_gain(target) or 0 for target in targets]
    if low <= 0 or min(gains) < -MIN_GAIN or sum(gains) / len(gains) < MIN_GAIN:
        reason = "It did better within the training rows, but the test rows do not confirm that."
        return "Gather more rows before you rely on this model.", reason
    return None


def _compute_relative_gain(target: dict[str, Any]) -> float | None:
    mae = target["mae"]
    return (
        1 - mae["hybrid"] / mae["baseline"]
        if mae["baseline"] and mae["hybrid"] is not None
        else None
    )


def _describe_error(
    metrics: dict[str, Any], comparison: dict[str, Any], target: dict[str, Any]
) -> str:
    maes = {
        key: f"{format_number(x)} {target['unit'] or ''}".strip()
        for key, x in target["mae"].items()
    }
    subject = f" in {target['name']}" if len(comparison["targets"]) > 1 else ""
    text = f"Its average error{subject} is {maes['hybrid']}"
    if has_baseline(metrics):
        text += f", against {maes['baseline']} for {metrics['verdict']['rival']}"
        if (gain := _compute_relative_gain(target)) is not None:
            text += f": {abs(gain):.0%} {'lower' if gain >= 0 else 'higher'}"
    return (
        f"{text}. That is on {target['rows']:,} {comparison['kind']} rows, which it had not seen."
    )
