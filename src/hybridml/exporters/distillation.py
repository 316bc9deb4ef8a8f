"""Distils a model that has no form as formulas, such as a forest, to a small smooth one."""

from dataclasses import replace

import torch
from torch import Tensor

from hybridml.config.presets import make_settings
from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.estimation.calibration import fit_uncertainty
from hybridml.estimation.threads import limit_threads
from hybridml.evaluation.verdict import estimate_paired_gain
from hybridml.learners.base import make_learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.coupling import Coupling, WithoutMechanism
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.sample import Sample

STUDENT_OVERRIDES = {
    "Gaussian process": {"model": "gp", "model.smoothness": 3, "model.max_rows": 800},
    "network": {"model": "mlp", "steps": 1500, "model.network.width": 24, "model.network.waves": 4},
}


def distil_model(model: HybridModel) -> tuple[HybridModel, list[str]]:
    """The model with a student as its correction, and sentences on the accuracy lost.

    The student learns the model's predictions on training rows. It is scored against the
    measurements of each fold, after learning from the other folds' rows alone.
    """
    pipeline, (head,) = model.pipeline, model.pipeline.heads
    sample = head.sample
    if sample is None or sample.out_of_fold is None or head.residual is None:
        reason = "was saved without training rows" if sample is None else "has no validation"
        raise InputError(
            f"this model can only be exported to this format as a distilled copy, and it {reason} "
            f"to judge one by; train it again with validation, or export it as .onnx"
        )
    task, truth = _build_task(model, sample), sample.truth
    kind = "Gaussian process" if task.directions is None else "network"
    with limit_threads(1):
        student = _fit_student(head.residual.coupling, task, STUDENT_OVERRIDES[kind])
        assert student.out_of_fold is not None
        mechanism = pipeline.evaluate_rows(task.values).mechanism
        predictions = torch.from_numpy(
            head.guard.clip(student.out_of_fold.numpy(), mechanism.numpy())
        )
        scored = predictions.isfinite() & sample.out_of_fold.isfinite()

        def compute_mae(prediction: Tensor) -> float:
            return float((prediction - truth)[scored].abs().mean())

        # The model saw every row, which leaks into the student's folds. So the student is
        # never credited with smaller errors than the model.
        error_factor = max(compute_mae(sample.out_of_fold) / (compute_mae(predictions) or 1), 1)
        ratios = truth * (predictions / truth) ** error_factor
        predictions = ratios if task.ratio else truth + error_factor * (predictions - truth)
        baseline = "the formula" if task.has_mechanism else "a constant"
        scores = (
            f"out-of-fold MAE is {compute_mae(predictions):.4g}, against "
            f"{compute_mae(sample.out_of_fold):.4g} for the model "
            f"and {compute_mae(task.compute_baseline()):.4g} for {baseline}"
        )
        rows = predictions.numpy(), task.compute_baseline().numpy(), truth.numpy(), task.clusters
        if not estimate_paired_gain(*rows).clear:
            raise InputError(
                f"distilled for this format, the model no longer clearly beats {baseline}: its "
                f"{scores}; export it as .onnx, or train with smooth=true or model=equation"
            )
        uncertainty = fit_uncertainty(task, mechanism, predictions, model.level, None)
    assert head.interval.uncertainty is not None
    if head.interval.uncertainty.times is not None:  # the blocks of time that a confidence counts
        uncertainty.groups = sample.clusters[predictions.isfinite()].int()
    residual = replace(head.residual, coupling=student.corrector)
    head = replace(
        head, residual=residual, interval=replace(head.interval, uncertainty=uncertainty)
    )
    return replace(model, pipeline=replace(pipeline, heads=[head])), [
        f"The model does not fit this format exactly, so it was distilled to a small {kind}.",
        f"Accuracy lost: the copy's {scores}{', all without feedback' * bool(head.feedback)}."
        + " It scored no worse than the model, and is given the model's error."
        * (error_factor > 1),
        "The interval was recalibrated for the student.",
    ]


def _build_task(model: HybridModel, sample: Sample) -> Task:
    pipeline, values, (head,) = model.pipeline, sample.values, model.pipeline.heads
    assert sample.trains is not None and sample.scored_by is not None
    features = pipeline.features(values)
    return replace(
        Task.from_arrays(features, sample.truth, sample.mechanism, members=len(sample.trains)),
        has_mechanism=not pipeline.physics.mechanism.is_absent,
        folds=Folds(sample.trains.numpy(), sample.scored_by.numpy()),
        clusters=sample.clusters.numpy(),
        ratio=head.interval.ratio,
        reach=head.guard.reach,
        values=values,
        feature_names=pipeline.features.names,
        domain=head.guard.domain,
        directions=sample.directions,
        smooth=True,
    )


def _fit_student(coupling: Coupling, task: Task, overrides: dict[str, object]) -> LearnerResult:
    teacher_predictions = coupling(task.features, task.mechanism, task.values).mean(0)
    student_task = replace(
        task, truth=teacher_predictions, ratio=task.ratio and bool((teacher_predictions > 0).all())
    )
    learner = make_learner(make_settings({"data.target": "y", **overrides}).model)
    if task.directions is None or coupling.tag != WithoutMechanism.tag:
        return learner.fit(student_task, Monitor())
    task_without_mechanism = replace(
        student_task, mechanism=torch.zeros_like(teacher_predictions), has_mechanism=False
    )
    student = learner.fit(task_without_mechanism, Monitor())
    return replace(student, corrector=WithoutMechanism(student.corrector))
