"""Ranks the terms by how well a smooth factor on each explains the errors of the equations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.experiment import Experiment
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.networks import compute_arguments
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.ridge_path import MIN_CONSTANT_RIDGE
from hybridml.estimation.equations.run_starts import fit_noise_model
from hybridml.estimation.term_search.factors import LearnedFactor
from hybridml.estimation.term_search.polynomial import (
    FactorRegression,
    Monomial,
    compile_polynomial,
    list_monomials,
)
from hybridml.model.unknowns.functions import Argument

MAX_CELLS = 1_000
TOLERANCE = 1e-5  # of the solver
MAX_STEPS, PRECISION = 25, 2e-3
MAX_FITTED_TERMS = 6
MAX_SELECTION_ROUNDS = 3
MIN_COSINE = 1 - 1e-7  # between the sensitivities of terms that have the same effect
# In −2 log marginal likelihood:
MIN_EVIDENCE = 6.0  # for a factor against none; a Bayes factor of 20
DERIVED_PENALTY = 15.0  # for a named term as an argument; about the cost of a further input


@dataclass(frozen=True)
class FactorCandidate:
    """A factor with every argument that it may read, and the equations that contain it."""

    factor: LearnedFactor
    experiment: Experiment
    is_derived: Sequence[bool]  # for each argument: it is a named term


@dataclass(frozen=True)
class RankedTerm:
    factor: LearnedFactor  # with the selected arguments
    equivalent: list[str | None]  # the other terms on which a factor has the same effect
    evidence: float  # the drop in −2 log marginal likelihood
    share: float  # of the RMS error that it explains, after the penalty for its flexibility
    error_ratio: float  # of the MAE with the factor to that without it, on the same rows


@dataclass
class _FactorFit:
    """The polynomial factor of one candidate. Arguments are indices into those of its factor."""

    candidate: FactorCandidate
    scalings: Mapping[int, Argument]  # of the arguments that vary
    objective: Likelihood
    constants: np.ndarray
    shifts: np.ndarray
    coefficients: dict[Monomial, float] = field(default_factory=dict)
    arguments: list[int] = field(default_factory=list)
    deviance: float = np.inf
    equivalent: list[str | None] = field(default_factory=list)

    @property
    def parameters(self) -> np.ndarray:
        return np.r_[self.constants, list(self.coefficients.values())]

    def linearize(self) -> FactorRegression:
        """With the powers of every argument, so that any of them can be selected."""
        monomials = list_monomials(list(self.scalings), self.arguments)
        objective, coefficients = self._compile(monomials)
        return FactorRegression(
            objective, np.r_[self.constants, coefficients], self.shifts, monomials
        )

    def select_arguments(self, regression: FactorRegression) -> None:
        penalty, is_derived = 2 * np.log(len(self.scalings)), self.candidate.is_derived
        penalties = {k: penalty + DERIVED_PENALTY * is_derived[k] for k in self.scalings}
        self.arguments, self.deviance = regression.select_arguments(penalties)

    def optimize(self, *other_starts: np.ndarray) -> None:
        """Fit the constants and the coefficients of `arguments`, without linearization."""
        monomials = list_monomials(self.arguments, self.arguments)
        self.objective, coefficients = self._compile(monomials)
        fits = [
            LevenbergMarquardt(self.objective, np.r_[constants, coefficients], shifts=self.shifts)
            .set_regularization(MIN_CONSTANT_RIDGE, 1.0)
            .run(MAX_STEPS, PRECISION)
            for constants in (self.constants, *other_starts)
        ]
        best = min(fits, key=lambda fit: fit.cost)
        self.constants, self.shifts = best.parameters[best.is_constant], best.shifts
        self.coefficients = dict(zip(monomials, best.weights.tolist(), strict=True))

    def refine(self, *other_starts: np.ndarray) -> None:
        """Alternate between the fit and the selection of arguments, until they agree."""
        for _ in range(MAX_SELECTION_ROUNDS):
            self.optimize(*other_starts)
            fitted, other_starts = self.arguments, ()
            self.select_arguments(self.linearize())
            if self.arguments == fitted:
                break

    def _compile(self, monomials: list[Monomial]) -> tuple[Likelihood, list[float]]:
        program = compile_polynomial(self.candidate.experiment, self.scalings, monomials)
        coefficients = [self.coefficients.get(monomial, 0.0) for monomial in monomials]
        return replace(self.objective, program=program), coefficients


def rank_terms(
    candidates: Sequence[FactorCandidate],
    rows: np.ndarray,
    constants: np.ndarray,
    check_time: Callable[[], None],
) -> list[RankedTerm]:
    """The terms whose factor has clear evidence on `rows` (a mask), the strongest first.

    `constants` fit those rows without any factor. Each term is screened by a linear regression,
    and only the best few are fitted.
    """
    experiment = candidates[0].experiment
    cells = MeasuredCells(experiment, np.isfinite(experiment.measured) & rows[:, None])
    bare = Likelihood(cells, experiment.compile([]), TOLERANCE).subsample(MAX_CELLS)
    shifts = np.zeros(bare.free_starts.shape)
    bare = fit_noise_model(bare, constants, shifts, np.zeros(len(constants)))

    fits, directions = list[_FactorFit](), list[np.ndarray]()
    for candidate in candidates:
        check_time()
        if not (scalings := _fit_scalings(candidate, bare.cells, constants)):
            continue
        fit = _FactorFit(candidate, scalings, bare, constants, shifts)
        regression = fit.linearize()
        norm = np.linalg.norm(regression.sensitivity)
        if not (norm > 0 and np.isfinite(regression.gram).all()):
            continue
        direction = regression.sensitivity / norm
        if same := [k for k, other in enumerate(directions) if abs(other @ direction) > MIN_COSINE]:
            fits[same[0]].equivalent.append(candidate.factor.term)
            continue
        fit.select_arguments(regression)
        bare_deviance = regression.compute_deviance(None)
        fits.append(fit)
        directions.append(direction)
    fits = sorted(fits, key=lambda fit: fit.deviance)[:MAX_FITTED_TERMS]
    if not fits or not fits[0].deviance < bare_deviance - MIN_EVIDENCE:
        return []

    for fit in fits:
        check_time()
        # The bare fit may have driven a constant to a value from which no factor recovers.
        fit.refine(*[experiment.start_values] * bool(len(constants)))
    return _compare_fits(fits, bare, constants, check_time)


def _compare_fits(
    fits: list[_FactorFit], bare: Likelihood, constants: np.ndarray, check_time: Callable[[], None]
) -> list[RankedTerm]:
    """Refit all under the noise model of the best, whose errors are closest to the noise alone."""
    best = min(fits, key=lambda fit: fit.deviance)
    no_ridge = np.zeros(len(best.parameters))
    common = fit_noise_model(best.objective, best.parameters, best.shifts, no_ridge)
    bare = replace(common, program=bare.program)
    baseline = LevenbergMarquardt(bare, constants).run(MAX_STEPS, PRECISION)
    ranking = []
    for fit in fits:
        check_time()
        fit.objective = common
        fit.refine()
        evidence, factor = baseline.cost - fit.deviance, fit.candidate.factor
        errors = fit.objective.evaluate(fit.parameters, fit.shifts, differentiate=False).errors
        maes = [bare.cells.sum_by_target(np.fmin(abs(x), 10)) for x in (errors, baseline.errors)]
        ranking.append(
            RankedTerm(
                replace(factor, arguments=tuple(factor.arguments[k] for k in fit.arguments)),
                fit.equivalent,
                evidence,
                float(-np.expm1(-max(evidence, 0) / (2 * len(bare.cells)))),
                float(np.mean(maes[0] / (maes[1] + 1e-300))),
            )
        )
    ranking = [term for term in ranking if term.evidence > MIN_EVIDENCE]
    return sorted(ranking, key=lambda term: -term.evidence)


def _fit_scalings(
    candidate: FactorCandidate, cells: MeasuredCells, constants: np.ndarray
) -> dict[int, Argument]:
    """The scaling of each argument that varies over `cells`."""
    cells = MeasuredCells(candidate.experiment, cells.mask)
    restarts = cells.measured_states[cells.solved_rows]
    (values,) = compute_arguments(cells, [], constants, restarts)
    may_be_logarithmic = not candidate.experiment.system.states
    scalings = {k: Argument.fit(column, may_be_logarithmic) for k, column in enumerate(values.T)}
    return {k: x for k, x in scalings.items() if x.high - x.low > 1e-9 * abs(x.high)}
