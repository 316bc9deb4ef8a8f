"""Predicts one row at a time, and takes late measurements as they come."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from hybridml.data.timestamps import is_in_repeated_hour
from hybridml.errors import InputError
from hybridml.files import replace_atomically
from hybridml.graph.nodes import UnprintableError
from hybridml.kernels.online.records import ALREADY_MEASURED, NO_RECENT_ROW
from hybridml.model.migration import rename_stream_array
from hybridml.model.pipeline import GroupState, Pipeline
from hybridml.model.row_reader import NUMBER_TYPES, RowReader
from hybridml.model.session import OUTPUTS, name_output
from hybridml.model.stages.batch import Batch, IntervalOptions
from hybridml.model.stream_migration import upgrade_group_state

if TYPE_CHECKING:
    from hybridml.model.compiled_rows import CompiledRows

FORMAT_VERSION = 5
MAX_LATE_ROWS = 500  # a measurement may come this many training steps later than its delay
MIN_NEWER_GROUPS = 8  # that must have started since a group's last row before it expires


@dataclass
class StreamGroup:
    state: GroupState
    last_row: int  # the stream's row count at the group's last row
    newer_count: int = 0  # groups that have started since that row
    calls: list[tuple[Any, ...]] = field(default_factory=list)  # of `CompiledRows.bind_calls`


def compute_horizon(pipeline: Pipeline) -> int:
    """The number of training steps for which a row waits for its measurement."""
    feedback, timeline = pipeline.state_filter or pipeline.heads[0].feedback, pipeline.timeline
    return MAX_LATE_ROWS + 2 * (
        feedback.count_delay_steps(timeline) if feedback and timeline else 0
    )


class Stream:
    """Gives the outputs that `predict` gives for the same rows. Get one from `HybridModel.stream`.

    It holds all the state, and never changes the model. The state of a finished group is dropped.

    Examples
    --------
    >>> import pandas as pd
    >>> from hybridml import HybridRegressor
    >>> X = pd.DataFrame({"a": np.random.default_rng(0).normal(size=200)})
    >>> options = {"data.time": "row", "data.delay": 1}
    >>> sensor = HybridRegressor("linear", options=options).fit(X, X["a"].cumsum()).model_
    >>> stream = sensor.stream()
    >>> stream.predict({"a": 0.5})["note"]
    'no measurement is known yet'
    >>> stream.measure(3.0, time=0)
    >>> stream.save("state.safetensors")
    >>> sensor.stream("state.safetensors").predict({"a": 0.5})["note"]
    ''
    """

    def __init__(self, pipeline: Pipeline, corrects: bool, interval: IntervalOptions) -> None:
        self._pipeline, self._corrects, self._interval = pipeline, corrects, interval
        self._stages, self._timeline = pipeline.stages, pipeline.timeline
        self._reader, heads = RowReader(pipeline), pipeline.heads
        self._columns = [[name_output(heads, k, x) for x in OUTPUTS] for k in range(len(heads))]
        self._feedbacks = {k: head.feedback for k, head in enumerate(heads) if head.feedback}
        self._groups: dict[str, StreamGroup] = {}
        self._row_count, self._horizon = 0, compute_horizon(pipeline)
        self._history, self._compiled = pipeline.history, self._compile_rows()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`, which would detach the fast path's views from their arrays."""
        groups = {label: replace(group, calls=[]) for label, group in self._groups.items()}
        return vars(self) | {"_groups": groups, "_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compiled = self._compile_rows()

    def predict(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Predict the next row.

        Parameters
        ----------
        row : mapping or Series
            The inputs by column name, with the time and the group if the model has them. A
            value for the target is used from the time in `known_at`, or else after the delay.

        Returns
        -------
        dict
            mechanism, correction, prediction, lower, upper, in_domain and note.
        """
        label, time = self._locate_row(row)
        cells = self._reader.read_plain_cells(row, time) if self._compiled else None
        if self._compiled and cells:
            group = self._activate_group(label, time)
            group.calls = group.calls or self._compiled.bind_calls(group.state)
            return self._compiled.predict_row(group.calls, cells)
        values, context = self._reader.read_row(row, time)
        group, context.horizon = self._activate_group(label, time), self._horizon
        group.calls.clear()
        with torch.inference_mode():
            batch = self._pipeline.create_batch(values, self._corrects, self._interval, context)
            for name, stage in self._stages.items():
                stage.run([group.state[name]], batch)
        return self._read_outputs(batch)

    def measure(
        self,
        value: float,
        time: Any,
        group: Any = None,
        target: str | None = None,
        known_at: Any = None,
    ) -> None:
        """Add a measurement. It is used from the next row on, but never before it is due.

        Parameters
        ----------
        value : float
            The measured target, in the training unit.
        time : datetime, str or float
            When the sample was taken; a soft sensor assigns it to the last row at or before then.
            If the order of the rows is the time, it is the row's number, counted from 0.
        group : optional
            The sample's group, if the model has groups.
        target : str, optional
            The measured column, if the model has several targets.
        known_at : datetime, str or float, optional
            When the result was reported. By default it is due once the delay has passed.
        """
        targets = self._reader.targets
        if not self._pipeline.has_feedback or self._timeline is None:
            raise InputError("this model uses no measurements; train it with data.delay")
        if not isinstance(value, NUMBER_TYPES) or not math.isfinite(value):
            raise InputError(f"a measurement must be a finite number, not {value!r}")
        if target not in targets and (target is not None or len(targets) > 1):
            raise InputError(f"target={target!r}: should be one of {', '.join(targets)}")
        index, seconds = targets.index(target or targets[0]), self._reader.read_time(time)
        owner, status = self._groups.get(self._reader.read_group(group)), NO_RECENT_ROW
        arguments = float(value), seconds, self._reader.read_report_time(known_at)
        if owner and (state_filter := self._pipeline.state_filter):
            if self._pipeline.physics.add_start_value(
                owner.state["physics"], index, *arguments[:2]
            ):
                return
            status = state_filter.add_measurement(owner.state["state filter"], index, *arguments)
        elif owner:
            state = owner.state[f"feedback {index}"]
            status = self._feedbacks[index].add_measurement(state, *arguments, self._timeline)
            owner.calls.clear()
        if status == NO_RECENT_ROW:
            raise InputError(f"the stream has no recent row for a sample taken at {time}")
        if status == ALREADY_MEASURED:
            raise InputError(f"the row of {time} already has a measurement")

    def save(self, path: str | Path) -> None:
        """Write the state, for `HybridModel.stream` to resume from.

        Parameters
        ----------
        path : str or Path
            A file in the safetensors format, which holds arrays and no code.
        """
        arrays: dict[str, np.ndarray] = {}
        for number, group in enumerate(self._groups.values()):
            for section, state in group.state.items():
                prefix = f"{number}/{section}/"
                arrays |= {prefix + key: np.ascontiguousarray(x) for key, x in state.items()}
        header = {
            "format_version": FORMAT_VERSION,
            "model": self._compute_model_hash(),
            "groups": list(self._groups),
            "activity": [[group.last_row, group.newer_count] for group in self._groups.values()],
            "rows": self._row_count,
        }
        with replace_atomically(Path(path)) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays, {"stream": json.dumps(header)}))

    def load(self, path: Path, earlier_hashes: list[str]) -> None:
        """Resume from a saved state. `earlier_hashes` identified the model in format 2."""
        try:
            with safetensors.safe_open(path, "np") as file:
                header = json.loads(file.metadata()["stream"])
                arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} holds no saved stream: {error}") from None
        if (version := header.get("format_version", 2)) > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a newer version; upgrade hybridml")
        if header["model"] not in (self._compute_model_hash(), *earlier_hashes):
            raise InputError(f"{path} was saved by a stream of another model")
        self._row_count = header["rows"]
        sections: list[GroupState] = [{name: {} for name in self._stages} for _ in header["groups"]]
        for name, array in arrays.items():
            name = name if "format_version" in header else rename_stream_array(name)
            number, section, key = name.split("/", 2)
            sections[int(number)].setdefault(section, {})[key] = array
        activity = header.get("activity", [[self._row_count, 0]] * len(sections))
        for label, state, counts in zip(header["groups"], sections, activity, strict=True):
            if version < FORMAT_VERSION:
                upgrade_group_state(self._pipeline, state, version)
            self._groups[label] = StreamGroup(state, *counts)

    def _compile_rows(self) -> "CompiledRows | None":
        """A soft sensor's fast path, if its graph is the float64 arithmetic of `predict`."""
        pipeline = self._pipeline
        if (
            pipeline.history is None
            or len(pipeline.heads) > 1
            or not pipeline.physics.is_traceable
            or any(weight.dtype == torch.float32 for weight in pipeline.parameters())
        ):
            return None
        from hybridml.model.compiled_rows import CompiledRows  # it loads numba

        with suppress(UnprintableError):
            return CompiledRows(pipeline, self._corrects, self._interval, self._horizon)
        return None

    def _activate_group(self, label: str, time: float) -> StreamGroup:
        """Count a row of the group, which starts if it is new."""
        if label not in self._groups:
            self._drop_finished_groups(time)
            self._groups[label] = StreamGroup(self._pipeline.create_state(), self._row_count)
        group = self._groups[label]
        group.last_row, group.newer_count = self._row_count, 0
        self._row_count += 1
        return group

    def _locate_row(self, row: Mapping[str, Any]) -> tuple[str, float]:
        """The row's group and time."""
        timeline = self._timeline
        if timeline is None:
            return "", 0
        label = self._reader.read_group(row.get(timeline.group or ""))
        time = self._reader.read_time(row.get(timeline.time)) if timeline.time else self._row_count
        latest = self._get_latest_time(self._groups[label]) if label in self._groups else -math.inf
        if time < latest and not (timeline.dated and is_in_repeated_hour(time, latest)):
            raise InputError(f"the row of {row[str(timeline.time)]} is older than the last")
        return label, float(max(time, latest))

    def _get_latest_time(self, group: StreamGroup) -> float:
        assert self._history is not None
        return self._history.get_latest_time(group.state["history"])

    def _drop_finished_groups(self, time: float) -> None:
        """Called when a group starts at `time`. Parallel lines, even paused ones, are retained."""
        for label, group in list(self._groups.items()):
            assert self._timeline is not None
            group.newer_count += 1
            if (
                group.newer_count >= MIN_NEWER_GROUPS
                and self._row_count - group.last_row > self._horizon
                and abs(time - self._get_latest_time(group)) > self._timeline.gap
            ):
                del self._groups[label]

    def _read_outputs(self, batch: Batch) -> dict[str, Any]:
        is_valid = batch.outputs[0].is_valid[0]
        outputs: dict[str, Any] = {
            name: float(values[0]) if is_valid else math.nan for name, values in batch.terms.items()
        }
        for columns, output in zip(self._columns, batch.outputs, strict=True):
            is_valid = bool(output.is_valid[0])
            tensors = output.mechanism, output.prediction, output.lower, output.upper
            mechanism, *results = (x.numpy()[0].item() if is_valid else math.nan for x in tensors)
            in_domain, note = is_valid and bool(output.in_domain[0]), output.messages.text[0]
            values = mechanism, results[0] - mechanism, *results, in_domain, note
            outputs |= dict(zip(columns, values, strict=True))
        return outputs

    def _compute_model_hash(self) -> str:
        history, mechanism = self._pipeline.history, self._pipeline.physics.mechanism
        windows = [list(window) for window in history.windows] if history else []
        description = [windows, mechanism.describe(), mechanism.constant_values]
        digest = hashlib.sha256(json.dumps([*description, self._corrects]).encode())
        # Sorted by content, so that the hash survives a change in the order of the fields.
        tensors = self._pipeline.state_dict().values()
        for content in sorted(tensor.numpy().tobytes() for tensor in tensors):
            digest.update(content)
        return digest.hexdigest()
