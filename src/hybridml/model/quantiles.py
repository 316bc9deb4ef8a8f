"""Upper limits on calibration scores, for prediction intervals and for tolerance limits.

`groups` labels the scores that share an experiment, or is None for independent scores.
`group_offsets` is "normal" if the groups' mean scores may be assumed normal, and else "any".
"""

import math
from bisect import bisect_left

import numpy as np

from hybridml.errors import InputError

DRAW_COUNT, SCORES_PER_DRAW = 600, 2_000
# With normal group offsets, this share of the distribution-free sample size is enough.
NORMAL_SAMPLE_SHARE, MIN_NORMAL_GROUPS = 1 / 3, 10


def compute_upper_limit(
    scores: np.ndarray,
    level: float,
    confidence: float | None,
    groups: np.ndarray | None = None,
    group_offsets: str = "any",
) -> float:
    """A limit on `level` of all new scores: with `confidence`, or on average if that is None."""
    from scipy.special import bdtr

    if confidence is None:
        return compute_conformal_quantile(scores, level, groups)
    count = len(scores)
    groups = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    check_sample_size(groups, level, confidence, group_offsets)
    if has_shared_groups(groups) and group_offsets == "normal":
        return _compute_normal_group_limit(scores, groups, level, confidence)
    # Wilks' order statistic, which assumes nothing about the distribution.
    limit = float(np.sort(scores)[(bdtr(np.arange(count), count, level) >= confidence).argmax()])
    if not has_shared_groups(groups):
        return limit
    return max(limit, _compute_distribution_free_group_limit(scores, groups, level, confidence))


def has_shared_groups(groups: np.ndarray | None) -> bool:
    """Whether some group has more than one row."""
    return groups is not None and len(np.unique(groups)) < len(groups)


def compute_conformal_quantile(
    scores: np.ndarray, level: float, groups: np.ndarray | None = None
) -> float:
    """The finite-sample quantile; NaN where there are too few scores to guarantee `level`.

    With groups, it also holds for a row of a new group: each group then has equal weight.
    """
    order = scores.argsort()
    rank = math.ceil(round((len(scores) + 1) * level, 9))
    if rank > len(scores):
        return math.nan
    if groups is not None:
        sizes = np.bincount(groups)
        count = np.count_nonzero(sizes)
        # Very few groups would require the largest score of all, which one outlier could set.
        target_share = min(level * (count + 1) / count, 1 - (1 - level) / 5)
        shares = (1 / sizes[groups[order]]).cumsum() / count
        rank = max(rank, int(shares.searchsorted(target_share - 1e-9)) + 1)
    return float(scores[order[rank - 1]])


def check_sample_size(
    groups: np.ndarray, level: float, confidence: float, group_offsets: str
) -> None:
    """Refuse too few groups, or too few rows where each is its own group."""
    count, grouped = len(np.unique(groups)), has_shared_groups(groups)
    ratio = math.log(1 - confidence) / math.log(level)
    normal_count = math.ceil(max(ratio * NORMAL_SAMPLE_SHARE, MIN_NORMAL_GROUPS))
    required = normal_count if grouped and group_offsets == "normal" else math.ceil(ratio)
    if count >= required:
        return
    message = (
        f"level={level:g} with confidence={confidence:g} needs out-of-fold errors from at least "
        f"{required} {'independent groups' if grouped else 'rows'}, and there are {count}"
    )
    if grouped and normal_count < required:
        message += (
            f"; if the groups' mean errors are normally distributed, state that with "
            f"group_offsets=normal, which needs {normal_count}"
        )
    raise InputError(message)


def _compute_distribution_free_group_limit(
    scores: np.ndarray, groups: np.ndarray, level: float, confidence: float
) -> float:
    """The least score at which a test rejects that a new group's mean miss rate is too high.

    The groups' miss rates m are independent and lie in [0, 1]. If their expectation is at least
    α = 1 − level, then for any q < α the product of m·q/α + (1 − m)(1 − q)/(1 − α) has an
    expectation of at most 1, so by Markov's inequality it reaches 1/(1 − confidence) with a
    probability of at most 1 − confidence (Waudby-Smith and Ramdas, JRSS B 86, 2024).
    """
    from scipy.special import rel_entr

    sizes, alpha, threshold = np.bincount(groups), 1 - level, -math.log(1 - confidence)
    # q depends only on the group count: it is the highest share of missed groups that can pass.
    rates = alpha * np.linspace(1e-12, 1, 2000)
    divergences = rel_entr(rates, alpha) + rel_entr(1 - rates, level)
    q = rates[len(sizes) * divergences >= threshold].max(initial=rates[0])

    def is_accepted(limit: float) -> bool:
        missed = np.bincount(groups, scores > limit) / sizes
        return bool(np.log(missed * q / alpha + (1 - missed) * (1 - q) / level).sum() >= threshold)

    candidates = np.sort(scores)
    return float(candidates[bisect_left(candidates[:-1], True, key=is_accepted)])


def _compute_normal_group_limit(
    scores: np.ndarray, groups: np.ndarray, level: float, confidence: float
) -> float:
    """A score is its group's offset plus a row error, which may have any distribution.

    Each draw resamples whole groups, and then their rows. The limit is the larger of two: one that
    takes the offsets as they are, and one that takes them to be normal, with a mean and a spread
    drawn from their posterior. The second can exceed the most extreme observed group.
    """
    rng, sizes = np.random.default_rng(0), np.bincount(groups)
    count, offsets = len(sizes), np.bincount(groups, scores) / sizes
    row_counts = rng.multinomial(count, np.full(count, 1 / count), DRAW_COUNT) * sizes
    draw_counts = rng.multinomial(SCORES_PER_DRAW, row_counts / row_counts.sum(1, keepdims=True))
    drawn_groups = (
        np.tile(np.arange(count), DRAW_COUNT).repeat(draw_counts.ravel()).reshape(DRAW_COUNT, -1)
    )
    row_indices = (rng.random(drawn_groups.shape) * sizes[drawn_groups]).astype(int)
    drawn = scores[groups.argsort(kind="stable")][
        (sizes.cumsum() - sizes)[drawn_groups] + row_indices
    ]

    # Offsets that are skewed towards the limit get the spread of that side alone.
    upper_half = (offsets - np.median(offsets)).clip(0)
    squares = max(offsets.var() * count, 2 * (upper_half**2).sum())
    spread = np.sqrt(squares / rng.chisquare(count - 1, (DRAW_COUNT, 1)))
    mean = offsets.mean() + spread * rng.normal(size=(DRAW_COUNT, 1)) / math.sqrt(count)
    modelled = drawn - offsets[drawn_groups] + mean + spread * rng.normal(size=drawn_groups.shape)
    return max(float(np.quantile(np.quantile(x, level, 1), confidence)) for x in (drawn, modelled))
