"""What every kind of model promises."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kinds import KINDS, LOG_KINDS, RUN_KINDS, TABLE_KINDS, fit_kind, get_fit

import hybridml
from hybridml.decisions.goal import Goal, Request
from hybridml.decisions.summary import evaluate_objective
from hybridml.decisions.tables import read_cases
from hybridml.exporters.formats import export
from hybridml.model.session import OUTPUTS
from hybridml.tables.table import Table

NUMBERS = ["prediction", "lower", "upper"]
TIMED_KINDS = [*LOG_KINDS, *RUN_KINDS]
# The pipeline is the same around every residual learner, so one of them stands for the rest.
PIPELINE_KINDS = ["gp", "constants", "learn", "learn_with_residual", "implicit", *TIMED_KINDS]


def get_model_and_rows(name):
    return get_fit(name).model, KINDS[name].generate(1)


def assert_same_outputs(actual, expected, tolerance=2e-5):
    assert expected["prediction"].notna().all()
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], rtol=tolerance, atol=tolerance)
    assert actual["in_domain"].tolist() == expected["in_domain"].tolist()
    assert actual["note"].tolist() == expected["note"].tolist()


@pytest.mark.parametrize("name", KINDS)
def test_the_learned_part_is_applied(name):
    """Otherwise the other tests would check the mechanism alone."""
    model, rows = get_model_and_rows(name)
    corrections = model.predict(rows)["correction"]
    assert corrections.any() == (KINDS[name].overrides["model"] != "none")
    if name.endswith("with_residual"):
        assert model.pipeline.heads[0].residual is not None


@pytest.mark.parametrize("name", KINDS)
def test_saving_and_loading_change_nothing(name, tmp_path):
    model, rows = get_model_and_rows(name)
    model.save(tmp_path)
    actual = hybridml.load(tmp_path).predict(rows)
    pd.testing.assert_frame_equal(actual, model.predict(rows), check_exact=True)


@pytest.mark.parametrize("name", KINDS)
def test_the_order_of_the_training_rows_does_not_matter(name):
    model, rows = get_model_and_rows(name)
    shuffled = fit_kind(name, KINDS[name].generate(0).sample(frac=1, random_state=1)).model
    pd.testing.assert_frame_equal(shuffled.predict(rows), model.predict(rows), check_exact=True)


@pytest.mark.parametrize("name", KINDS)
def test_the_order_of_the_predicted_rows_does_not_matter(name):
    model, rows = get_model_and_rows(name)
    shuffled = model.predict(rows.sample(frac=1, random_state=0))
    assert_same_outputs(shuffled.sort_index(), model.predict(rows))


@pytest.mark.parametrize("name", KINDS)
def test_a_stream_equals_predict_across_a_restart(name):
    model, rows = get_model_and_rows(name)
    records, stream = rows.to_dict("records"), model.stream()
    outputs = [stream.predict(row) for row in records[:40]]
    stream.save("state")
    stream = model.stream("state")
    outputs += [stream.predict(row) for row in records[40:]]
    assert_same_outputs(pd.DataFrame(outputs), model.predict(rows))


@pytest.mark.parametrize("name", PIPELINE_KINDS)
def test_chunks_equal_the_whole_table(name):
    model, rows = get_model_and_rows(name)
    session = model.create_session()
    chunks = [Table.from_frame(rows[start : start + 7]) for start in range(0, len(rows), 7)]
    actual = pd.concat(session.predict(chunk).outputs for chunk in chunks)
    assert_same_outputs(actual, model.predict(rows))


@pytest.mark.parametrize("name", [name for name in PIPELINE_KINDS if name in TABLE_KINDS])
def test_an_export_equals_predict(name):
    model, rows = get_model_and_rows(name)
    export(model, Path("model.py"), exact=True)
    predict, columns = runpy.run_path("model.py")["predict"], model.pipeline.inputs.columns
    np.testing.assert_allclose(predict(**rows[columns]), model.predict(rows)["prediction"], 1e-7)


@pytest.mark.parametrize("name", TIMED_KINDS)
def test_an_exported_stream_equals_predict(name):
    model, rows = get_model_and_rows(name)
    export(model, Path("model.py"), exact=True)
    rows, stream = rows[:12].copy(), runpy.run_path("model.py")["Stream"]()
    if "run" in rows:  # an export knows no group of the training table
        rows["run"] = "new " + rows["run"]
    actual = pd.DataFrame(map(stream.predict, rows.to_dict("records")))
    expected = model.predict(rows)
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], 1e-8)
    assert actual["in_domain"].tolist() == expected["in_domain"].tolist()


@pytest.mark.parametrize("name", TIMED_KINDS)
def test_the_unit_of_time_does_not_matter(name):
    model, rows = get_model_and_rows(name)
    in_minutes = rows.assign(t=60 * rows["t"]).rename(columns={"t": "t (min)"})
    assert_same_outputs(model.predict(in_minutes), model.predict(rows))


@pytest.mark.parametrize("name", TIMED_KINDS)
def test_denser_sampling_gives_the_same_predictions(name):
    model, rows = get_model_and_rows(name)
    # An input holds its value until the next row, so these rows add no information.
    between = rows.assign(t=rows["t"] + 0.5, y=np.nan).set_axis(rows.index + 0.5)
    dense = model.predict(pd.concat([rows, between]).sort_index()).loc[rows.index]
    np.testing.assert_allclose(dense["prediction"], model.predict(rows)["prediction"], rtol=1e-4)


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize("name", PIPELINE_KINDS)
def test_one_sentinel_cell_changes_no_more_than_noise_does(name, column):
    (model, rows), frame = get_model_and_rows(name), KINDS[name].generate(0)
    frame.loc[21, column] = -9999
    actual, expected = fit_kind(name, frame).model.predict(rows), model.predict(rows)
    width = (expected["upper"] - expected["lower"]).median()
    assert ((actual[NUMBERS] - expected[NUMBERS]).abs().mean(skipna=False) < width / 4).all()
    assert (actual["in_domain"] == expected["in_domain"]).mean() > 0.9


@pytest.mark.parametrize("name", KINDS)
def test_a_row_far_from_the_data_is_flagged_and_its_interval_is_no_narrower(name):
    model, rows = get_model_and_rows(name)
    near = model.predict(rows)[lambda outputs: outputs["in_domain"] & (outputs.index % 9 > 3)]
    far = model.predict(rows.assign(a=rows["a"] + 10, b=rows.get("b", 0) + 10)).loc[near.index]
    assert len(near) > 20
    assert not far["in_domain"].any() and (far["note"] != "").all()
    assert (far["upper"] - far["lower"] >= near["upper"] - near["lower"] - 1e-9).all()


@pytest.mark.parametrize("name", PIPELINE_KINDS)
def test_the_out_of_fold_error_and_the_intervals_hold_on_fresh_rows(name):
    result = get_fit(name)
    fresh = pd.concat(result.model.predict(KINDS[name].generate(seed)) for seed in (1, 2, 3))
    fresh = fresh[fresh.get("t", fresh["a"]) > 0]  # a run's first row repeats its measurement
    out_of_fold = result.targets[0].out_of_fold
    estimated_error = (out_of_fold["hybrid"] - out_of_fold["truth"]).abs().mean()
    # A fold has fewer training rows than the final model, so its estimate may be pessimistic.
    assert 0.3 < (fresh["prediction"] - fresh["y"]).abs().mean() / estimated_error < 1.5
    assert fresh["y"].between(fresh["lower"], fresh["upper"]).mean() > 0.8
    assert (fresh["upper"] - fresh["lower"]).median() < 10 * estimated_error


@pytest.mark.parametrize("name", PIPELINE_KINDS)
def test_a_table_without_rows_gives_the_output_columns(name):
    model, rows = get_model_and_rows(name)
    assert list(model.predict(rows[:0]))[-len(OUTPUTS) :] == list(OUTPUTS)


@pytest.mark.parametrize("name", [name for name in KINDS if name not in LOG_KINDS])
def test_decisions_see_what_predict_gives(name):
    """The training rows, so that a constant for each group has its group's value."""
    model, rows = get_fit(name).model.without_feedback(), KINDS[name].generate(0)[:18]
    goal = Goal.parse(model.create_simulator(), Request("y", None, None, (), (), False), [])
    cases, positions = read_cases(goal, Table.from_frame(rows))
    expected, actual = model.predict(rows).iloc[positions], evaluate_objective(goal, cases)
    np.testing.assert_allclose(
        actual[:3], expected[NUMBERS].to_numpy()[cases.edges[1:] - 1].T, 2e-5
    )
    assert actual.in_domain.tolist() == expected["in_domain"].iloc[cases.edges[1:] - 1].tolist()


@pytest.mark.parametrize("name", PIPELINE_KINDS)
def test_the_suggested_candidate_is_among_the_best(name):
    model, rows = get_model_and_rows(name)
    if model.pipeline.has_feedback:
        with pytest.raises(hybridml.InputError, match="without_feedback"):
            model.suggest(maximize="y", candidates=rows)
    suggested = model.without_feedback().suggest(maximize="y", candidates=rows)
    assert suggested["a"].iloc[0] > rows["a"].median()  # y rises with a in every kind
