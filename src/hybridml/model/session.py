"""Runs a table through a pipeline, in chunks of any size, and carries each group's state along."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from hybridml.data.inputs import Inputs
from hybridml.data.messages import RowMessages
from hybridml.data.timestamps import Timestamps
from hybridml.errors import InputError
from hybridml.kernels import CHUNK_ROWS
from hybridml.model.chunks import ROW_BLOCK
from hybridml.model.pipeline import GroupState, Head, Pipeline
from hybridml.model.predictors import Predictor, optimise_predictors
from hybridml.model.stages.batch import Batch, IntervalOptions, RowContext
from hybridml.tables.headers import match_column, split_unit
from hybridml.tables.table import Table

OUTPUTS = ("mechanism", "correction", "prediction", "lower", "upper", "in_domain", "note")


class OutOfOrderError(InputError):
    """A chunk has rows older than those of an earlier chunk, so the table must be read whole."""


class RowBlock(NamedTuple):
    """Rows of a table that are predicted together."""

    positions: np.ndarray | slice  # in the table
    row_count: int  # the batch's further rows are padding
    states: list[GroupState]  # one for each of the batch's segments
    batch: Batch


@dataclass(frozen=True)
class TablePrediction:
    outputs: pd.DataFrame  # the output columns, indexed as the table is
    new_measurements: np.ndarray  # (rows, targets); NaN if blank, or if the model has seen it


def name_output(heads: Sequence[Head], index: int, output: str) -> str:
    """The column of one of the `OUTPUTS`. With several targets, it has the target as a prefix."""
    return output if len(heads) == 1 else f"{heads[index].name}_{output}"


def read_measurements(inputs: Inputs, head: Head, table: Table) -> np.ndarray:
    """The target's column in the training unit; NaN where it is blank, or if there is none."""
    target = head.target
    free = [header for header in table.headers if header == target or header not in inputs.columns]
    if not match_column(target, free) and not match_column(split_unit(target)[0], free):
        return np.full(len(table.cells), np.nan)
    units = {target: head.unit} if head.unit else {}
    column = Inputs([target], [], units, inputs.missing_values, optional=[target])
    return column.read(table)[0][target].to_numpy()


class Session:
    """One pass over a table. Within a chunk, the rows may come in any order."""

    def __init__(
        self,
        pipeline: Pipeline,
        corrects: bool,
        interval: IntervalOptions | None,
        is_scored: bool = False,
    ) -> None:
        self.pipeline, self.corrects, self.interval = pipeline, corrects, interval
        # Without history only a score reads the targets, so their columns must cause no error.
        self._reads_targets = is_scored or pipeline.history is not None
        self.states: dict[str, GroupState] = {}  # by the group's label
        self.row_count = 0

    def predict(self, table: Table) -> TablePrediction:
        """The outputs for the table's next chunk."""
        pipeline, block_rows, row_count = self.pipeline, CHUNK_ROWS, len(table.cells)
        # Compiled predictors round differently, and feedback would carry that into later rows.
        if pipeline.history is None and row_count > CHUNK_ROWS:
            pipeline = optimise_predictors(pipeline, row_count)
            predictors = (part for part in pipeline.modules() if isinstance(part, Predictor))
            block_rows = min((part.chunk_rows for part in predictors), default=block_rows)
        heads, stages = pipeline.heads, pipeline.stages
        errors, blocks = self.read_blocks(table, block_rows)
        names = pipeline.term_names
        terms = np.full((len(names), row_count), np.nan)
        numbers = np.full((len(heads), 5, row_count), np.nan)  # the first 4 outputs, and measured
        in_domain = np.zeros((len(heads), row_count), bool)
        notes = [errors.select_rows(slice(None)) for _ in heads]
        for positions, count, states, batch in blocks:
            with torch.inference_mode():
                for name, stage in stages.items():
                    stage.run([state[name] for state in states], batch)
            for k, output in enumerate(batch.outputs):
                measured = np.where(output.is_new, batch.rows.measured[:, k], np.nan)
                results = output.mechanism, output.prediction, output.lower, output.upper, measured
                block = np.where(output.is_valid, np.stack(results), np.nan)
                numbers[k][:, positions] = block[:, :count]
                in_domain[k, positions] = (output.is_valid & output.in_domain.numpy())[:count]
                if output.messages.mask.any():
                    notes[k].text[positions] = output.messages.text[:count]
                    notes[k].mask[positions] = output.messages.mask[:count]
            for values, name in zip(terms, names, strict=True):
                is_valid = batch.outputs[0].is_valid
                values[positions] = np.where(is_valid, batch.terms[name], np.nan)[:count]

        index, columns = table.cells.index, dict[str, object](zip(names, terms, strict=True))
        for k, (mechanism, prediction, lower, upper, _) in enumerate(numbers):
            results = (mechanism, prediction - mechanism, prediction, lower, upper)
            outputs = zip(OUTPUTS, [*results, in_domain[k], notes[k].as_series(index)], strict=True)
            columns |= {name_output(heads, k, name): values for name, values in outputs}
        return TablePrediction(pd.DataFrame(columns, index, copy=False), numbers[:, 4].T)

    def read_blocks(
        self, table: Table, block_rows: int = CHUNK_ROWS
    ) -> tuple[RowMessages, Iterator[RowBlock]]:
        """The errors in the table's cells, and its rows as batches that no stage has run on yet."""
        pipeline, inputs = self.pipeline, self.pipeline.inputs
        (columns, errors), row_count = inputs.read_columns(table), len(table.cells)
        values = pipeline.features.encode_labels(columns)
        values |= {name: torch.from_numpy(columns[name]) for name in inputs.numeric}
        if groups := pipeline.physics.groups:
            values |= groups.read_indices(table)
        labels = {name: columns[name].to_numpy(object) for name in inputs.text}
        measured = np.full((row_count, len(pipeline.heads)), np.nan)
        for index, head in enumerate(pipeline.heads if self._reads_targets else []):
            measured[:, index] = read_measurements(inputs, head, table)
        times, row_filter = np.zeros(row_count), pipeline.row_filter
        condition_results = row_filter.condition.evaluate_table(table) if row_filter else times
        if timeline := pipeline.timeline:
            stamps = timeline.read_timestamps(
                table, inputs.missing_values, errors, self.row_count, pipeline.has_feedback
            )
            stamps.check_no_time_reset(table, measured)
            times, layouts = stamps.monotonic_times, self._split_sequences(stamps, block_rows)
        else:
            starts = range(0, row_count, block_rows)
            layouts = ((slice(k, min(k + block_rows, row_count)), [], []) for k in starts)
        self.row_count += row_count

        def create_block(
            positions: np.ndarray | slice, segments: list[slice], states: list[GroupState]
        ) -> RowBlock:
            rows, count = positions, len(times[positions])
            # Float32 libraries round a ragged end differently from a whole block of rows.
            if padding := -count % ROW_BLOCK:
                rows = np.r_[positions][np.arange(count + padding).clip(max=count - 1)]
            messages = errors.select_rows(rows)
            messages.mask[count:] = False
            is_valid = ~messages.mask & (np.arange(count + padding) < count)
            cells = {name: column[rows] for name, column in labels.items()}
            context = RowContext(messages, is_valid, cells, measured[rows], times[rows], segments)
            context.condition_results = condition_results[rows]
            if timeline and stamps.report_delays is not None:
                context.known_at = stamps.known_at[rows]
            block = {name: torch.from_numpy(x.numpy()[rows]) for name, x in values.items()}
            batch = pipeline.create_batch(block, self.corrects, self.interval, context)
            return RowBlock(positions, count, states, batch)

        return errors, (create_block(*layout) for layout in layouts)

    def _split_sequences(
        self, stamps: Timestamps, block_rows: int
    ) -> Iterator[tuple[np.ndarray | slice, list[slice], list[GroupState]]]:
        """Each block's positions, segments and states. A block holds a group at most once."""
        assert self.pipeline.history is not None
        positions: list[np.ndarray] = []
        segments, states, size = [], [], 0
        for sequence in stamps.sequences:
            label = stamps.get_label(sequence[0])
            state = self.states.get(label) or self.pipeline.create_state()
            self.states[label] = state
            latest = self.pipeline.history.get_latest_time(state["history"])
            if stamps.monotonic_times[sequence[0]] < latest:
                raise OutOfOrderError("the rows are not in time order")
            for start in range(0, len(sequence), block_rows):
                positions.append(sequence[start : start + block_rows])
                segments.append(slice(size, size := size + len(positions[-1])))
                states.append(state)
                if size >= block_rows:
                    yield np.concatenate(positions), segments, states
                    positions, segments, states, size = [], [], [], 0
        if positions:
            yield np.concatenate(positions), segments, states
