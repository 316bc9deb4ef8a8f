"""What a design limit claims, and its margin beside the formula's limit under the same claim.

`groups` labels the rows that vary together, or is None for independent rows.
"""

from typing import Any

import numpy as np

from hybridml.model.quantiles import compute_upper_limit, has_shared_groups
from hybridml.model.stages.batch import IntervalOptions

MIN_POSITIVE_SHARE = 0.95  # of the formula's values, for its limit to be a factor and no offset


def describe_limit(
    interval: IntervalOptions, row_count: int, groups: np.ndarray | None
) -> dict[str, Any] | None:
    """The claim and its basis, for `row_count` out-of-fold errors. None for a plain interval."""
    if interval.side == "both" and interval.confidence is None:
        return None
    grouped = has_shared_groups(groups)
    assumption = "new rows are independent and drawn like the training rows"
    if grouped:
        assumption = "new groups are independent and drawn like the training groups"
    if interval.confidence is None:
        method = "conformal quantile"
    elif not grouped:
        method = "Wilks' order statistic"
    elif interval.group_offsets == "normal":
        method = "bootstrap of whole groups"
        assumption += ", with normal mean errors unrelated to their sizes (group_offsets=normal)"
    else:
        method = "distribution-free bound on the groups' miss rates"
        assumption += "; their errors may have any distribution"
    percentages = [f"{100 * x:g}" for x in (interval.level, interval.confidence) if x is not None]
    return {
        **interval._asdict(),
        "claim": "/".join(percentages) + "%" * (interval.confidence is None),
        "method": method,
        "assumption": assumption,
        "rows": row_count,
        "groups": len(np.unique(np.asarray(groups))) if grouped else None,
    }


def compute_formula_limit(
    interval: IntervalOptions,
    truth: np.ndarray,
    formula: np.ndarray,
    groups: np.ndarray | None,
    test_formula: np.ndarray,
) -> np.ndarray:
    """The formula's one-sided limit at the test rows, from the training `truth` and `formula`."""
    sign, positive = (1 if interval.side == "upper" else -1), formula > 0
    options = interval.level, interval.confidence, groups, interval.group_offsets
    if positive.mean() <= MIN_POSITIVE_SHARE:
        return test_formula + sign * compute_upper_limit(sign * (truth - formula), *options)
    ratios = truth[positive] / formula[positive]
    scores = np.full(len(truth), np.median(sign * ratios))  # no row or group may go missing
    scores[positive] = sign * ratios
    return test_formula * sign * compute_upper_limit(scores, *options)


def compare_margins(
    side: str, truth: np.ndarray, limits: dict[str, np.ndarray]
) -> dict[str, dict[str, float]] | None:
    """Each named limit's median margin and coverage. None if one of them has no value."""
    if any(np.isnan(limit).all() for limit in limits.values()):
        return None
    sign = 1 if side == "lower" else -1
    margins = {name: sign * (truth - limit) for name, limit in limits.items()}
    return {
        name: {"median": float(np.nanmedian(margin)), "coverage": float((margin >= 0).mean())}
        for name, margin in margins.items()
    }
