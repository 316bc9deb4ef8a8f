"""Tolerance limits, against published sample sizes and by simulation."""

import numpy as np
import pytest
from helpers import fit_model, make_curved_table
from scipy import stats

from hybridml.errors import InputError
from hybridml.model import quantiles
from hybridml.model.quantiles import compute_conformal_quantile, compute_upper_limit


@pytest.mark.parametrize(("rows", "rank_from_top"), [(59, 1), (92, 1), (93, 2), (124, 3), (153, 4)])
def test_independent_rows_get_wilks_order_statistic(rows, rank_from_top):
    assert compute_upper_limit(np.arange(rows), 0.95, 0.95) == rows - rank_from_top


def test_too_few_rows_or_groups_are_refused_with_the_number_needed():
    with pytest.raises(InputError, match="at least 59 rows, and there are 58"):
        compute_upper_limit(np.arange(58.0), 0.95, 0.95)
    frame = make_curved_table().assign(g=np.arange(120) % 8)
    overrides = {"data.group": "g", "side": "lower", "level": 0.95, "confidence": 0.95}
    with pytest.raises(InputError, match=r"59 independent groups.*=normal, which needs 20"):
        fit_model(frame, overrides)
    with pytest.raises(InputError, match=r"at least 20 independent groups, and there are 8$"):
        fit_model(frame, overrides | {"group_offsets": "normal"})


@pytest.mark.parametrize("group_count", [59, 100, 400])
@pytest.mark.parametrize("shape", ["contaminated", "lognormal"])
def test_the_confidence_holds_for_any_group_offsets(shape, group_count):
    rng = np.random.default_rng(0)
    offsets = 8.0 * (np.arange(500) < 28)
    if shape == "lognormal":
        offsets = stats.lognorm(1.5).ppf((np.arange(500) + 0.5) / 500)
    coverages = []
    for _ in range(300):
        groups = np.arange(group_count).repeat(rng.integers(1, 12, group_count))
        scores = rng.choice(offsets, group_count)[groups] + rng.normal(size=len(groups))
        coverages.append(
            stats.norm.cdf(compute_upper_limit(scores, 0.95, 0.95, groups) - offsets).mean()
        )
    assert np.mean(np.array(coverages) >= 0.95) >= 0.935 and np.median(coverages) < 0.999


@pytest.mark.parametrize("group_count", [59, 93, 300, 1000])
def test_groups_of_identical_rows_meet_the_binomial_bound(group_count):
    groups = np.arange(group_count).repeat(3)
    rank = compute_upper_limit(groups + 1.0, 0.95, 0.95, groups)
    assert 0.95 <= stats.binom.cdf(rank - 1, group_count, 0.95) < 0.998


@pytest.mark.parametrize("group_spread", [0.5, 2])
def test_the_confidence_holds_for_normal_offsets_with_skewed_errors(monkeypatch, group_spread):
    monkeypatch.setattr(quantiles, "DRAW_COUNT", 100)  # scripts/limit_study.py runs the full size
    monkeypatch.setattr(quantiles, "SCORES_PER_DRAW", 800)
    rng, errors = np.random.default_rng(0), stats.gamma(2)
    grid = errors.ppf((np.arange(2000) + 0.5) / 2000)
    shares = []
    for _ in range(200):
        groups = np.arange(40).repeat(rng.integers(3, 30, 40))
        scores = rng.normal(0, group_spread, 40)[groups] + errors.rvs(len(groups), rng)
        limit = compute_upper_limit(scores, 0.95, 0.95, groups, "normal")
        shares.append(stats.norm.cdf(limit - grid, scale=group_spread).mean())
    assert np.mean(np.array(shares) >= 0.95) >= 0.93 and np.median(shares) < 0.99


def test_an_interval_holds_for_a_new_group_when_one_large_group_has_small_errors():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        groups = np.r_[np.zeros(2000, int), np.arange(1, 30).repeat(5)]
        scores = np.abs(np.r_[0, rng.normal(size=29)][groups] + rng.normal(0, 0.1, len(groups)))
        covered.append(2 * stats.norm.cdf(compute_conformal_quantile(scores, 0.9, groups)) - 1)
    assert 0.88 < np.mean(covered) < 0.95


def test_one_sided_limits_follow_skewed_errors():
    def make_skewed_table(rows, seed):
        frame = make_curved_table(rows, seed, noise=0)
        return frame.assign(y=frame["y"] + np.random.default_rng(seed).exponential(0.3, rows))

    model, rows = (
        fit_model(make_skewed_table(800, 1), {"model.tuning_rows": 150}).model,
        make_skewed_table(4000, 2),
    )
    lower, upper = (model.predict(rows, 0.95, side=side) for side in ("lower", "upper"))
    assert (rows["y"] > lower["lower"]).mean() == pytest.approx(0.95, abs=0.025)
    assert (rows["y"] < upper["upper"]).mean() == pytest.approx(0.95, abs=0.025)
    below, above = lower["prediction"] - lower["lower"], upper["upper"] - upper["prediction"]
    assert above.mean() > 1.5 * below.mean()
