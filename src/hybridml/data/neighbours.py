"""Detects autocorrelated rows, for which a random split gives optimistic scores."""

import numpy as np
import pandas as pd

from hybridml.config.spans import ROW_ORDER
from hybridml.data.dataset import Dataset

MIN_ROWS, MAX_ROWS = 100, 20_000
MIN_AUTOCORRELATION = 0.5  # the correlation between neighbours


def describe_autocorrelation(dataset: Dataset) -> str | None:
    """A sentence for a table that looks like a plant's log but is split at random, or None.

    It tests the residual of a linear regression. A flexible model can copy that from a row's
    neighbours, which new rows will not have.
    """
    inputs = dataset.frame[dataset.numeric_columns].iloc[:MAX_ROWS]
    inputs = inputs.loc[:, inputs.nunique() > 1]
    truth = pd.Series(dataset.truth[:MAX_ROWS], inputs.index)
    is_shuffled = dataset.plan.kind == "random" or (
        dataset.groups is None and dataset.times is None
    )
    if not is_shuffled or len(inputs) < MIN_ROWS or inputs.empty or truth.nunique() < 2:
        return None
    columns = [truth, *(column for _, column in inputs.items())]
    if any(x.is_monotonic_increasing or x.is_monotonic_decreasing for x in columns):
        return None  # the table was sorted, which causes autocorrelation by itself
    design = ((inputs - inputs.mean()) / inputs.std()).assign(**{"(one)": 1.0}).to_numpy()
    residual = truth - design @ np.linalg.lstsq(design, truth.to_numpy())[0]
    with np.errstate(all="ignore"):
        autocorrelation = residual.autocorr()
        if not (
            autocorrelation > MIN_AUTOCORRELATION
            and np.median([x.autocorr() for x in columns[1:]]) > MIN_AUTOCORRELATION
        ):
            return None
    return (
        f"neighbouring rows are alike (autocorrelation {autocorrelation:.2f}), so a random split "
        f"flatters the scores; if the rows are in time order, set data.time to their time column "
        f"or to '{ROW_ORDER}', and if they come in runs, set data.group"
    )
