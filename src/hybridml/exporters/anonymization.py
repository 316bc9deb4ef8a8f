"""Replaces the training rows that a model stores, so that an export can go to a third party."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from hybridml.estimation.domain import summarise_domain
from hybridml.graph.nodes import UnprintableError
from hybridml.model.domain import Domain
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.predictors import ContextNetwork, GaussianProcess, WindowNetwork
from hybridml.model.stages.feedback import Feedback
from hybridml.networks.rbfnn import RBFNN
from hybridml.stats.matern import compute_matern_kernel
from hybridml.tables.table import Table

NEIGHBOUR_COUNT = 8
MIN_CLUSTER_SIZE = 4
MIN_CENTRES, MAX_CENTRES = 200, 1000
REFITTED = (
    "So that the file holds no training row, the Gaussian process was refitted on other centres."
)

STORED_ROWS = {
    GaussianProcess: "the inputs of training rows, as the centres of a Gaussian process",
    WindowNetwork: "the inputs of training rows, as a network's windows",
    ContextNetwork: "training values of the sort feature, each with a context of the rows near it",
    RBFNN: "radial basis centres, which may coincide with training rows",
    Domain: "the inputs of training rows, as the anchors of the domain",
    Feedback: "a weighted sum of each training measurement and its inputs, to recognise it by",
}


def list_stored_rows(model: HybridModel) -> list[str]:
    """A sentence for each kind of training data in the modules that `predict` runs."""
    modules = _list_active_modules(model)
    types = {type(x) for x in modules if not isinstance(x, Domain) or x.holds_rows}
    stored = [f"It holds {text}." for kind, text in STORED_ROWS.items() if kind in types]
    return stored and [*stored, "Share it only as you would share the data."]


def anonymize_model(
    model: HybridModel, probes: Table | None = None
) -> tuple[HybridModel, list[str]]:
    """A copy whose graph holds no training row, and sentences on how it differs.

    The two are compared on `probes`, if a prediction needs the earlier rows of its run.
    """
    modules = _list_active_modules(model)
    if any(isinstance(module, RBFNN) for module in modules):
        raise UnprintableError("the centres of this network may be training rows")
    replacements: dict[int, nn.Module] = {
        id(x): recentre_process(x) for x in modules if isinstance(x, GaussianProcess)
    }
    has_process, notices = bool(replacements), []
    domains = [head.guard.domain for head in model.pipeline.heads]
    if summaries := {id(x): y for x in domains if (y := summarise_domain(x)) is not x}:
        replacements |= summaries
        notices.append(
            "The saved domain consists of training rows, so it was replaced by cluster centres. "
            "in_domain may differ from predict's near the edge of the data."
        )
    for stage in (module for module in modules if isinstance(module, Feedback)):
        replacements[id(stage)] = replace(stage, training_keys=stage.training_keys[:0])
        notices.append(
            "It cannot recognise the training measurements, which predict leaves out of its "
            "running errors. So it equals predict on new rows, but not on the training rows."
        )
    if not replacements:
        return model, []
    anonymized = replace(model, pipeline=_replace_modules(model.pipeline, replacements))
    if has_process:
        notices.append(
            _compare_runs(model, anonymized, probes)
            if probes
            else _widen_interval(model, anonymized)
        )
    return anonymized, notices


def recentre_process(process: GaussianProcess) -> GaussianProcess:
    """The least-squares approximation of a process on centres that are drawn around clusters."""
    rows, rng = process.centres.numpy(), np.random.default_rng(0)
    # Rounding merges replicates, whose mean would be a row again.
    step = rows.std(0).clip(1e-12) / 8
    cells = np.unique((rows / step).round(), axis=0) * step
    clusters = _split_into_clusters(cells)
    means = np.array([cluster.mean(0) for cluster in clusters])
    spread = np.vstack([cluster - cluster.mean(0) for cluster in clusters]).std(0).clip(step)
    count = int(np.clip(2 * len(rows), MIN_CENTRES, MAX_CENTRES))
    noise = spread * rng.normal(size=(count, rows.shape[1]))
    noise[: len(means)] /= 10
    centres = torch.from_numpy(means[np.arange(count) % len(means)] + noise)
    # A centre that falls next to a row by chance is dropped.
    distances = torch.cdist(centres, process.centres).amin(1)
    centres = centres[distances >= distances.median() / 3]

    points = torch.cat([process.centres, centres])
    targets = compute_matern_kernel(points, process.centres, process.smoothness) @ process.weights
    design = compute_matern_kernel(points, centres, process.smoothness)
    normal = design.T @ design
    normal.diagonal().add_(1e-15 * normal.trace())
    weights = torch.zeros_like(normal[0])
    factors = torch.linalg.lu_factor(normal)
    for _ in range(3):  # iterative refinement recovers what the normal equations lose to rounding
        gradient = design.T @ (targets - design @ weights)
        weights += torch.linalg.lu_solve(*factors, gradient[:, None])[:, 0]
    return replace(process, centres=centres, weights=weights)


def synthesize_rows(rows: np.ndarray) -> np.ndarray:
    """For each distinct row of (rows, n), the perturbed and rounded mean of its neighbours."""
    if not rows.shape[1]:
        return rows
    rows = np.unique(rows, axis=0)
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in rows.T])
    distances = np.square(ranks[:, None] - ranks).sum(2)
    neighbours = rows[distances.argsort(1)[:, :NEIGHBOUR_COUNT]]
    noise = np.random.default_rng(0).uniform(-0.05, 0.05, rows.shape)
    values = neighbours.mean(1) + noise * np.ptp(neighbours, axis=1)
    ranges = np.ptp(rows, axis=0)
    magnitudes = np.minimum(np.abs(values), ranges).clip(1e-300)
    decimals = 3 - np.floor(np.log10(magnitudes)).astype(int)
    rounded = np.vectorize(lambda x, digits: round(float(x), int(digits)))(values, decimals)
    return np.where(ranges > 0, rounded, rows)


def _list_active_modules(model: HybridModel) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for head in model.pipeline.heads:
        coupling = head.residual.modules() if model.corrects and head.residual else []
        # A domain inside a coupling contributes only its relations.
        predictors = (module for module in coupling if not isinstance(module, Domain))
        modules += [head.guard.domain, *predictors, *filter(None, [head.feedback])]
    return modules


def _replace_modules(module: nn.Module, replacements: dict[int, nn.Module]) -> Any:
    """A copy of a module tree that shares its tensors, with some modules replaced by id."""
    if id(module) in replacements:
        return replacements[id(module)]
    tensors = {id(x): x for x in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, tensors | replacements)


def _split_into_clusters(points: np.ndarray) -> list[np.ndarray]:
    """The leaves of a k-d tree, each with at least `MIN_CLUSTER_SIZE` points if there are any."""
    if len(points) < 2 * MIN_CLUSTER_SIZE:
        return [points]
    order = points[:, points.var(0).argmax()].argsort(kind="stable")
    return [
        leaf for half in np.array_split(points[order], 2) for leaf in _split_into_clusters(half)
    ]


def _compare_runs(model: HybridModel, anonymized: HybridModel, probes: Table) -> str:
    before, after = (
        x.compute_outputs(probes).filter(regex="prediction$") for x in (model, anonymized)
    )
    error = (after - before).abs().max().max()
    return f"{REFITTED} On a made-up run this adds an error of at most {error:.2g}."


def _widen_interval(model: HybridModel, anonymized: HybridModel) -> str:
    """Widen the copy's interval by its deviation from the model, and describe that deviation."""
    sample, uncertainty = (
        model.pipeline.heads[0].sample,
        anonymized.pipeline.heads[0].interval.uncertainty,
    )
    if sample is None:  # format 1, or a soft sensor of format 2
        values = dict(zip(model.pipeline.inputs.numeric, model.examples.T, strict=True))
        values |= {
            name: torch.zeros(len(model.examples)).long() for name in model.pipeline.inputs.text
        }
        if history := model.pipeline.history:  # as in steady state
            values |= {name: values[history.windows[k].column] for name, k in history.names.items()}
    else:
        values = sample.values
    before, after = (x.pipeline.evaluate_rows(values).prediction for x in (model, anonymized))
    errors = (after - before).abs().nan_to_num()
    notice = (
        f"{REFITTED} On training rows this adds a mean absolute error of {errors.mean():.2g}, "
        f"and at most {errors.max():.2g}"
    )
    is_adaptive = model.pipeline.has_feedback  # its interval follows its own errors
    if sample is None or sample.out_of_fold is None or uncertainty is None or is_adaptive:
        return notice + "."
    model_error = (sample.out_of_fold - sample.truth).abs().nanmean()
    factor = (1 + (errors.mean() / model_error.clamp(min=1e-300)) ** 2).sqrt()
    uncertainty.typical_error = uncertainty.typical_error * factor
    return (
        f"{notice}, beside an out-of-fold error of {model_error:.2g}. "
        f"The interval is {factor - 1:.1%} wider for it."
    )
