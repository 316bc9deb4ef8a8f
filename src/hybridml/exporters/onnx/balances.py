"""The right-hand side of a system of balances, as a torch module."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hybridml.errors import InputError
from hybridml.exporters.description import (
    Input,
    Reference,
    TensorModel,
)
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.stages.dynamics import TOLERANCE, DynamicPhysics
from hybridml.model.unknowns.functions import compile_system
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions.parsing import format_rate_name, format_start_name
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import Name
from hybridml.physics.solver.program import Runs

RATE_TOLERANCE = 1e-5  # relative to each output's largest value


class RightHandSide(nn.Module):
    """States and inputs, each (rows,) → the mean of each result (rows,), then (members, rows)."""

    def __init__(self, model: HybridModel) -> None:
        super().__init__()
        balances = _get_physics(model).mechanism
        self.system, self.fitted = balances.system, _get_fitted_terms(model)
        states = self.system.states
        self.results = [format_rate_name(state) for state in states if state != balances.clock]
        self.results += [target for target in balances.targets if target not in states]
        dependencies = self.system.find_dependencies(self.results)
        self.symbols = states + [symbol for symbol in balances.bindings if symbol in dependencies]

    def forward(self, columns: list[Tensor]) -> tuple[Tensor, ...]:
        values = dict(zip(self.symbols, columns, strict=True))
        members = self.fitted(self.system, values, self.results).values()
        return *(result.mean(0) for result in members), *members


def build_tensor_model(model: HybridModel) -> TensorModel:
    """The right-hand side, for the user's solver."""
    module, balances = RightHandSide(model), _get_physics(model).mechanism
    system, fitted, examples = module.system, module.fitted, _get_physics(model).examples.numpy()
    noise = np.ptp(examples, axis=0) * np.random.default_rng(0).normal(size=examples.shape)
    probes = np.vstack([examples, examples + 0.3 * noise])
    states, inputs = np.hsplit(probes, [len(system.states)])
    runs = Runs(np.zeros(len(probes)), inputs, np.arange(len(probes) + 1))
    solutions = _solve_members(model, module.results, runs, restarts=states)
    outputs = pd.DataFrame(solutions.mean(0), None, module.results)
    rows = pd.DataFrame(probes, columns=[*system.states, *balances.bindings])[module.symbols]
    details = {
        "units": model.pipeline.inputs.units,
        "constants": {name: members[:, 0].tolist() for name, members in fitted.constants.items()},
        "starts": {
            format_start_name(x): to_text(system.terms[format_start_name(x)]) for x in system.states
        },
    }
    return TensorModel(
        module,
        list(map(Input, module.symbols)),
        [torch.tensor(rows[symbol].to_numpy().copy()) for symbol in module.symbols],
        [*module.results, *(f"{name} by member" for name in module.results)],
        {"target": model.target, "equations": balances.text}
        | {key: json.dumps(value, ensure_ascii=False) for key, value in details.items()},
        [
            "The file holds the right-hand side of the balances, for a solver of your own.",
            "It holds no training row. Each output 'by member' is of shape (members, rows).",
        ],
        _build_reference(rows, outputs),
    )


def _get_physics(model: HybridModel) -> DynamicPhysics:
    """The physics stage, if it is all that the predictions depend on."""
    pipeline, physics = model.pipeline, model.pipeline.physics
    unsupported = {
        "a state filter": pipeline.state_filter is not None,
        "bounds.max_correction": any(x.guard.max_correction is not None for x in pipeline.heads),
        "a residual learner": model.corrects and any(head.residual for head in pipeline.heads),
        "a category": bool(pipeline.features.indicators),
        "an X(+) line": bool(physics.system.event_states),
        "a lag or a moving mean": bool(
            pipeline.history and any(x.reach for x in pipeline.history.windows)
        ),
    }
    if reason := next((reason for reason, is_used in unsupported.items() if is_used), None):
        raise InputError(
            f"an .onnx file cannot hold {reason}; export this model as .py, .c or .fmu"
        )
    assert isinstance(physics, DynamicPhysics)
    return physics


def _get_fitted_terms(model: HybridModel) -> FittedTerms:
    """The ensemble that `predict` uses, or else the equations alone as one member."""
    constants = _get_physics(model).mechanism.constants
    member = torch.tensor([[*constants.values()]], dtype=torch.float64)
    terms = _get_physics(model).terms if model.corrects else None
    return terms or FittedTerms(list(constants), [], member)


def _solve_members(
    model: HybridModel, names: Sequence[str], runs: Runs, restarts: np.ndarray | None = None
) -> np.ndarray:
    """(members, rows, names)."""
    balances, fitted = _get_physics(model).mechanism, _get_fitted_terms(model)
    outputs, symbols = list(map(Name, names)), list(balances.bindings)
    program = compile_system(balances.system, outputs, fitted.names, symbols, fitted.unknowns)
    members = fitted.members.numpy()
    return np.array([program.solve(x, runs, TOLERANCE, restarts=restarts).outputs for x in members])


def _build_reference(inputs: pd.DataFrame, outputs: pd.DataFrame) -> Reference:
    """A row is compared if each output is finite on it, or like an absent limit, on no row."""
    is_finite_cell = np.isfinite(outputs.to_numpy())
    outputs = outputs[(is_finite_cell | ~is_finite_cell.any(0)).all(1) & is_finite_cell[:, 0]]
    if outputs.empty:
        raise InputError("the balances have no finite solution to verify an export against")
    return Reference(inputs, outputs, (RATE_TOLERANCE * outputs.abs().max().fillna(0)).to_dict())
