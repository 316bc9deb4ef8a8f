"""The search for each fold's constants and weights, over a decreasing ridge and several starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest

import numpy as np

from hybridml.estimation.equations.group_prior import update_group_prior
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.networks import (
    compute_ridges,
    draw_weights,
    get_weight_signs,
    reinitialize_inactive_units,
    rescale_weights,
)
from hybridml.estimation.equations.objective import ROBUST_THRESHOLD, Likelihood
from hybridml.estimation.equations.run_starts import fit_noise, fit_noise_model
from hybridml.kernels import map_parallel
from hybridml.model.unknowns.functions import Unknown

MAX_RIDGE_PER_CELL, MIN_RIDGE, RIDGE_FACTOR = 0.02, 0.03, 4.0
MIN_CONSTANT_RIDGE = 0.25  # a prior that puts a constant within a factor e² of its start
INTERACTION_FACTOR = 2.0  # for `compute_ridges`
MAX_LASSO_RIDGE = 3.0  # above it, the exclusive lasso would remove real interactions too
PRECISION, FOLD_PRECISION = 5e-4, 2e-3  # gains per cell, the second for the folds of balances
CATCH_UP_STEPS = 40  # a fit stops if its gains would not reach MAX_COST_GAP in this many steps
SHOOTING_STEPS, SIGN_CHANGE_STEPS, PILOT_STEPS = 5, 10, 15
MAX_TOLERANCE_FACTOR = 10.0  # on `model.tolerance`, where the errors of balances are large
SAMPLED_CELLS = 20  # per parameter; on more data, only the final stage uses every cell
MIN_STAGE_CHANGE = 0.005  # relative, of the out-of-fold error
MAX_COST_GAP = 0.7  # per cell, to the best fit; it corresponds to errors 40% larger
MIN_RESIDUAL_GAP = 0.2  # between distinct fits, in noise units


@dataclass(frozen=True)
class TermProblem:
    """Everything that a fit of the terms uses, derived from its training rows alone."""

    objective: Likelihood  # its program has the networks of `unknowns`
    unknowns: list[Unknown]
    constants: np.ndarray  # fitted with every `learn` at zero
    shifts: np.ndarray  # of the runs' starts, likewise
    scored_rows: np.ndarray  # a mask

    @cached_property
    def sample(self) -> Likelihood:
        weight_count = sum(unknown.weights for unknown in self.unknowns)
        return self.objective.subsample(SAMPLED_CELLS * (len(self.constants) + weight_count))

    @property
    def is_sampled(self) -> bool:
        return self.sample is not self.objective


@dataclass(frozen=True)
class RidgeStage:
    """The folds' fits at one ridge."""

    ridge: float
    fits: list[list[LevenbergMarquardt]]
    out_of_fold: np.ndarray  # (rows, targets), NaN on rows that no fold scores


class RidgePathSearch:
    """Call `begin_stage`, `step` until `converged`, and `finish_stage`, until `done`.
    Then call `begin_final_stage`, and `step` until `converged`.

    Constants and weights are fitted together. Fitting the constants first can drive them to values
    from which no learned term recovers, so the starts include the user's values. Distinct fits of
    similar cost are all retained, and their predictions are averaged.
    """

    def __init__(
        self,
        final: TermProblem,
        folds: list[TermProblem],
        ridge: float | None,
        start_count: int,
        seed: int,
    ) -> None:
        self.final, self.folds, self.start_count = final, folds, start_count
        self.generators = np.random.default_rng(seed).spawn(len(folds))
        self.stages: list[RidgeStage] = []
        self.fits: list[list[LevenbergMarquardt]] = []
        self.is_final_stage = False
        count = len(final.sample.cells)
        if ridge is None and not any(fold.scored_rows.any() for fold in folds):
            ridge = compute_default_ridge(count)
        largest = max(count * MAX_RIDGE_PER_CELL, 1.0)
        steps = np.arange(np.log(largest / MIN_RIDGE) / np.log(RIDGE_FACTOR))
        self.ridges: list[float] = [ridge] if ridge else (largest / RIDGE_FACTOR**steps).tolist()

    @property
    def converged(self) -> bool:
        return all(fit.converged for fit in chain(*self.fits))

    @property
    def done(self) -> bool:
        """Whether no ridge is left, or the out-of-fold error has stopped falling or never began."""
        scores = np.array([self._compute_score([stage]) for stage in self.stages])
        has_fallen = scores.min() < scores[0] - MIN_STAGE_CHANGE
        if has_fallen and scores[-1] > scores[-2] - MIN_STAGE_CHANGE:
            return True
        return len(scores) >= (len(self.ridges) if has_fallen else min(len(self.ridges), 3))

    @property
    def is_warm_up(self) -> bool:
        """The first of several stages has unweighted errors and a plain ridge.

        The errors of the bare equations are autocorrelated, and whitening them leaves a start too
        little gradient. The exclusive lasso would fix each unit's argument at random.
        """
        return not self.stages and len(self.ridges) > 1

    @property
    def loss(self) -> float:
        """The mean over the fits of the cost per cell."""
        return float(np.mean(list(map(_get_mean_cost, chain(*self.fits)))))

    def begin_stage(self) -> None:
        self.ridge, self.step_count = self.ridges[len(self.stages)], 0
        earlier = self.stages[-1].fits if self.stages else [[] for _ in self.folds]
        factories = list(map(self._plan_fits, self.folds, earlier, self.generators))
        fits = iter(map_parallel(lambda factory: self._regularize(factory()), chain(*factories)))
        self.fits = [list(islice(fits, len(each))) for each in factories]

    def step(self) -> None:
        steps, has_states = [], bool(self.final.objective.experiment.system.states)
        for index, fits in enumerate(self.fits):
            is_saved = self.is_final_stage and index == 0
            precision = FOLD_PRECISION if has_states and not is_saved else PRECISION
            if is_saved and self.final.is_sampled:  # more cells resolve smaller gains per cell
                precision *= len(self.final.sample.cells) / len(self.final.objective.cells) / 2
            limit = min(map(_get_mean_cost, fits)) + MAX_COST_GAP
            for fit in (fit for fit in fits if not fit.converged):
                min_gain = (_get_mean_cost(fit) - limit) / CATCH_UP_STEPS
                steps.append(partial(fit.step, max(precision, min_gain)))
        map_parallel(lambda step: step(), steps)
        self.step_count += 1

    def finish_stage(self) -> RidgeStage:
        self.fits = map_parallel(_select_fits, self.fits)
        predicted = np.full(self.final.objective.cells.mask.shape, np.nan)
        for fold, fits in zip(self.folds, self.fits, strict=True):
            if fold.scored_rows.any():
                members = [fold.objective.predict(fit.parameters) for fit in fits]
                predicted[fold.scored_rows] = np.mean(members, 0)[fold.scored_rows]
        self.stages.append(RidgeStage(self.ridge, self.fits, predicted))
        return self.stages[-1]

    def begin_final_stage(self) -> None:
        """The fits of the best stages continue on all rows. `fits` has them, then each fold's."""
        stages, final = self._select_stages(), self.final
        self.ridge, self.step_count, self.is_final_stage = stages[0].ridge, 0, True
        fits, count = [], 1 if final.is_sampled else self.start_count
        for index, fold in enumerate(self.folds):
            # Each fold begins at another stage, so that all are represented.
            rotated = [stages[(index + k) % len(stages)].fits[index] for k in range(len(stages))]
            for fit in islice(filter(None, chain(*zip_longest(*rotated))), count):
                weights = rescale_weights(fit.weights, fold.unknowns, final.unknowns)
                fits.append(fit.with_weights(weights))
        fits = fits[: self.start_count] if final.is_sampled else fits  # they end nearly equal
        # A fold's errors on its scored rows are not noise, so one fit adapts to them first.
        objective = _update_noise(final.objective, fits[0])
        for _ in range(2):
            fits[0].set_objective(objective).run(PILOT_STEPS, FOLD_PRECISION)
            objective = _update_noise(final.objective, fits[0])
        self.fits = [map_parallel(lambda fit: fit.set_objective(objective), fits)]
        self.fits += map_parallel(self._finish_fold, range(len(self.folds)))

    def get_final_fits(self) -> list[LevenbergMarquardt]:
        """If a trainer's limit ended the search early, they are the best stage's fits."""
        if not self.is_final_stage:
            self.begin_final_stage()
        limit = np.median([fit.misfit for fit in self.fits[0]])
        return [fit for fit in self.fits[0] if fit.misfit <= limit + MAX_COST_GAP * fit.cell_count]

    def get_fold_fits(self, index: int) -> list[LevenbergMarquardt]:
        """Call it after `get_final_fits`."""
        return self.fits[1 + index]

    def _finish_fold(self, index: int) -> list[LevenbergMarquardt]:
        """The fits at the ridges with the lowest errors on the other folds."""
        fits = [fit for stage in self._select_stages(index) for fit in stage.fits[index]]
        fold = self.folds[index]
        if not fold.is_sampled:
            return fits
        return [fits[0].set_objective(_update_noise(fold.objective, fits[0]))]

    def _sum_errors(self, stages: list[RidgeStage], excluded_fold: int = -1) -> np.ndarray:
        """(folds, targets): the absolute out-of-fold errors of the stages' mean prediction."""
        predicted = np.mean([stage.out_of_fold for stage in stages], 0)
        errors = _compute_absolute_errors(self.final.objective, predicted)
        masks = [fold.scored_rows & (k != excluded_fold) for k, fold in enumerate(self.folds)]
        return np.asarray(np.array(masks) @ errors + 1e-300)

    def _compute_score(self, stages: list[RidgeStage], excluded_fold: int = -1) -> float:
        """The mean over the targets of the log out-of-fold error."""
        return float(np.log(self._sum_errors(stages, excluded_fold).sum(0)).mean())

    def _select_stages(self, excluded_fold: int = -1) -> list[RidgeStage]:
        """The best stages, best first: as many as can be averaged without a clearly larger error.

        Which single ridge is best is partly chance, and fits that disagree cancel each other's
        errors. An excess is clear if it is above its standard error over the folds.
        """
        ranked = sorted(self.stages, key=lambda stage: self._compute_score([stage], excluded_fold))
        errors = np.array(
            [self._sum_errors(ranked[: k + 1], excluded_fold) for k in range(len(ranked))]
        )
        lowest = errors[np.log(errors.sum(1)).mean(1).argmin()]
        excesses = ((errors - lowest) / lowest.sum(0)).mean(2)  # (averages, folds)
        margins = np.maximum(excesses.std(1) * np.sqrt(len(self.folds)), MIN_STAGE_CHANGE)
        is_accepted = excesses.sum(1) <= margins
        return ranked[: np.flatnonzero(is_accepted)[-1] + 1]

    def _regularize(self, fit: LevenbergMarquardt) -> LevenbergMarquardt:
        factor = 0 if self.is_warm_up or self.ridge > MAX_LASSO_RIDGE else INTERACTION_FACTOR
        ridges = partial(
            compute_ridges,
            unknowns=self.final.unknowns,
            ridge=self.ridge,
            interaction_factor=factor,
        )
        return fit.set_regularization(max(MIN_CONSTANT_RIDGE, self.ridge), ridges)

    def _plan_fits(
        self, fold: TermProblem, earlier: list[LevenbergMarquardt], rng: np.random.Generator
    ) -> list[Callable[[], LevenbergMarquardt]]:
        """Factories of a fold's fits at this ridge. They draw nothing, so can run in any order."""
        if earlier:
            objective = _update_noise(fold.sample, earlier[0])
        elif self.is_warm_up:
            objective = _relax_tolerance(fold.sample, np.inf)
        else:
            start = np.r_[fold.constants, draw_weights(fold.unknowns, rng)]
            objective = replace(fold.sample, noise=fit_noise(fold.sample, start, fold.shifts))
        factories: list[Callable[[], LevenbergMarquardt]] = []
        for fit in earlier:
            weights = reinitialize_inactive_units(fit.weights, fold.unknowns, rng)
            factories.append(partial(fit.with_weights(weights).set_objective, objective))
        # After the first stage, one new start checks the earlier fits, until they have agreed.
        # With more data than the sample, the first starts suffice.
        is_confirmed = (len(earlier) == 1 and len(self.stages) > 1) or fold.is_sampled
        count = len(earlier) + (not is_confirmed) if earlier else self.start_count
        shifts = earlier[0].shifts if earlier else fold.shifts
        for kind in range(min(count, self.start_count) - len(earlier)):
            # In turn: from the start values, from the fitted constants, and by multiple shooting.
            constants = fold.constants if kind % 3 == 1 else objective.experiment.start_values
            start = np.r_[constants, draw_weights(fold.unknowns, rng)]
            factories.append(partial(self._start_fit, objective, start, shifts, kind % 3 == 2))
        return factories

    def _start_fit(
        self, objective: Likelihood, start: np.ndarray, shifts: np.ndarray, shooting: bool
    ) -> LevenbergMarquardt:
        signs = get_weight_signs(self.final.unknowns)
        fit = self._regularize(LevenbergMarquardt(objective, start, signs=signs, shifts=shifts))
        return fit.run_multiple_shooting(SHOOTING_STEPS) if shooting else fit


def compute_default_ridge(cell_count: int) -> float:
    """For a fit that has no folds to select the ridge on."""
    return float(np.sqrt(cell_count) / 10)


def _update_noise(objective: Likelihood, fit: LevenbergMarquardt) -> Likelihood:
    """The objective with the noise model and the free starts that the errors of `fit` indicate."""
    shifts = fit.shifts * fit.objective.free_starts
    earlier = fit.objective
    objective = replace(
        objective, noisy_starts=earlier.noisy_starts, group_prior=earlier.group_prior
    )
    objective = fit_noise_model(objective, fit.parameters, shifts, fit.ridge * ~fit.is_constant)
    objective = update_group_prior(objective, fit.parameters, shifts)
    whitened_error = np.exp(min(fit.misfit / fit.cell_count / 2, 0))
    typical_error = np.median(np.nan_to_num(np.abs(fit.errors)))
    return _relax_tolerance(objective, min(typical_error, whitened_error))


def _relax_tolerance(objective: Likelihood, error: float) -> Likelihood:
    """The solver need not be far more accurate than the typical `error`, in spreads."""
    if not objective.experiment.system.states:
        return objective
    factor = np.clip(0.1 * error / objective.tolerance, 1, MAX_TOLERANCE_FACTOR)
    return replace(objective, tolerance=objective.tolerance * float(factor))


def _get_mean_cost(fit: LevenbergMarquardt) -> float:
    return fit.cost / fit.cell_count


def _select_fits(fits: list[LevenbergMarquardt]) -> list[LevenbergMarquardt]:
    """The best fit first, then those of similar cost whose residuals differ."""
    ranked = sorted(
        (f.try_sign_change(SIGN_CHANGE_STEPS, PRECISION) for f in fits), key=_get_mean_cost
    )
    selected = ranked[:1]
    for fit in ranked[1:]:
        is_distinct = all(np.std(fit.residuals - f.residuals) > MIN_RESIDUAL_GAP for f in selected)
        if is_distinct and _get_mean_cost(fit) <= _get_mean_cost(ranked[0]) + MAX_COST_GAP:
            selected.append(fit)
    return selected


def _compute_absolute_errors(objective: Likelihood, predicted: np.ndarray) -> np.ndarray:
    """(rows, targets), on the transformed scale and zero where blank. NaN counts as large."""
    mask, errors = objective.cells.mask, np.zeros(predicted.shape)
    in_spreads = np.fmin(np.abs(objective.compute_errors(predicted[mask])[0]), ROBUST_THRESHOLD)
    errors[mask] = in_spreads * objective.transformed[2]
    return errors
