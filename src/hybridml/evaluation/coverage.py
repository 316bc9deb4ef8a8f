"""Counts the rows outside their interval, and tests those counts against the level."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtrc

SIGNIFICANCE = 0.01  # the p-value under which a count of misses is significant
ONE_SIDED_SHARE = 0.8


def compute_coverage(
    truth: np.ndarray,
    outputs: pd.DataFrame,
    level: float,
    inputs: pd.DataFrame,
    groups: np.ndarray | None,
) -> dict[str, Any] | None:
    """The miss counts overall, by third of each column of `inputs`, and by label of `groups`."""
    ends = [end for end in ("lower", "upper") if outputs[end].notna().any()]
    if not ends:
        return None
    misses = pd.DataFrame({"below": truth < outputs["lower"], "above": truth > outputs["upper"]})

    def count_by(labels: Any) -> dict[str, dict[str, int]]:
        grouped = misses.groupby(labels, observed=True)
        totals = grouped.sum().assign(rows=grouped.size())[["rows", "below", "above"]]
        return totals.rename(index=str).to_dict("index")

    thirds = {name: pd.cut(x, 3, labels=["low", "middle", "high"]) for name, x in inputs.items()}
    counts = {"rows": len(misses), **{side: int(misses[side].sum()) for side in misses}}
    by_group = None if groups is None else count_by(groups)
    worst = by_group and _find_worst_group(by_group, level)
    too_few = _has_excess_misses(counts, 1.25 * (1 - level), 5 * SIGNIFICANCE)
    one_sided = _find_biased_side(counts, level) if len(ends) == 2 else None
    return {
        "level": level,
        "side": "both" if len(ends) == 2 else ends[0],
        "coverage": 1 - float(misses.any(axis=1).mean()),
        **counts,
        "too_few": too_few,
        "one_sided": one_sided,
        "worst_group": worst,
        "borne_out": not (too_few or one_sided or (worst and worst["fails"])),
        "by_input": {name: count_by(bands) for name, bands in thirds.items()},
        "by_group": by_group,
    }


def _compute_p_value(counts: dict[str, int], miss_rate: float) -> float:
    """The probability of at least this many misses among independent rows."""
    return float(bdtrc(counts["below"] + counts["above"] - 1, counts["rows"], min(miss_rate, 1)))


def _has_excess_misses(counts: dict[str, int], miss_rate: float, significance: float) -> bool:
    return _compute_p_value(counts, miss_rate) < significance


def _find_worst_group(by_group: dict[str, dict[str, int]], level: float) -> dict[str, Any]:
    """The group whose miss count has the least p-value, which allows for the group's size."""
    name = min(by_group, key=lambda name: _compute_p_value(by_group[name], 1 - level))
    fails = _has_excess_misses(by_group[name], 2 * (1 - level), 5 * SIGNIFICANCE / len(by_group))
    return {"name": name, **by_group[name], "fails": fails}


def _find_biased_side(counts: dict[str, int], level: float) -> str | None:
    """The side on which nearly all the misses lie, if there are more than its share allows."""
    side = "below" if counts["below"] > counts["above"] else "above"
    miss_count = counts["below"] + counts["above"]
    is_biased = (
        counts[side] >= ONE_SIDED_SHARE * miss_count
        and bdtrc(counts[side] - 1, miss_count, 0.5) < SIGNIFICANCE
    )
    return side if is_biased and counts[side] > counts["rows"] * (1 - level) / 2 else None
