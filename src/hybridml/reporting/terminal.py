"""A run's summary as text, for the terminal and the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridml.model.percentages import format_coverage
from hybridml.reporting.constants import describe_estimate

SCORE_LABELS = {
    "mae": "MAE",
    "rmse": "RMSE",
    "are": "ARE %",
    "err_lt_1pct": "#Err<1%",
    "err_gt_5pct": "#Err>5%",
    "mir": "MIR %",
}
UNRELIABLE_SCORES_NOTE = "The target touches or crosses zero, so ARE, #Err and MIR are unreliable."


def format_number(value: Any) -> str:
    """A table cell: four significant digits, and a dash where there is no value."""
    if value is None or value != value:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value)


def has_baseline(metrics: dict[str, Any]) -> bool:
    """Whether the model adds a correction or feedback to the equations, and is compared."""
    return bool(metrics["learns"]) or metrics["verdict"]["better"] is not None


def list_score_rows(metrics: dict[str, Any]) -> list[list[str]]:
    """A header, and a row of formatted scores for each model and baseline."""
    rows: dict[str, dict[str, Any]] = {}
    mechanism = "fitted equations" if metrics["constants"] else "formula"
    for name, scores in metrics["targets"].items():
        prefix = f"{name}: " if len(metrics["targets"]) > 1 else ""
        for part, label, suffix in (
            ("test", "test", ""),
            ("validation", "out of fold", "_validation"),
        ):
            columns = {mechanism: scores[f"mechanism{suffix}"]}
            if has_baseline(metrics):
                columns["refitted formula"] = scores[f"refit{suffix}"]
                columns |= {
                    baseline: baseline_scores[part]
                    for baseline, baseline_scores in scores["rivals"].items()
                }
                columns["hybrid"] = scores["hybrid" if part == "test" else part]
            rows |= {f"{prefix}{column}, {label}": values for column, values in columns.items()}
            if part == "test" and metrics["fold_spread"] and not prefix:
                rows["  spread over folds"] = metrics["fold_spread"]
    return [["", *SCORE_LABELS.values()]] + [
        [name, *(format_number(scores[key]) for key in SCORE_LABELS)]
        for name, scores in rows.items()
        if scores["mae"] is not None
    ]


def list_remarks(metrics: dict[str, Any], with_limits: bool = True) -> list[str]:
    """A run's notes, constants and interval coverage, as sentences."""
    lines = [line for note in metrics["notes"] for line in _format_note(note)]
    rows = metrics["rows"]
    if metrics["refitted_formula"]:
        lines.append(f"The refitted formula is {metrics['refitted_formula']}.")
    lines += _format_unused_columns(metrics["unused_columns"])
    lines += [f"Fitted {describe_estimate(*item)}." for item in metrics["constants"].items()]
    if mechanism_estimates := [
        describe_estimate(*item) for item in metrics["mechanism_constants"].items()
    ]:
        lines.append(
            f"Without the learned terms, the best fit has {', '.join(mechanism_estimates)}."
        )
    for name, scores in metrics["targets"].items():
        sentences = _format_coverage_lines(scores["intervals"]) if scores["intervals"] else []
        if not sentences and rows["test"] and scores["validation"]["mae"] is not None:
            sentences = ["There are too few training rows for intervals at this level."]
        sentences += format_limit_lines(scores) if with_limits else []
        is_prefixed = len(metrics["targets"]) > 1 and sentences
        lines += [f"{name}: {' '.join(sentences)}"] if is_prefixed else sentences
    if rows["out_of_domain"]:
        lines.append(f"Outside the training domain: {rows['out_of_domain']:,} of the test rows.")
    if not metrics["relative_scores_reliable"]:
        lines.append(UNRELIABLE_SCORES_NOTE)
    return lines


def _format_note(note: str) -> list[str]:
    """A clause becomes a sentence, and a block such as a formula stays as it is."""
    return note.split("\n") if "\n" in note else [f"{note[0].upper()}{note[1:].rstrip('.')}."]


def _format_unused_columns(reasons: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for header, reason in reasons.items():
        by_reason.setdefault(reason, []).append(f"'{header}'")
    return [f"Not used: {', '.join(headers)} ({reason})." for reason, headers in by_reason.items()]


def _format_coverage_lines(coverage: dict[str, Any]) -> list[str]:
    side = coverage["side"]
    interval_name = "intervals" if side == "both" else f"{side} limits"
    lines = [
        f"The {coverage['level'] * 100:g}% {interval_name} cover "
        f"{format_coverage(coverage['coverage'])} of test rows: "
        f"{coverage['below']:,} fall below and {coverage['above']:,} above."
    ]
    if coverage["too_few"]:
        lines.append("That is too few: the test rows are unlike the training rows.")
    if miss_side := coverage["one_sided"]:
        error = "high" if miss_side == "below" else "low"
        lines.append(f"The misses are one-sided, which is a bias: the predictions are too {error}.")
    if worst := coverage["worst_group"]:
        group_count, miss_count = len(coverage["by_group"]), worst["below"] + worst["above"]
        lines.append(
            f"The test rows come from {group_count} group{'s' * (group_count > 1)}."
            + bool(miss_count)
            * (
                f" The worst is '{worst['name']}', with {miss_count / worst['rows']:.0%} of its "
                f"{worst['rows']:,} rows outside: {worst['below']:,} below "
                f"and {worst['above']:,} above."
            )
        )
    return lines


def format_limit_lines(metrics: dict[str, Any]) -> list[str]:
    """A design limit's claim, method, assumption, misses by group and margin, as sentences."""
    if not (limit := metrics["limit"]):
        return []
    region = {"lower": "above it", "upper": "below it", "both": "between its ends"}[limit["side"]]
    confidence = limit["confidence"]
    certainty = f"with {100 * confidence:g}% confidence" if confidence else "on average"
    groups = f" in {limit['groups']:,} groups" if limit["groups"] else ""
    lines = [
        f"The {limit['claim']} limit claims that, {certainty}, at least {100 * limit['level']:g}% "
        f"of {'the rows of new groups' if groups else 'new rows'} in the domain lie {region}.",
        f"Method: {limit['method']}, on the out-of-fold errors of {limit['rows']:,} rows{groups}.",
        f"Assumption: {limit['assumption']}.",
    ]
    if coverage := metrics["intervals"]:
        misses = [x["below"] + x["above"] for x in (coverage["by_group"] or {}).values()]
        by_group = f", in {sum(map(bool, misses)):,} of {len(misses):,} groups" if misses else ""
        miss_count = coverage["below"] + coverage["above"]
        lines.append(f"Misses: {miss_count:,} of {coverage['rows']:,} test rows{by_group}.")
    if margins := metrics["margins"]:
        hybrid, formula = margins["hybrid"], margins["formula"]
        lines.append(
            f"The median margin to the limit is {format_number(hybrid['median'])}. The formula's "
            f"{limit['claim']} limit needs {format_number(formula['median'])}, "
            f"and covers {format_coverage(formula['coverage'])} of test rows."
        )
    return lines


def describe_run(metrics: dict[str, Any], model: str, directory: Path, was_up_to_date: bool) -> str:
    rows = metrics["rows"]
    sorting = f"; sorted by {metrics['sort_by']}" if metrics["sort_by"] else ""
    lines = [
        f"{model} on {metrics['target']}: {rows['train']:,} training rows, {rows['test']:,} test "
        f"rows (split={metrics['split']})",
        f"Features: {', '.join(metrics['features'])}{sorting}",
        "",
        *align_columns(list_score_rows(metrics)),
        "",
        metrics["verdict"]["text"],
        *list_remarks(metrics),
    ]
    if rows["left_out"]:
        count = f"{rows['left_out']:,} row{'s' * (rows['left_out'] > 1)}"
        lines += [f"Left out {count}, listed in {directory / 'left_out.csv'}:"]
        lines += [f"  {example}" for example in metrics["left_out_examples"]]
    lines.append(f"{'Already finished; kept' if was_up_to_date else 'Files are in'} {directory}")
    return join_printable(lines)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def join_printable(lines: list[str]) -> str:
    """Join the lines, replacing control characters that a table's cells may hold."""
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)
