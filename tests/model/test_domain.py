"""The distance beyond the data: empty regions, fresh rows, constraints and stored summaries."""

import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BENCHMARKS, fit_model, needs_benchmarks

from hybridml.estimation.domain import fit_domain, summarise_domain
from hybridml.model.domain import RANGE_TOLERANCE, Domain

OVERRIDES = {"model": "trees", "model.trees": 60, "always_correct": True}
# The predicate of the occupied part of the unit cube, and a point far from it.
SHAPES = {
    "corner": (lambda a, b, c: (a > 0.5) | (b < 0.5), [0.15, 0.85, 0.5]),
    "ring": (lambda a, b, c: np.hypot(a - 0.5, b - 0.5) > 0.4, [0.5, 0.5, 0.5]),
    "band": (lambda a, b, c: abs(a - b) < 0.1, [0.15, 0.85, 0.5]),
    "plane": (lambda a, b, c: abs(a + b + c - 1.5) < 0.03, [0.9, 0.9, 0.9]),
}


def sample_shape(shape, row_count, axis_count=3, seed=0):
    points = np.random.default_rng(seed).random((40 * row_count, axis_count))
    return points[SHAPES[shape][0](*points.T[:3])][:row_count]


def make_domain(points, one_hot=slice(0, 0)):
    return fit_domain(torch.tensor(points), [], one_hot, np.arange(len(points)) % 5, False)


def compute_distances(domain, points, **options):
    coordinates = domain.to_coordinates(torch.tensor(np.asarray(points, float)))
    return domain.compute_distance(coordinates, **options).numpy()


def make_corner_table():
    """The formula 2a + 5 is 3 too low at every row, and no row has a < 0.5 with b > 0.5."""
    frame = pd.DataFrame(sample_shape("corner", 400)[:, :2], columns=["a", "b"])
    return frame.assign(y=2 * frame["a"] + 8 + 0.1 * frame["b"])


@pytest.mark.parametrize("axis_count", [3, 12])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_empty_region_is_far_and_fresh_rows_are_near(shape, axis_count):
    domain = make_domain(sample_shape(shape, 500, axis_count))
    assert compute_distances(domain, [SHAPES[shape][1] + [0.5] * (axis_count - 3)]) > 0.4
    fresh = compute_distances(domain, sample_shape(shape, 1000, axis_count, seed=1))
    assert (fresh > RANGE_TOLERANCE).mean() < 0.03


@pytest.mark.parametrize("axis_count", [1, 2, 6, 30])
@pytest.mark.parametrize("row_count", [4, 15, 60, 400])
def test_fresh_rows_within_the_ranges_are_rarely_flagged(row_count, axis_count):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(row_count + 2000, axis_count)) + rng.normal(size=(1, axis_count))
    points = np.c_[numbers, np.eye(3)[np.arange(len(numbers)) % 3]]
    domain = make_domain(points[:row_count], slice(axis_count, None))
    coordinates = domain.to_coordinates(torch.tensor(points[row_count:]))
    distances = (
        domain.compute_distance(coordinates),
        domain.compute_squared_mahalanobis(coordinates),
    )
    flagged = ~domain.contains(coordinates, *distances)
    assert (
        flagged & (domain.compute_range_excess(coordinates).amax(1) <= 0)
    ).double().mean() < 0.04


def test_levels_of_a_design_are_interpolated_but_a_wide_gap_is_not():
    rng = np.random.default_rng(0)
    design = make_domain(np.c_[np.arange(300) % 3, rng.random(300)])
    assert compute_distances(design, [[0.5, 0.5], [1.5, 0.3]]).max() <= RANGE_TOLERANCE
    two_ends = make_domain((rng.random(200) + 9 * (np.arange(200) % 2))[:, None])
    assert compute_distances(two_ends, [[5]]) > 0.3


def test_a_category_has_its_own_range():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    points = np.c_[rng.random(400) * (1 + labels), np.eye(2)[labels]]
    unseen, seen = compute_distances(make_domain(points, slice(1, 3)), [[1.8, 1, 0], [1.8, 0, 1]])
    assert unseen > 0.4 and seen <= 0


def test_in_an_empty_corner_the_correction_fades_and_the_interval_covers_it():
    model = fit_model(make_corner_table(), OVERRIDES).model
    result = model.predict(pd.DataFrame({"a": [0.8, 0.15], "b": 0.85}))
    assert result["in_domain"].tolist() == [True, False]
    assert result["correction"].tolist() == pytest.approx([3.085, 0], abs=0.2)
    assert result["lower"][1] < 5.3 and result["upper"][1] > 8.385


def test_a_rising_input_is_flagged_in_an_empty_corner_but_does_not_fade():
    model = fit_model(make_corner_table(), OVERRIDES | {"rising": ["b"]}).model
    result = model.predict(pd.DataFrame({"a": 0.2, "b": np.linspace(-1, 2, 301)}))
    assert result["prediction"].diff().min() >= -1e-12 and not result["in_domain"][190]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_distance_is_constant_along_a_masked_axis(shape):
    domain, points = make_domain(sample_shape(shape, 400)), np.random.default_rng(1).random((99, 3))
    axes = torch.tensor([True, False, True])
    expected = compute_distances(domain, points, axes=axes)
    np.testing.assert_array_equal(
        compute_distances(domain, points * [1, -7, 1], axes=axes), expected
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_squared_smooth_distance_has_a_continuous_slope(shape):
    domain = make_domain(sample_shape(shape, 400))

    def compute_largest_slope_change(step_count):
        line = np.linspace([-0.2, 1.1, 0.4], [1.1, 0.05, 0.9], step_count)
        squares = (compute_distances(domain, line, smooth_from=0.05) - 0.05) ** 2
        return np.abs(np.diff(squares, 2)).max() * step_count

    # At a corner the change would not shrink with the step.
    assert compute_largest_slope_change(40_000) < compute_largest_slope_change(4_000) / 5


@pytest.mark.parametrize("row_count", [2, 3, 9, 12, 40, 300])
@pytest.mark.parametrize("replicate_count", [1, 6])
def test_no_anchor_is_a_training_row(row_count, replicate_count):
    points = np.random.default_rng(0).random((row_count, 4)).repeat(replicate_count, 0)
    points[:replicate_count] += 3  # an outlier, which a cluster of its own would reveal
    domain = make_domain(points)
    assert not domain.holds_rows and len(domain.anchors) <= row_count / 5
    assert domain.relations is None or row_count > 5
    if len(domain.anchors):
        assert (
            torch.cdist(domain.anchors, domain.to_coordinates(torch.tensor(points))).min() > 0.005
        )


def test_an_older_domain_keeps_its_distance_and_converts_to_summaries():
    points = torch.tensor(sample_shape("band", 200))
    older = Domain(None, points.amin(0), points.amax(0), torch.empty(0), 0.15)
    older = replace(older, anchors=older.to_coordinates(points).float())
    coordinates = older.to_coordinates(torch.cat([points, torch.tensor([SHAPES["band"][1]])]))
    summary = summarise_domain(older)
    for domain in (older, summary):
        distance = domain.compute_distance(coordinates)
        assert torch.equal(distance, coordinates.abs().amax(1) - 0.5)
        inside = domain.contains(coordinates, distance, torch.zeros_like(distance))
        assert inside.tolist() == [True] * 200 + [False]
    assert not summary.holds_rows and torch.cdist(summary.anchors, older.anchors).min() > 0.005


def test_an_older_domain_of_three_rows_converts_to_its_ranges_alone():
    rows = torch.eye(3, dtype=torch.float64)
    older = Domain(None, rows.amin(0), rows.amax(0), (rows - 0.5).float(), 0.1, (), rows, rows[0])
    summary = summarise_domain(older)
    assert not len(summary.anchors) and summary.relations is None


@pytest.mark.parametrize("smooth", [False, True])
def test_an_export_fades_in_an_empty_corner_as_predict_does(smooth, cli, tmp_path):
    model = fit_model(make_corner_table(), {"model": "linear", "smooth": smooth}).model
    model.save(tmp_path / "model")
    outcome = cli("export", f"run={tmp_path / 'model'}", f"output={tmp_path / 'exported.py'}")
    assert outcome.code == 0, outcome.err
    predict = runpy.run_path(str(tmp_path / "exported.py"))["answer"]
    expected = model.predict(pd.DataFrame({"a": np.linspace(0.1, 0.6, 9), "b": 0.8}))
    exported = pd.DataFrame([predict(a=a, b=0.8) for a in expected["a"]]).astype(float)
    assert expected["correction"].iloc[0] < 0.5 < 3 < expected["correction"].iloc[-1]
    np.testing.assert_allclose(exported, expected[exported.columns].astype(float), atol=1e-5)


@needs_benchmarks
def test_a_rough_pipe_in_laminar_flow_gets_the_formula():
    pipes = pd.read_csv(BENCHMARKS / "panel" / "pipe_friction.csv").query("split == 'train'")
    frame = pipes[["Re", "rel_roughness"]].assign(y=pipes["f_darcy"])
    model = fit_model(frame, OVERRIDES | {"data.mechanism": "colebrook"}).model
    result = model.predict(pd.DataFrame({"Re": 1800, "rel_roughness": [0.01, 0.03]}))
    assert not result["in_domain"].any()
    np.testing.assert_allclose(result["prediction"], 64 / 1800, rtol=0.01)
