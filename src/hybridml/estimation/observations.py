"""Collects the training cases that a model keeps for `optimize` and `suggest`."""

import numpy as np
import pandas as pd
import torch

from hybridml.data.dataset import Dataset
from hybridml.decisions.cases import GROUP, Observations
from hybridml.model.sample import SAMPLE_ROWS
from hybridml.stats.sampling import subsample_evenly


def collect_observations(dataset: Dataset) -> Observations:
    """Up to `SAMPLE_ROWS` training rows. For balances, they are runs from their start."""
    frame, series, inputs = dataset.frame, dataset.runs, dataset.inputs
    measured = pd.DataFrame(dataset.measured, frame.index, dataset.targets)
    if series is None:
        rows = subsample_evenly(np.arange(len(frame)), SAMPLE_ROWS)
        frame, names = frame.iloc[rows], dataset.numeric_columns
        times, runs = np.zeros(len(rows)), rows
    else:
        is_needed = series.find_rows_up_to(dataset.positions)
        groups = np.unique(series.groups[is_needed])
        groups = subsample_evenly(groups, max(SAMPLE_ROWS * len(groups) // is_needed.sum(), 1))
        rows = np.flatnonzero(is_needed & np.isin(series.groups, groups))[:SAMPLE_ROWS]
        frame, names = series.frame.iloc[rows].copy(), inputs.numeric
        frame[dataset.targets] = measured  # a start may read no test row's measurement
        times, runs = series.times[rows], series.groups[rows]
    labels = {column: frame[column].tolist() for column in inputs.text}
    if dataset.plan.stamps.groups is not None:
        labels[GROUP] = [dataset.plan.stamps.get_label(position) for position in frame.index]
    measured, sigma = measured.reindex(frame.index), dataset.table_sigma
    return Observations(
        inputs,
        list(names),
        torch.tensor(np.ascontiguousarray(frame[names].to_numpy(float).T)),
        labels,
        torch.tensor(times),
        torch.tensor(np.flatnonzero(np.diff(runs, prepend=-1, append=-1))),
        torch.tensor(np.ascontiguousarray(measured)),
        None if sigma is None else torch.tensor(sigma[frame.index]),
    )
