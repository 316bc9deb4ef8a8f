"""Whether one-sided limits meet their stated confidence, and their margins on real data.

python scripts/limit_study.py [simulation chf]
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from common import load_panel_tasks, publish_table
from scipy import stats

from hybridml.config.presets import make_settings
from hybridml.data.loading import load_table
from hybridml.estimation.holdout import evaluate
from hybridml.learners.task import Monitor
from hybridml.model.quantiles import compute_upper_limit
from hybridml.reporting.metrics import compute_metrics
from hybridml.reporting.terminal import format_limit_lines

LEVEL, CONFIDENCE = 0.95, 0.95
SKEWED = stats.gamma(2, loc=-(2**0.5), scale=2**-0.5)  # mean 0, variance 1, skewness 1.4
PROBABILITIES = (np.arange(4000) + 0.5) / 4000
# The distributions of the groups' offsets, each as equally likely values.
OFFSETS = {
    "normal": stats.norm.ppf(PROBABILITIES),
    "skewed": SKEWED.ppf(PROBABILITIES),
    "8% contaminated": stats.norm.ppf(PROBABILITIES) / 2 + 6 * (np.arange(4000) % 25 < 2),
}
# group_offsets, the number of groups, and the number of draws
METHODS = [("any", 59, 500), ("any", 200, 500), ("normal", 20, 100)]


def run_simulation() -> None:
    """Each draw is a training set. Its limit is scored on the known distribution of a new row."""
    rows = []
    for (group_offsets, count, draw_count), (name, offsets) in product(METHODS, OFFSETS.items()):
        rng, coverages = np.random.default_rng(0), np.empty(draw_count)
        for draw in range(draw_count):
            groups = np.arange(count).repeat(rng.integers(3, 60, count))
            scores = rng.choice(offsets, count)[groups] + SKEWED.rvs(len(groups), rng)
            limit = compute_upper_limit(scores, LEVEL, CONFIDENCE, groups, group_offsets)
            coverages[draw] = SKEWED.cdf(limit - offsets).mean()
        passed, median = 100 * (coverages >= LEVEL).mean(), 100 * np.median(coverages)
        rows.append((group_offsets, count, name, passed, median))
    columns = ["group_offsets", "groups", "offsets", "draws that meet 95%, %", "median coverage %"]
    publish_table("limits/simulation", pd.DataFrame(rows, columns=columns))


def run_chf() -> None:
    """The 95/95 lower limit on critical heat flux, on experiments that were held out."""
    limit = {"side": "lower", "level": LEVEL, "confidence": CONFIDENCE, "group_offsets": "normal"}
    settings = make_settings(
        load_panel_tasks()["chf"] | limit | {"model": "trees", "correction": "ratio"}
    )
    result = evaluate(load_table(settings.data), settings, settings.data.target[0], Monitor())
    metrics = compute_metrics(result)
    print(*format_limit_lines(metrics), sep="\n")
    publish_table("limits/chf", pd.DataFrame(metrics["margins"]).T.reset_index(names="limit"))


if __name__ == "__main__":
    for study in sys.argv[1:] or ["simulation", "chf"]:
        {"simulation": run_simulation, "chf": run_chf}[study]()
