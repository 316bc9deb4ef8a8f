"""Traces a model's equations, and gives the solver's placeholders their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridml.exporters.solver import integrator
from hybridml.graph.nodes import Node, sort_topologically
from hybridml.graph.switches import clamp_roots, extract_switches
from hybridml.graph.tracing import trace_graph
from hybridml.model.kalman.equations import Equations
from hybridml.model.kalman.layout import FIRST_POINT_INPUT
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions import tree
from hybridml.physics.expressions.parsing import (
    format_event_name,
    format_rate_name,
    format_start_name,
)


def trace_equations(
    equations: Equations, checks: Sequence[tree.Node], magnitudes: np.ndarray, duration: float
) -> dict[str, Any]:
    """The definitions that replace `placeholders` and the filter's `solve_span`.

    The results are the equations' outputs and then `checks`. `magnitudes` are those of the states.
    Any learned terms apply to all members but an added last one.
    """
    system, added = equations.system, {f"(excess {k})": x for k, x in enumerate(checks)}
    states, weights = system.states, np.pad(equations.weights, [(0, 0), (0, 1)], constant_values=1)
    weights = np.vstack([weights, 0 * weights[:1]]) if equations.unknowns else weights
    counts = [len(equations.inputs), len(equations.constant_names), len(states), weights.shape[1]]
    _, first_constant, first_state, point_size, first_mode = accumulate(
        [FIRST_POINT_INPUT, *counts]
    )
    system = replace(system, terms=system.terms | added)

    def trace_terms(names: Sequence[str], unknowns: Sequence[str] = ()) -> dict[str, Node]:
        """The algebraic `unknowns` are results too, and `names` read those same nodes."""

        def compute_terms(x: list[Tensor]) -> dict[str, Tensor]:
            values = dict(zip(["(time)", "(events)", *equations.inputs], x, strict=False))
            values |= dict(zip(states, x[first_state:], strict=False))
            parameters = torch.stack([*x[first_constant:first_state], *x[point_size:]], 1)
            member = FittedTerms(equations.constant_names, equations.unknowns, parameters[:, :-1])
            for requested in (unknowns, names):
                learned, bare = (
                    terms(system, values, requested)
                    for terms in (member, replace(member, unknowns=[]))
                )
                values |= {k: learned[k].where(x[-1] > 0.5, bare[k])[0] for k in requested}
            return {name: values[name] for name in (*unknowns, *names)}

        return clamp_roots(
            trace_graph(compute_terms, [0] * first_mode), range(first_state, point_size)
        )

    rate_names = list(map(format_rate_name, states))
    nodes = trace_terms([*rate_names, *system.equations], system.unknowns) if states else {}
    rates, switches, mode_count = extract_switches(
        {name: nodes[name] for name in rate_names},
        first_mode,
        *(
            [nodes[name] for name in names if states]
            for names in (system.unknowns, system.equations)
        ),
    )
    events = [format_event_name(x) if x in system.event_states else x for x in states]
    first_switch = first_mode + mode_count
    return {
        "solve_span": integrator.solve_span,
        "compute_initial_states": trace_terms(list(map(format_start_name, states))),
        "compute_events": trace_terms(events),
        "compute_rates": rates,
        "compute_switches": {str(index): node for index, node in enumerate(switches)},
        "compute_results": trace_terms([*equations.outputs, *added]),
        "STATE_COUNT": len(states),
        "RESULT_COUNT": len(equations.outputs) + len(added),
        "WEIGHT_COUNT": weights.shape[1],
        "MODE_COUNT": mode_count,
        "SWITCH_COUNT": len(switches),
        "FIRST_CONSTANT": first_constant,
        "FIRST_STATE": first_state,
        "POINT_SIZE": point_size,
        "FIRST_MODE": first_mode,
        "FIRST_SWITCH": first_switch,
        "FIRST_BAND": first_switch + len(switches),
        "VECTOR_SIZE": first_switch + 2 * len(switches) + 1,  # a view may start at the end
        "CLOCK_INDEX": states.index(system.clock) if system.clock in states else -1,
        "RUN_DURATION": float(duration),
        # A long step could skip a pulse in time.
        "LONGEST_STEP": duration / (100 if system.clock else 1),
        "STATE_SCALES": 10 ** np.log10(np.where(magnitudes > 0, magnitudes, 1)).round(),
        "MEMBER_WEIGHTS": weights.ravel(),
    }


def count_step_operations(definitions: Mapping[str, Any]) -> int:
    """An upper estimate for one attempt of the integrator, while no state slides along a switch."""
    n, order = definitions["STATE_COUNT"], integrator.METHOD_ORDER
    graphs = (definitions[f"compute_{name}"] for name in ("rates", "switches", "switches"))
    graph_cost = sum(len(sort_topologically(graph.values())) for graph in graphs)
    return int((order**2 // 2 + 2 * n + 2) * (graph_cost + 4 * n * n) + 4 * order * n**3)
