"""Chooses experiments one by one, each as if the earlier ones had confirmed the posterior mean."""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hybridml.decisions.acquisition import (
    compute_log_feasibility,
    compute_log_improvement,
    compute_outlook,
)
from hybridml.decisions.cases import Cases, Columns
from hybridml.decisions.goal import Goal
from hybridml.decisions.posterior import Sites
from hybridml.decisions.simulator import LinearResponse
from hybridml.decisions.surrogate import CONSTANT_PRIOR, Surrogate
from hybridml.decisions.tables import get_observations

MAX_RUN_ROWS = 24  # a longer run is represented by evenly spaced rows
SAFE_MARGIN_SCORE = 1.645  # in standard deviations: the end of a 90% interval of the posterior


class Tier(IntEnum):
    """An experiment is chosen only if no other has a lower tier."""

    PREFERRED = 0
    UNCERTAIN = 1  # a condition does not hold at the unfavourable end of its interval
    MEASURED = 2  # it repeats a training case, while there is an objective
    EXCLUDED = 3  # from here on, the excess is the violation of the conditions on inputs


class Options(NamedTuple):
    """Experiments to choose from. The first axis of each array is the cases."""

    sites: Sites
    known: Columns  # (cases, rows): what the formulas read besides the predicted values
    counts: np.ndarray  # how many of a case's rows each of its sites stands for
    hashes: np.ndarray  # equal for equal inputs
    tiers: np.ndarray


class Selector:
    def __init__(self, goal: Goal, reference: Cases, varied: Collection[str] = ()) -> None:
        self.goal, self.varied = goal, varied
        has_discrepancy = goal.objective is not None or not goal.simulator.is_parametric
        linearization = goal.simulator.linearize(reference, goal.term_names)
        self.surrogate = Surrogate(goal, reference, linearization, has_discrepancy)
        self.posterior, self.incumbent = self.surrogate.posterior, -np.inf
        self._columns = goal.simulator.known_inputs.columns
        self._measured = get_observations(goal.simulator).cases.compute_hashes(self._columns)
        self._taken: list[int] = []
        self.reference_options = self.create_options(reference, linearization)

    def create_options(self, cases: Cases, linearization: LinearResponse | None = None) -> Options:
        goal, starts = self.goal, cases.edges[:-1]
        linearization = linearization or goal.simulator.linearize(cases, goal.term_names)
        response, known = linearization.response, goal.get_known_values(cases)
        margins = goal.compute_margins(cases, response)
        is_predicted = np.array([goal.reads_prediction(margin) for margin in goal.margins], bool)
        domain = goal.compute_domain_margins(cases, response, self.varied)
        hard_margins = np.column_stack([margins[:, ~is_predicted], *domain.values()])
        violations = np.add.reduceat(
            np.nan_to_num(-hard_margins, nan=1).clip(0, 1e12).sum(1), starts
        )
        sites, rows, counts = self._locate(cases, linearization)
        known = {name: values[rows] for name, values in known.items()}
        # Outside the domain the model's interval is so wide that no experiment could go there.
        is_broken = (margins[:, is_predicted] < 0).any(1) & response.in_domain
        is_uncertain = np.logical_or.reduceat(is_broken, starts)
        if is_predicted.any():
            outlook = compute_outlook(goal, self.surrogate.posterior, sites, known)
            is_uncertain |= (outlook.margin_scores < SAFE_MARGIN_SCORE).any(1)
        hashes = cases.compute_hashes(self._columns)
        is_measured = np.isin(hashes, self._measured) & (goal.objective is not None)
        tiers = np.select(
            [~response.is_valid[cases.edges[1:] - 1], violations > 0, is_measured, is_uncertain],
            [np.inf, Tier.EXCLUDED + violations, Tier.MEASURED, Tier.UNCERTAIN],
        )
        return Options(sites, known, counts, hashes, tiers)

    def score_means(self, options: Options) -> tuple[np.ndarray, np.ndarray]:
        """As `score`, by the mean of the objective. A likely infeasible case ranks lower."""
        outlook = compute_outlook(self.goal, self.posterior, options.sites, options.known)
        is_unlikely = (outlook.margin_scores < 0).any(1) & (options.tiers == Tier.UNCERTAIN)
        return self._rank(options, outlook.means, options.tiers + is_unlikely / 2)

    def score(self, options: Options) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each option's worth, and its tier."""
        goal, values = self.goal, np.zeros(len(options.tiers))
        if goal.formulas:
            outlook = compute_outlook(goal, self.posterior, options.sites, options.known)
            values += compute_log_feasibility(outlook)
        if goal.objective:
            values += compute_log_improvement(outlook, self.incumbent)
        else:
            information = self.posterior.compute_information(options.sites, options.counts)
            values += np.log(information.clip(1e-300))
        return self._rank(options, values, options.tiers)

    def add_experiments(self, cases: Cases) -> None:
        """Take these as under way."""
        linearization = self.goal.simulator.linearize(cases, self.goal.term_names)
        sites, _, counts = self._locate(cases, linearization)
        for index, count in enumerate(counts):
            self.posterior = self.posterior.condition(sites.take([index]), count)
        self._taken += cases.compute_hashes(self._columns).tolist()

    def predict_standard_errors(self) -> dict[str, tuple[float, float]]:
        """Each constant's standard error as it was fitted, and after the added experiments."""
        simulator = self.goal.simulator
        before, after = (
            np.linalg.norm(posterior.weights[1][: len(simulator.constants)], axis=1)
            for posterior in (self.surrogate.posterior, self.posterior)
        )
        # A constant that the fit could not determine may become so, unless a learned part can
        # replace it.
        is_determined = (after < 0.1) & simulator.is_parametric
        own = np.where(is_determined, after * CONSTANT_PRIOR * simulator.constant_scales, np.nan)
        errors = simulator.standard_errors
        expected = np.where(np.isnan(errors), own, errors * after / before)
        return {
            name: (float(errors[k]), float(expected[k]))
            for k, name in enumerate(simulator.constants)
        }

    def _rank(
        self, options: Options, values: np.ndarray, tiers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        is_excluded = np.isin(options.hashes, np.array(self._taken, np.uint64)) | ~np.isfinite(
            values
        )
        return np.where(is_excluded, -np.inf, values), np.where(is_excluded, np.inf, tiers)

    def _locate(
        self, cases: Cases, linearization: LinearResponse
    ) -> tuple[Sites, np.ndarray, np.ndarray]:
        """The sites, their rows (cases, rows), and `Options.counts`."""
        rows = cases.sample_rows(min(cases.row_counts.max(), MAX_RUN_ROWS))
        sites = self.surrogate.create_sites(cases, linearization).take(rows)
        return sites, rows, cases.row_counts / rows.shape[1]
