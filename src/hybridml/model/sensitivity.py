"""How a fitted model responds to its inputs: derivatives, and Monte Carlo significance.

The inputs are the columns that the physics and the features read, so each lag is one of its own.
For balances, an input is shifted over the whole run.
"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.data.scaling import compute_centre_and_spread, needs_log_transform
from hybridml.errors import InputError
from hybridml.model.pipeline import Pipeline
from hybridml.model.session import RowBlock, Session, name_output
from hybridml.model.stages.batch import Batch
from hybridml.physics.expressions.evaluation import Values
from hybridml.tables.table import Table

Subject = Literal["prediction", "correction"]
NOISE = 0.1  # of an input's spread


def compute_derivatives(pipeline: Pipeline, corrects: bool, table: Table, of: str) -> pd.DataFrame:
    couplings = [head.residual.coupling for head in pipeline.heads if head.residual and corrects]
    if not all(coupling.capabilities.differentiable for coupling in couplings):
        raise InputError(
            "this model has no derivative, because its trees or windows move in steps; "
            "train model=auto smooth=true, gp, mlp or rpcate"
        )
    if pipeline.has_feedback:
        raise InputError(
            "with data.delay the slopes change with every measurement; use "
            "model.without_feedback().derivatives for those of the static model"
        )
    names = [name for name in list_free_inputs(pipeline, of) if name not in pipeline.inputs.text]
    slopes = np.full((len(pipeline.heads), len(table.cells), len(names)), np.nan)
    for positions, count, states, batch in _read_blocks(pipeline, corrects, table) if names else []:
        with torch.enable_grad():
            zeros = {name: torch.zeros_like(batch.values[name]) for name in names}
            batch.shifts = {name: shift.requires_grad_() for name, shift in zeros.items()}
            batch.values |= {name: batch.values[name] + batch.shifts[name] for name in names}
            pipeline.physics.run([state["physics"] for state in states], batch)
            for k, response in enumerate(_compute_responses(pipeline, batch, of)):
                total = response.sum() + 0 * sum(map(torch.sum, batch.shifts.values()))
                gradients = torch.autograd.grad(total, [*batch.shifts.values()], retain_graph=True)
                is_valid = batch.rows.is_valid & response.isfinite().numpy()
                block = np.where(is_valid[:, None], torch.stack(gradients, 1), np.nan)
                slopes[k][positions] = block[:count]
    columns = [name_output(pipeline.heads, k, n) for k in range(len(slopes)) for n in names]
    return pd.DataFrame(np.hstack(list(slopes)), table.cells.index, columns)


def compute_significance(
    pipeline: Pipeline, corrects: bool, table: Table, of: str, draws: int, seed: int
) -> pd.Series:
    """Percentages by input, which sum to 100 for each target."""
    names = list_free_inputs(pipeline, of)
    batches = [block.batch for block in _read_blocks(pipeline, corrects, table)]
    if sum(batch.rows.is_valid.sum() for batch in batches) < 2:
        raise InputError("significance needs at least two usable rows")
    values = {
        n: torch.cat([b.values[n][b.rows.is_valid] for b in batches]) for n in batches[0].values
    }
    if row_pipelines := pipeline.list_row_pipelines():
        return pd.concat(
            simulate_significance(single, corrects, values, of, draws, seed).rename(
                partial(name_output, pipeline.heads, k)
            )
            for k, single in enumerate(row_pipelines)
        )
    # States average independent noise away, so the response to a lasting shift is used.
    slopes = compute_derivatives(pipeline, corrects, table, of).abs().mean()
    spreads = pd.DataFrame(
        {name: values[name] for name in names if name not in pipeline.inputs.text}
    ).std()
    shares = []
    for k in range(len(pipeline.heads)):
        responses = (
            slopes * spreads.rename(lambda n, k=k: name_output(pipeline.heads, k, n))
        ).dropna()
        shares.append(100 * responses / (responses.sum() or 1))
    return pd.concat(shares).rename(of)


def simulate_significance(
    pipeline: Pipeline, corrects: bool, values: Values, of: str, draws: int, seed: int
) -> pd.Series:
    """As `compute_significance`, for a row pipeline and columns that are already read."""

    def compute_response(columns: Values) -> Tensor:
        results = pipeline.evaluate_rows(columns, corrects)
        return results.prediction - results.mechanism if of == "correction" else results.prediction

    rng, names = np.random.default_rng(seed), list_free_inputs(pipeline, of)
    reference = compute_response(values).repeat(draws)
    repeated = {name: column.repeat(draws) for name, column in values.items()}
    changes = pd.Series(0.0, names, name=of)
    for name in names:
        response = compute_response(repeated | {name: _perturb(repeated[name].numpy(), rng)})
        changes[name] = float((response - reference).abs().nanmean())
    return 100 * changes / (changes.sum() or 1)


def list_free_inputs(pipeline: Pipeline, of: str) -> list[str]:
    """The inputs that can be varied."""
    if of not in ("prediction", "correction"):
        raise InputError(f"of={of!r}: should be 'prediction' or 'correction'")
    inputs, history, mechanism = pipeline.inputs, pipeline.history, pipeline.physics.mechanism
    names = [*history.names, *inputs.optional, *inputs.text] if history else inputs.columns
    if mechanism.follows_inputs:
        return names
    if of == "prediction":
        raise InputError(
            f"the mechanism is the {mechanism.describe()}, which cannot follow a change in "
            f"the inputs; pass of='correction' to hold it fixed, or train with it as a formula"
        )
    return [name for name in names if name not in mechanism.columns]


def _read_blocks(pipeline: Pipeline, corrects: bool, table: Table) -> Iterator[RowBlock]:
    """The table's blocks after the history stage."""
    for block in Session(pipeline, corrects, None).read_blocks(table)[1]:
        for name, stage in pipeline.stages.items():
            if name in ("row filter", "history"):
                stage.run([state[name] for state in block.states], block.batch)
        yield block


def _compute_responses(pipeline: Pipeline, batch: Batch, of: str) -> list[Tensor]:
    pipeline(batch)
    return [
        x.prediction - x.mechanism if of == "correction" else x.prediction for x in batch.outputs
    ]


def _perturb(column: np.ndarray, rng: np.random.Generator) -> Tensor:
    if column.dtype.kind != "f":  # a category: one row in ten takes another row's label
        result = np.where(rng.random(len(column)) < NOISE, rng.permutation(column), column)
    elif column.min() == column.max():
        result = column
    elif needs_log_transform(column):
        result = column * np.exp(rng.normal(0, NOISE * np.log(column).std(), len(column)))
    else:
        result = column + rng.normal(0, NOISE * compute_centre_and_spread(column)[1], len(column))
    return torch.from_numpy(result)
