"""A stream's fast path: the graph of all stages, evaluated on one row without any tensor."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from numba import typeof
from torch import Tensor

from hybridml.graph.interpreter import GraphProgram, execute_code
from hybridml.graph.nodes import StepCall
from hybridml.graph.tracing import trace_graph
from hybridml.kernels.jit import Kernel
from hybridml.kernels.online.arrays import grow_full_rings
from hybridml.kernels.online.step import import_compiled
from hybridml.model.pipeline import GroupState, Pipeline
from hybridml.model.session import OUTPUTS
from hybridml.model.stages.batch import IntervalOptions, NoteText
from hybridml.model.traced_rows import list_row_columns, run_traced_row


class RowProgram:
    """Its inputs are the time, the report time, the measurement and `list_row_columns`.

    Its results are the output columns, whose `note` counts the notes, and then each note's mask
    and details. A row must have no blank input and no unseen label, whose notes name the cell.
    """

    def __init__(
        self, pipeline: Pipeline, corrects: bool, interval: IntervalOptions, horizon: int
    ) -> None:
        names = list_row_columns(pipeline)
        self.output_names = [*pipeline.physics.term_names, *OUTPUTS]
        self.notes: list[tuple[NoteText, int, slice]] = []  # with its indices in the results

        def compute_results(inputs: list[Tensor]) -> dict[str, Tensor]:
            cells, signals = dict(zip(names, inputs[3:], strict=True)), inputs[:3]
            batch = run_traced_row(pipeline, corrects, interval, horizon, cells, signals)
            output: Any = batch.outputs[0]
            parts = output.mechanism, output.prediction - output.mechanism, output.prediction
            numbers = *batch.terms.values(), *parts, output.lower, output.upper
            results = [values.where(output.is_valid, torch.nan) for values in numbers]
            notes = output.messages.notes
            results += [output.in_domain & output.is_valid, sum(x.mask.double() for x in notes)]
            for mask, text, details in notes:
                start = len(results)
                results += [mask, *([] if details is None else details.T)]
                self.notes.append((text, start, slice(start + 1, len(results))))
            return {str(index): values for index, values in enumerate(results)}

        levels = {item.column: len(item.levels) for item in pipeline.features.categorical}
        level_counts = [0, 0, 0] + [levels.get(name, 0) for name in names]
        self.input_count = len(level_counts)
        self.program = GraphProgram(
            [*trace_graph(compute_results, level_counts).values()], self.input_count
        )


_programs = WeakKeyDictionary[Pipeline, dict[tuple[Any, ...], RowProgram]]()


class CompiledRows:
    """The registers of one stream. Tracing takes a moment, so a model's streams share a program."""

    def __init__(self, pipeline: Pipeline, *options: Any) -> None:
        """`options` are the further arguments of `RowProgram`."""
        programs = _programs.setdefault(pipeline, {})
        if options not in programs:
            programs[options] = RowProgram(pipeline, *options)
        self._row = row = programs[options]
        self._registers = registers = row.program.registers.copy()
        *segments, last = row.program.segments
        self._inputs, self._results = registers[: row.input_count], registers[last.inputs]
        self._last_code, self._loops = last.code, dict[StepCall, Kernel]()
        self._calls = [
            (code, call, registers[None, inputs], registers[None, outputs])
            for code, inputs, call, outputs in segments
        ]

    def bind_calls(self, state: GroupState) -> list[tuple[Any, ...]]:
        """The argument of `predict_row` for a group. It expires when a ring buffer grows."""
        calls = []
        for code, call, inputs, outputs in self._calls:
            assert call is not None
            arguments = (
                call.step.parameters,
                call.step.bind_state(state[call.name]),
                inputs,
                outputs,
            )
            if call not in self._loops:  # numba's dispatch by type would double a call's overhead
                loop = import_compiled().compile_row_loop(call.step.function)
                self._loops[call] = loop.compile(tuple(map(typeof, arguments)))
            calls.append((code, self._loops[call], arguments, state[call.name]))
        return calls

    def predict_row(self, calls: list[tuple[Any, ...]], inputs: Sequence[float]) -> dict[str, Any]:
        """The output columns. `calls` is cleared if it has expired."""
        registers, is_expired = self._registers, False
        self._inputs[:] = inputs
        for code, loop, arguments, state in calls:
            execute_code(code, registers)
            if loop(*arguments):
                grow_full_rings(state)
                is_expired = True
        execute_code(self._last_code, registers)
        if is_expired:
            calls.clear()
        results = self._results.tolist()
        outputs: dict[str, Any] = dict(zip(self._row.output_names, results, strict=False))
        outputs["in_domain"] = outputs["in_domain"] > 0
        outputs["note"] = (
            "; ".join(
                text if isinstance(text, str) else text(self._results[None, details])[0]
                for text, index, details in self._row.notes
                if results[index]
            )
            if outputs["note"]
            else ""
        )
        return outputs
