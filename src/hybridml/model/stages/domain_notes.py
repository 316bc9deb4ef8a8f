"""The notes that say why a row is outside the training data."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from hybridml.model.domain import RANGE_TOLERANCE, Domain
from hybridml.model.stages.batch import Batch, RangeCheck, TargetOutput, describe_range

MAX_NAMED_INPUTS = 3


def add_domain_notes(
    batch: Batch,
    output: TargetOutput,
    domain: Domain | None,
    checks: Sequence[RangeCheck],
    exit_times: np.ndarray | None,
) -> None:
    """`exit_times` (rows, checks) is when each row's run left each range, for balances."""
    rows, is_valid = batch.rows, torch.as_tensor(output.is_valid)
    no_rows, reported = torch.zeros_like(is_valid), dict[str, Tensor]()
    for index, check in enumerate(checks):
        is_reported = reported.get(check.name, no_rows)
        if not rows.has_any(
            is_outside := is_valid & ~is_reported & (check.excess > RANGE_TOLERANCE)
        ):
            continue
        cause = "a learned term extrapolates;" if check.is_learned else "the equations extrapolate:"
        text, reported[check.name] = f"{cause} {check.description}", is_reported | is_outside
        if exit_times is None:
            batch.add_note(output, is_outside, text)
        else:
            batch.add_note(output, is_outside, partial(_describe_exits, text), exit_times[:, index])

    if not rows.has_any(is_flagged := is_valid & ~output.in_domain):
        return
    is_explained = reduce(or_, reported.values(), no_rows)
    for categories in batch.encoder.categorical:
        column = categories.column
        is_unseen = is_flagged & (batch.values[column] == len(categories.levels))
        batch.add_note(
            output, is_unseen, partial(_describe_labels, column), rows.labels.get(column)
        )
        is_explained = is_explained | is_unseen
    if domain is None:
        return

    names, coordinates = [*batch.encoder.names, *domain.other_inputs], output.coordinates.detach()
    beyond = is_flagged[:, None] & (domain.compute_range_excess(coordinates) > RANGE_TOLERANCE)
    ranges = zip(names, domain.low.tolist(), domain.high.tolist(), strict=True)
    for mask, (name, low, high) in zip(beyond.T, ranges, strict=True):
        if rows.has_any(mask):
            mask = mask & ~reported.get(name, no_rows)
            batch.add_note(output, mask, describe_range(name, low, high))
    is_inconsistent = is_flagged & (output.error_factor > 1)
    if domain.relations is not None and rows.has_any(is_inconsistent):
        describe = partial(_describe_broken_correlations, names)
        batch.add_note(output, is_inconsistent, describe, domain.compute_contributions(coordinates))
    is_far = is_flagged & ~(is_explained | beyond.any(1) | is_inconsistent)
    batch.add_note(output, is_far, "far from every training row, though within each range")


def _describe_exits(text: str, times: np.ndarray) -> list[str]:
    return [f"{text}, as of time {time:.6g} in this run" for time in times.tolist()]


def _describe_labels(column: str, labels: np.ndarray) -> list[str]:
    return [f"'{column}' has the unseen category '{label}'" for label in labels]


def _describe_broken_correlations(names: list[str], contributions: np.ndarray) -> list[str]:
    """A note for each row of `contributions` (rows, inputs), naming its two or three largest."""
    largest = np.sort(contributions)[:, : -MAX_NAMED_INPUTS - 1 : -1]
    axes = contributions.argsort()[:, : -MAX_NAMED_INPUTS - 1 : -1]
    axes[:, 2:][largest[:, 2:] < 0.7 * largest[:, :1]] = len(names)
    rows = list(map(tuple, np.sort(axes).tolist()))
    texts = {}
    for row in set(rows):
        *others, last = (f"'{names[axis]}'" for axis in row if axis < len(names))
        texts[row] = f"{', '.join(others)} and {last} no longer agree as they did in training"
    return [texts[row] for row in rows]
