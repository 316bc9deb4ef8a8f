"""Runs a pipeline on independent cases, for `optimize` and `suggest`."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.data.messages import RowMessages
from hybridml.decisions.cases import GROUP, Cases, Columns, Observations
from hybridml.decisions.simulator import (
    DOMAIN,
    LinearResponse,
    Response,
    Simulator,
    describe_range_limit,
)
from hybridml.errors import InputError
from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.model.pipeline import Head, Pipeline
from hybridml.model.session import Session
from hybridml.model.stages.base import Stage
from hybridml.model.stages.batch import Batch, IntervalOptions, RowContext, TargetOutput
from hybridml.model.stages.dynamics import name_state_column
from hybridml.model.stages.history import History
from hybridml.model.stages.physics import Physics
from hybridml.physics.expressions.terms import evaluate_terms
from hybridml.tables.labels import canonicalize_labels
from hybridml.tables.table import Table

CONSTANT_STEP = 1e-5  # of a forward difference, in `constant_scales`


class PipelineSimulator(Simulator):
    def __init__(
        self,
        pipeline: Pipeline,
        corrects: bool,
        interval: IntervalOptions,
        observations: Observations | None,
    ) -> None:
        physics, heads, mechanism = pipeline.physics, pipeline.heads, pipeline.physics.mechanism
        if pipeline.has_feedback:
            raise InputError(
                "with data.delay a prediction changes with every measurement; train without it, "
                "or in Python use model.without_feedback()"
            )
        if not mechanism.follows_inputs:
            raise InputError(
                f"the mechanism is the {mechanism.describe()}, which cannot follow a change in "
                f"the inputs; train with it as a formula"
            )
        if pipeline.history:
            history = cast(History, physics.create_case_history(pipeline.history))
            pipeline = replace(pipeline, history=history, frozen_inputs=None)
        self.pipeline, self.corrects, self.interval = pipeline, corrects, interval
        self.terms = physics.terms if corrects else None
        couplings = [head.residual.coupling for head in heads if head.residual and corrects]
        names, covariance = physics.get_covariance(corrects)
        constants = {name: float(mechanism.constant_values[name]) for name in names}
        if self.terms:
            constants = {name: float(self.terms.constants[name].mean()) for name in names}
        levels = {
            column: sorted({*canonicalize_labels(pd.Series(observations.labels[column]))} - {""})
            for column in (observations.inputs.text if observations else [])
            if observations
        } | {categories.column: categories.levels for categories in pipeline.features.categorical}
        targets = {head.name: head.target for head in heads}
        target_names = {*targets, *targets.values()}
        # A case with a time axis may pass through rows that fail `data.where`.
        row_filter = None if pipeline.timeline else pipeline.row_filter
        super().__init__(
            inputs=pipeline.inputs,
            levels=levels,
            start_columns=mechanism.start_columns,
            timeline=pipeline.timeline,
            group=physics.groups.column if physics.groups else None,
            where=row_filter.condition.text if row_filter else None,
            targets=targets,
            is_ratio=[head.interval.ratio and not mechanism.is_absent for head in heads],
            term_names=[name for name in physics.declared_names if name not in target_names],
            constants=constants,
            standard_errors=np.sqrt(covariance.diagonal()),
            is_parametric=bool(constants) and not couplings and not self.terms,
            is_differentiable=all(c.capabilities.differentiable for c in couplings),
            observations=observations,
        )

    def predict(self, table: Table) -> pd.DataFrame:
        return Session(self.pipeline, self.corrects, self.interval).predict(table).outputs

    @torch.inference_mode()
    def evaluate(self, cases: Cases, term_names: Collection[str]) -> Response:
        batch = self._run_physics(self.pipeline.physics, self._create_batch(cases))
        return self._run_heads(cases, batch, term_names)

    def _run_heads(self, cases: Cases, batch: Batch, term_names: Collection[str]) -> Response:
        physics, heads, row_count = self.pipeline.physics, self.pipeline.heads, len(cases.times)
        values = self._evaluate_terms(physics, batch, term_names)
        lower, upper, margins = Columns(), Columns(), Columns()
        is_valid, in_domain = np.ones((2, row_count), bool)
        for head, output in zip(heads, batch.outputs, strict=True):
            for stage in (head.residual, head.guard):
                self._run_stage(stage, batch)
            values[head.target] = output.prediction.numpy()
            # A one-sided model gives each end as its own one-sided limit.
            for side in ["both"] if self.interval.side == "both" else ["lower", "upper"]:
                batch.interval = self.interval._replace(side=side)
                head.interval(batch)
                lower |= {head.target: output.lower.numpy()} if side != "upper" else {}
                upper |= {head.target: output.upper.numpy()} if side != "lower" else {}
            is_valid &= ~np.any([*head.guard.find_invalid_rows(batch).values()], 0)
            in_domain &= output.in_domain.numpy()
            for name, margin in self._compute_domain_margins(head, batch, output).items():
                margins[name] = np.minimum(margin, margins.get(name, np.inf))
        if batch.context:
            is_valid &= batch.rows.is_valid
        for column in [] if batch.context else self.inputs.columns:
            cells = cases.columns[column]
            is_valid &= cells != "" if column in self.levels else np.isfinite(cells)
        checks = physics.check_inputs(batch.values.__getitem__, limits_domain=False)
        # A blank cell, such as an event's, is no setting.
        ranges = {c.name: np.nan_to_num(RANGE_TOLERANCE - c.excess.numpy(), nan=1) for c in checks}
        return Response(values, lower, upper, margins, ranges, is_valid, in_domain)

    @torch.inference_mode()
    def linearize(self, cases: Cases, term_names: Collection[str]) -> LinearResponse:
        initial, physics = self._create_batch(cases), self.pipeline.physics
        batch = self._run_physics(physics, replace(initial, requires_slopes=bool(self.constants)))

        def stack_quantities(physics: Physics, batch: Batch) -> np.ndarray:
            terms = self._evaluate_terms(physics, batch, term_names).values()
            return np.column_stack([*(output.base for output in batch.outputs), *terms])

        base, slopes = stack_quantities(physics, batch), []
        steps = CONSTANT_STEP * self.constant_scales
        for name, step, perturbed in zip(
            self.constants, steps, self._perturbed_physics, strict=True
        ):
            if batch.constant_slopes:
                shifted = self._shift_outputs(batch, name, step)
            else:
                shifted = self._run_physics(perturbed, initial)
            slopes.append((stack_quantities(perturbed, shifted) - base) / step)
        if self.terms:  # each member left a fold out, so their spread is that of a jackknife
            members = np.stack([output.members for output in batch.outputs], 2)
            deviations = (members - members.mean(0)) * np.sqrt(1 - 1 / len(members))
            slopes += list(np.pad(deviations, ((0, 0), (0, 0), (0, len(term_names)))))
        names = [*self.known_inputs.required_numeric, *physics.added_columns]
        covariates = {name: batch.values[name] for name in names}
        covariates |= batch.encoder.compute_numeric_features(batch.values)
        is_new = [x.is_new if batch.context else np.ones(len(base), bool) for x in batch.outputs]
        return LinearResponse(
            self._run_heads(cases, batch, term_names),
            base,
            np.stack(slopes, 2) if slopes else np.zeros((*base.shape, 0)),
            {name: values.numpy() for name, values in covariates.items()},
            np.column_stack(is_new),
        )

    def _shift_outputs(self, batch: Batch, constant: str, step: float) -> Batch:
        """The outputs of balances after a step in a constant, from the solver's sensitivities."""
        shifts = {name: step * slopes for name, slopes in batch.constant_slopes[constant].items()}
        states = {name_state_column(n): shifts[n] for n in self.pipeline.physics.system.states}
        pairs = zip(shifts, batch.outputs, strict=False)  # the targets come first
        return replace(
            batch,
            values=batch.values | {name: batch.values[name] + x for name, x in states.items()},
            terms={name: values + shifts[name] for name, values in batch.terms.items()},
            outputs=[TargetOutput(x.mechanism, x.base + shifts[n], x.members) for n, x in pairs],
        )

    @cached_property
    def _perturbed_physics(self) -> list[Physics]:
        """The physics stage with a step in one constant, for each constant."""
        physics, stages = self.pipeline.physics, []
        for name, step in zip(self.constants, CONSTANT_STEP * self.constant_scales, strict=True):
            value, terms = physics.mechanism.constant_values[name], self.terms
            if terms:
                terms = replace(terms, members=terms.members.clone())
                terms.members[:, terms.names.index(name)] += step
            mechanism = physics.mechanism.replace_constants({name: value + step})
            stages.append(replace(physics, mechanism=mechanism, terms=terms))
        return stages

    def _create_batch(self, cases: Cases) -> Batch:
        """The batch before the physics. Only cases with a time axis get a context, and notes."""
        pipeline, row_count = self.pipeline, len(cases.times)
        values = {n: torch.tensor(x) for n, x in cases.columns.items() if x.dtype != object}
        for categories in pipeline.features.categorical:
            indices, labels = pd.factorize(cases.columns[categories.column])
            codes = {level: code for code, level in enumerate(categories.levels)}
            known = np.array([codes.get(label, len(codes)) for label in labels])
            values[categories.column] = torch.from_numpy(known[indices])
        if groups := pipeline.physics.groups:
            values |= groups.encode_labels(pd.Series(cases.columns[GROUP], dtype="str"))
        context = None
        if pipeline.timeline:
            labels = {column: cases.columns[column] for column in self.inputs.text}
            measured = np.full((row_count, len(pipeline.heads)), np.nan)
            segments = list(map(slice, cases.edges, cases.edges[1:]))
            rows = RowMessages(row_count), np.ones(row_count, bool), labels, measured
            context = RowContext(*rows, cases.times, segments)
        batch = pipeline.create_batch(values, self.corrects, None, context)
        self._run_stage(pipeline.history, batch)
        return batch

    def _run_physics(self, physics: Physics, initial: Batch) -> Batch:
        batch = replace(initial, values=dict(initial.values), range_checks=[], constant_slopes={})
        self._run_stage(physics, batch)
        return batch

    @staticmethod
    def _run_stage(stage: Stage | None, batch: Batch) -> None:
        if stage is not None:
            segments = batch.context.segments if batch.context else []
            stage.run([stage.create_state() for _ in segments], batch)

    def _evaluate_terms(self, physics: Physics, batch: Batch, names: Collection[str]) -> Columns:
        """Those that `predict` reports are as it gives them, and the others follow from them."""
        results: dict[str, Tensor] = batch.terms
        if remaining := [name for name in names if name not in results]:
            symbols = physics.bind_symbols(batch.values) | results
            if physics.terms and self.corrects:
                constants, groups = physics.terms.constants, physics.groups
                if groups:
                    constants = groups.bind_constants(constants, batch.values, slice(1, None))
                members = physics.terms(physics.system, symbols | constants, remaining)
                results = results | {name: values.mean(0) for name, values in members.items()}
            else:
                results = evaluate_terms(physics.system.terms, symbols, remaining)
        return {name: results[name].expand_as(batch.outputs[0].base).numpy() for name in names}

    @staticmethod
    def _compute_domain_margins(head: Head, batch: Batch, output: TargetOutput) -> Columns:
        """The parts of the guard's domain flag, as continuous functions."""
        excess = [(c.name, c.excess) for c in batch.range_checks if c.limits_domain]
        domain, coordinates, margins = head.guard.domain, output.coordinates, dict[str, Tensor]()
        if head.guard.checks_domain:
            names = [*batch.encoder.names, *domain.other_inputs]
            by_axis = domain.compute_range_excess(coordinates)
            one_hot = set(batch.encoder.names) - set(batch.encoder.numeric_names)
            excess += [(n, x) for n, x in zip(names, by_axis.T, strict=True) if n not in one_hot]
            margins[DOMAIN] = RANGE_TOLERANCE - domain.compute_distance(coordinates)
            mahalanobis = domain.compute_squared_mahalanobis(coordinates).sqrt()
            margins[f"{DOMAIN} (the inputs' correlations)"] = 1 - mahalanobis
        for name, values in excess:
            key, margin = describe_range_limit(name), RANGE_TOLERANCE - values
            margins[key] = margin.minimum(margins.get(key, margin))
        return {name: margin.numpy() for name, margin in margins.items()}
