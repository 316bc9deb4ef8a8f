"""Offers the named terms of a typed formula to its correction, as further inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hybridml.learners.task import Task
from hybridml.model.equation import append_terms
from hybridml.physics.expressions.tree import Name
from hybridml.physics.mechanisms.formula import Formula
from hybridml.stats.sampling import subsample_evenly

MAX_TERMS = 8
MAX_RANK_CORRELATION = 0.99  # with an earlier input; beyond it, a term adds only search time
SAMPLE_ROW_COUNT = 1_000


def add_named_terms(task: Task) -> tuple[Task, list[Formula]]:
    """The task with those terms as its last features, and their formulas."""
    formula, terms = task.physics, dict[str, Formula]()
    if not isinstance(formula, Formula) or task.directions is not None:  # a term has no direction
        return task, []
    rows = subsample_evenly(np.arange(len(task.truth)), SAMPLE_ROW_COUNT)
    ranks = pd.DataFrame(np.c_[task.features[rows], task.mechanism[rows]]).rank()
    for name in formula.expression.terms:
        if not name.isidentifier() or name in (*task.feature_names, *task.values):
            continue
        term = formula.extract_part(Name(name))
        values = term(task.values)
        if not (values.isfinite().all() and values.min() < values.max()):
            continue
        term_ranks = pd.Series(values[rows].numpy()).rank()
        with np.errstate(all="ignore"):  # a constant feature has no correlation
            is_new = ranks.corrwith(term_ranks).abs().max() <= MAX_RANK_CORRELATION
        if is_new and len(terms) < MAX_TERMS:
            terms[name], ranks[name] = term, term_ranks
    features = append_terms(task.features, list(terms.values()), task.values)
    names = [*task.feature_names, *terms]
    return replace(task, features=features, feature_names=names), list(terms.values())
