"""The guard stage: the domain flag, the fade far from the data, and the limits on a prediction."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hybridml.data.validity import find_invalid_rows, is_finite
from hybridml.model.domain import RANGE_TOLERANCE, Domain
from hybridml.model.stages.base import State, TargetStage
from hybridml.model.stages.batch import Batch, Range, RangeCheck, TargetOutput
from hybridml.model.stages.domain_notes import add_domain_notes

WIDENING_SCALE = 0.3  # in ranges past the data; less if the correction fades sooner
NO_FLOOR = -1e300  # finite, since a spreadsheet has no infinity


def compute_fade_weight(distance: Tensor, reach: float, fade: float) -> Tensor:
    """1 up to `reach` ranges past the data, and 1/e a further `fade` ranges out."""
    return torch.exp(-((distance - reach).clamp(min=0) / fade).square())


class Guard(TargetStage, tag="guard"):
    """For balances, its state is how far and since when the run has been outside each range."""

    domain: Domain
    reach: float
    fade: float | None  # None keeps the residual at any distance
    max_correction: Tensor | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    fades_along: Tensor | None = None  # (features,): false where a fade would undo a constraint
    smooth: bool = False
    requires_positive: bool = False  # a row whose physics is not positive gets no prediction
    non_negative: bool = False  # no training measurement was negative
    checks_domain: bool = True  # false if `domain` only supplies the interval's coordinates
    persistent: bool = False  # states carry an extrapolation on to all later rows of the run
    relation_slopes: Tensor | None = None  # (k,): of the residual along the domain's relations

    def run(self, states: Sequence[State], batch: Batch) -> None:
        checks, exit_times = batch.range_checks, None
        if self.persistent and checks:
            checks, exit_times = self._accumulate_excess(states, batch)
        self.forward(batch, checks)
        if batch.context is not None:
            output = batch.outputs[self.target_index]
            output.is_valid = batch.rows.is_valid
            for reason, mask in self.find_invalid_rows(batch).items():
                batch.add_note(output, mask, reason)
                output.is_valid = output.is_valid & ~batch.rows.to_mask(mask)
            domain = self.domain if self.checks_domain else None
            add_domain_notes(batch, output, domain, checks, exit_times)
            if batch.is_coarse is not None:
                output.in_domain = output.in_domain & ~batch.is_coarse

    def forward(self, batch: Batch, checks: Sequence[RangeCheck] | None = None) -> None:
        output, domain = batch.outputs[self.target_index], self.domain
        output.coordinates = domain.to_coordinates(
            domain.stack_inputs(batch.features, batch.values)
        )
        output.unguarded = output.base + (output.members - output.base).mean(0)
        distance, output.fade_weight = self._check_domain(batch, output), None
        if self.fade is not None:
            fade_distance = self._compute_fade_distance(output.coordinates, distance)
            output.fade_weight = compute_fade_weight(fade_distance, self.reach, self.fade)
        for check in batch.range_checks if checks is None else checks:
            if check.limits_domain:
                distance = distance.maximum(check.excess)
                output.in_domain = output.in_domain & (check.excess <= RANGE_TOLERANCE)

        reach = RANGE_TOLERANCE if self.fade is None else min(self.reach, RANGE_TOLERANCE)
        weight = compute_fade_weight(distance, reach, min(self.fade or math.inf, WIDENING_SCALE))
        output.extrapolation_factor = (1 - weight) * (1 + distance.clamp(0.0, 1e30))
        # Outside the domain, a negative value of the physics overrules what the data suggest.
        reference = output.base if batch.has_mechanism else output.unguarded
        floor = self._compute_floor(output.in_domain | (reference >= 0))
        output.prediction_range = self._compute_prediction_range(output.mechanism, floor)
        output.prediction = output.restrict(output.unguarded)
        low = self.low if floor is None else floor.minimum(output.prediction)
        output.interval_range = Range(low, self.high)

    def clip(self, prediction: np.ndarray, mechanism: np.ndarray) -> np.ndarray:
        """Limit predictions (rows,) of rows that are in the domain, such as those out of fold."""
        floor = self._compute_floor(torch.ones(len(prediction), dtype=torch.bool))
        limits = self._compute_prediction_range(torch.tensor(mechanism), floor)
        return limits.clip(torch.tensor(prediction)).numpy()

    def find_invalid_rows(self, batch: Batch) -> dict[str, Tensor]:
        """The rows that get no prediction, as a mask (rows,) for each reason."""
        output = batch.outputs[self.target_index]
        features = dict(zip(batch.encoder.numeric_names, batch.features.T, strict=False))
        # One test of all features is cheaper than one for each, and nearly always enough.
        if batch.context and not batch.rows.has_any(~is_finite(batch.features.sum(1))):
            features = {}
        base = output.base if batch.has_mechanism else None
        masks = find_invalid_rows(features, base, self.requires_positive)
        return masks | {"the model gives no finite value": ~is_finite(output.prediction)}

    def _check_domain(self, batch: Batch, output: TargetOutput) -> Tensor:
        """Set the flag and the error factor, and return the distance (rows,) from the domain."""
        coordinates, domain = output.coordinates, self.domain
        distance = squared_mahalanobis = torch.zeros_like(output.base)
        if domain.relations is not None:
            deviations = domain.compute_relation_deviations(coordinates)
            squared_mahalanobis = deviations.square().sum(1)
            if self.relation_slopes is not None:
                # If a drifted sensor breaks the relation, this part of the prediction is all error.
                shift = (deviations * self.relation_slopes).sum(1)
                output.relation_error = shift.abs() * (squared_mahalanobis - 1).clamp(0, 1)
        output.error_factor = squared_mahalanobis.clamp(min=1).sqrt()
        if self.checks_domain:
            distance = domain.compute_distance(coordinates)
            output.in_domain = domain.contains(coordinates, distance, squared_mahalanobis)
        else:
            output.in_domain = distance == 0
        for categories in batch.encoder.categorical:
            is_known = batch.values[categories.column] < len(categories.levels)
            output.in_domain = output.in_domain & is_known
        return distance

    def _compute_fade_distance(self, coordinates: Tensor, distance: Tensor) -> Tensor:
        """`distance` is along all axes, and the result only along those of the fade."""
        axes, domain = self.fades_along, self.domain
        if other_count := len(domain.other_inputs):  # the residual does not read these
            all_features = torch.ones(len(domain.low) - other_count, dtype=torch.bool)
            axes = all_features if axes is None else axes
            axes = torch.cat([axes, axes.new_zeros(other_count)])
        if axes is None and not self.smooth:
            return distance
        return domain.compute_distance(coordinates, axes, self.reach if self.smooth else None)

    def _compute_floor(self, applies: Tensor) -> Tensor | None:
        return (~applies).double() * NO_FLOOR + 0.0 if self.non_negative else None  # never −0

    def _compute_prediction_range(self, mechanism: Tensor, floor: Tensor | None) -> Range:
        # A floor has a corner and can end at the domain's edge, so it breaks either guarantee.
        is_floored = floor is not None and not self.smooth and self.fades_along is None
        bounds = Range(floor if is_floored else self.low, self.high)
        if (cap := self.max_correction) is None:
            return bounds
        return Range(bounds.clip(mechanism - cap), bounds.clip(mechanism + cap))

    def _accumulate_excess(
        self, states: Sequence[State], batch: Batch
    ) -> tuple[list[RangeCheck], np.ndarray]:
        """The checks with their largest excess so far, and when each run first left each range."""
        excess = np.nan_to_num(np.stack([check.excess.detach() for check in batch.range_checks], 1))
        exit_times = np.where(excess > RANGE_TOLERANCE, batch.run_times[:, None], np.inf)
        for state, segment in zip(states, batch.rows.segments, strict=True):
            for key, values, combine in (
                ("excess", excess, np.maximum),
                ("exit_times", exit_times, np.minimum),
            ):
                accumulated = combine.accumulate(values[segment])
                values[segment] = combine(accumulated, state.get(key, accumulated[0]))
                state[key] = values[segment][-1].copy()
        pairs = zip(batch.range_checks, torch.from_numpy(excess).T, strict=True)
        return [check._replace(excess=values) for check, values in pairs], exit_times
