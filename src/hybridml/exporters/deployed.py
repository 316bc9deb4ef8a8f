"""Builds the export descriptions of a model without states."""

import json
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hybridml.config.unknowns import has_implicit_equations
from hybridml.data.inputs import drop_duplicates
from hybridml.data.validity import is_finite
from hybridml.exporters.anonymization import (
    anonymize_model,
    list_stored_rows,
    synthesize_rows,
)
from hybridml.exporters.constraints import trace_constraints
from hybridml.exporters.description import RESULTS, ExportModel, Input, Reference, TensorModel
from hybridml.graph.nodes import UnprintableError
from hybridml.graph.tracing import trace_graph
from hybridml.model.hybrid_model import HybridModel, resolve_output_names
from hybridml.physics.expressions.evaluation import Values
from hybridml.tables.captions import append_unit
from hybridml.tables.labels import find_label_indices
from hybridml.tables.table import Table

TOLERANCE = 1e-3  # relative to the correction; a network's float32 rounding is far below it
EXAMPLE_COUNT = 3
HOLDS_ALL_TARGETS = False


class Deployed(nn.Module):
    """The model as a function of its input columns, each (rows,)."""

    def __init__(self, model: HybridModel) -> None:
        super().__init__()
        pipeline = model.pipeline
        self.pipeline, self.corrects, self.interval = pipeline, model.corrects, model.interval
        (head,), inputs = pipeline.heads, pipeline.inputs
        self.levels = {item.column: item.levels for item in pipeline.features.categorical}
        self.columns, self.numeric = inputs.columns, inputs.numeric
        self.mechanism_input = None
        if (
            pipeline.physics.mechanism.is_python
        ):  # Python code cannot be exported, so its value is an input
            used = [name for formula in pipeline.features.numeric for name in formula.columns]
            others = head.guard.domain.other_inputs
            if pipeline.history:  # those two name lagged columns too
                used, others = inputs.numeric, []
            self.mechanism_input = resolve_output_names(self.columns)["mechanism"]
            self.numeric = drop_duplicates([*used, *others, self.mechanism_input])
            self.columns = self.numeric + inputs.text
        self.sentinels = [float(x) for x in inputs.missing_values if not isinstance(x, str)]

    def forward(self, columns: list[Tensor]) -> tuple[Tensor, ...]:
        """The `RESULTS`."""
        results = self.compute_results(dict(zip(self.columns, columns, strict=True)))
        return tuple(results[name] for name in RESULTS)

    def compute_results(self, inputs: Values) -> dict[str, Tensor]:
        """The `RESULTS`, the mechanism and the learned terms. An invalid row's results are NaN."""
        codes = {name: inputs[name].clamp(max=len(levels)) for name, levels in self.levels.items()}
        pipeline = self.pipeline
        batch = pipeline.create_batch({**inputs, **codes}, self.corrects, self.interval)
        pipeline.physics(batch, inputs[self.mechanism_input] if self.mechanism_input else None)
        pipeline(batch)
        (output,) = batch.outputs
        # The inputs are tested explicitly, since clamping to the bounds could hide a NaN.
        cells = torch.stack([output.mechanism * 0, *(inputs[name] for name in self.numeric)], 1)
        valid = is_finite(cells).all(1)
        for sentinel in self.sentinels:
            valid = valid & (cells[:, 1:] != cells.new_tensor(sentinel)).all(1)
        for name, levels in self.levels.items():
            valid = valid & (inputs[name] <= len(levels))
        for is_invalid in pipeline.heads[0].guard.find_invalid_rows(batch).values():
            valid = valid & ~is_invalid
        if pipeline.row_filter:
            valid = valid & (pipeline.row_filter.condition(inputs).abs() > 0)
        numbers = output.prediction, output.lower, output.upper, output.mechanism
        *ends, mechanism = (values.where(valid, torch.nan) for values in numbers)
        results = dict(zip(RESULTS, (*ends, output.in_domain & valid), strict=True))
        results["mechanism"] = mechanism
        return results | {name: term for name, term in batch.terms.items() if name not in results}


def prepare_model(
    model: HybridModel, exact: bool, probes: Table | None = None
) -> tuple[HybridModel, list[str]]:
    """The model to trace, and sentences on the training rows that it holds or has lost."""
    residuals = [x.residual for x in model.pipeline.heads if x.residual and model.corrects]
    if not all(residual.coupling.capabilities.printable for residual in residuals):
        raise UnprintableError("this model has no form as formulas")
    return (model, list_stored_rows(model)) if exact else anonymize_model(model, probes)


def build_export_model(model: HybridModel, exact: bool = False) -> ExportModel:
    """Holds no training row unless `exact`. Raises UnprintableError if there is no graph."""
    model, notices = prepare_model(model, exact)
    deployed = Deployed(model)
    reference = _build_reference(model, deployed)
    examples, outputs = _select_examples(model, deployed)
    inputs = describe_inputs(model, deployed, reference.inputs, examples)
    names = [item.name for item in inputs]

    def compute_outputs(columns: list[Tensor]) -> dict[str, Tensor]:
        return deployed.compute_results(dict(zip(names, columns, strict=True)))

    levels = [len(item.levels) for item in inputs]
    is_implicit = has_implicit_equations(model.pipeline.physics.mechanism.describe())
    return ExportModel(
        f"A model of {append_unit(model.target, model.pipeline.heads[0].unit)}",
        inputs,
        trace_graph(compute_outputs, levels),
        list(list_remarks(model, deployed.mechanism_input)),
        Reference(reference.inputs[names], reference.outputs, reference.tolerances),
        pd.concat([examples[names], outputs[list(RESULTS)]], axis=1),
        notices=notices,
        trace_constraints=partial(trace_constraints, compute_outputs, levels)
        if is_implicit
        else None,
    )


def build_tensor_model(model: HybridModel) -> TensorModel:
    deployed = Deployed(model)
    reference = _build_reference(model, deployed)
    values = model.pipeline.features.to_tensors(reference.inputs)
    return TensorModel(
        deployed,
        [_describe_input(model, deployed, name) for name in deployed.columns],
        [values[name] for name in deployed.columns],
        list(resolve_output_names(deployed.columns, RESULTS).values()),
        {
            "target": model.target,
            "units": json.dumps(model.pipeline.inputs.units, ensure_ascii=False),
        },
        [
            "The file holds the fitted model and each input's training range.",
            *(list_stored_rows(model) or ["It holds no training row."]),
        ],
        reference,
    )


def predict_examples(model: HybridModel) -> None:
    """Evaluate the model on rows from the training data, to calibrate its Newton steps."""
    _predict_rows(model, Deployed(model), model.examples.numpy())


def _predict_rows(
    model: HybridModel, deployed: Deployed, numbers: np.ndarray, irregular_count: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Inputs with random labels, and their outputs. The last rows' may be unseen or blank."""
    rng, rows = (
        np.random.default_rng(0),
        pd.DataFrame(numbers, columns=model.pipeline.inputs.numeric),
    )
    for name, levels in deployed.levels.items():
        rows[name] = [
            *rng.choice(levels, len(rows) - irregular_count).tolist(),
            *rng.choice([*levels, *levels, "(unseen)", ""], irregular_count).tolist(),
        ]
    outputs = model.compute_outputs(Table(rows))
    if deployed.mechanism_input:
        rows[deployed.mechanism_input] = outputs["mechanism"]
    return rows, outputs


def _build_reference(model: HybridModel, deployed: Deployed) -> Reference:
    """The model's example rows, then the same with small and with large perturbations."""
    rng, examples = np.random.default_rng(0), model.examples.numpy()
    noise = np.ptp(examples, axis=0) * rng.normal(size=(3, *examples.shape))
    numbers = np.vstack(examples + noise * np.array([0, 0.02, 0.4])[:, None, None])
    rows, outputs = _predict_rows(model, deployed, numbers, 2 * len(examples))
    corrections = outputs["correction"]
    scale = corrections.quantile(0.75) - corrections.quantile(0.25) or corrections.abs().median()
    tolerances = dict.fromkeys(RESULTS, TOLERANCE * scale) | {"in_domain": 0}
    return Reference(rows, outputs, tolerances)


def _select_examples(model: HybridModel, deployed: Deployed) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Synthetic inputs and their outputs, in the domain if any are, spread over the predictions."""
    rows, outputs = _predict_rows(model, deployed, synthesize_rows(model.examples.numpy()))
    quality = outputs["prediction"].notna().astype(int) + outputs["in_domain"]
    ordered = outputs["prediction"][quality == quality.max()].sort_values().index.to_numpy()
    parts = np.array_split(ordered, min(EXAMPLE_COUNT, len(ordered)))
    selected = [part[len(part) // 2] for part in parts]
    return rows.loc[selected], outputs.loc[selected]


def describe_inputs(
    model: HybridModel, deployed: Deployed, probes: pd.DataFrame, examples: pd.DataFrame
) -> list[Input]:
    """In the order of the features, and then the others."""
    features, (head,) = model.pipeline.features, model.pipeline.heads
    domain = head.guard.domain
    used = [name for formula in features.numeric for name in formula.columns]
    order = [*model.pipeline.inputs.order, *used, *deployed.levels, *deployed.columns]
    # The domain has no range for a column that is read only within a feature's formula.
    training = head.sample.values if head.sample else probes[: len(model.examples)]
    if deployed.mechanism_input and head.sample:
        training = {**training, deployed.mechanism_input: head.sample.mechanism}
    limits = {
        name: (float(training[name].min()), float(training[name].max()))
        for name in deployed.numeric
        if name in training
    }
    ends = zip(domain.low.tolist(), domain.high.tolist(), strict=True)
    limits |= dict(zip([*features.names, *domain.other_inputs], ends, strict=False))
    defaults = examples.iloc[len(examples) // 2]
    return [
        _describe_input(model, deployed, name, limits.get(name), defaults[name])
        for name in sorted(deployed.columns, key=order.index)
    ]


def _describe_input(
    model: HybridModel,
    deployed: Deployed,
    name: str,
    limits: tuple[float, float] | None = None,
    default: float | str = 0.0,
) -> Input:
    if not (levels := deployed.levels.get(name)):
        is_mechanism = name == deployed.mechanism_input
        unit = (
            model.pipeline.heads[0].unit if is_mechanism else model.pipeline.inputs.units.get(name)
        )
        return Input(name, unit, limits, float(default))
    codes = encode_spellings(model, levels)
    return Input(name, default=codes.get(str(default), 0), levels=levels, codes=codes)


def encode_spellings(model: HybridModel, levels: list[str]) -> dict[str, float]:
    """`Input.codes`."""
    # A spreadsheet or a data frame may turn the label 007 into 7 or 7.0, and True into TRUE.
    numbers = pd.to_numeric(pd.Series(levels), errors="coerce").dropna().astype(float).tolist()
    variants = [*map(str.upper, levels), *map(str.lower, levels), *map(repr, numbers)]
    spellings = drop_duplicates([*levels, *variants, *(f"{number:.15g}" for number in numbers)])
    indices = find_label_indices(pd.Series(spellings, dtype="str"), levels).tolist()
    codes = {text: index for text, index in zip(spellings, indices, strict=True) if index >= 0}
    missing = [
        x if isinstance(x, str) else f"{x:.15g}" for x in model.pipeline.inputs.missing_values
    ]
    return codes | dict.fromkeys(["", " ", *missing], math.nan)


def list_remarks(model: HybridModel, mechanism_input: str | None) -> Iterator[str]:
    pipeline = model.pipeline
    if mechanism_input:
        source = pipeline.physics.mechanism.describe()
        yield f"The input '{mechanism_input}' is the value of {source}."
    elif not pipeline.physics.mechanism.is_absent:
        yield f"Mechanism: {pipeline.physics.mechanism.describe()}"
    if not model.corrects:
        yield "No correction is applied, because none clearly beat the mechanism."
    yield from describe_interval(model)


def describe_interval(model: HybridModel) -> Iterator[str]:
    if np.isnan(
        model.pipeline.heads[0].interval.get_multiples(model.interval, model.corrects)
    ).all():
        yield "This model has no interval, so lower and upper are empty."
    else:
        where = {"both": "between lower and upper", "lower": "above lower", "upper": "below upper"}
        confidence = f", with {100 * model.confidence:g}% confidence" if model.confidence else ""
        yield f"{100 * model.level:g}% of new measurements lie {where[model.side]}{confidence}."
        if model.confidence and model.group_offsets == "normal":
            yield "That assumes that the groups' mean errors are normally distributed."
    yield "in_domain is false (0) for inputs unlike the training rows. Do not rely on those."
