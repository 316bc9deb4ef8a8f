import numpy as np
import pandas as pd
import pytest
from helpers import make_curved_table
from hydra.core.global_hydra import GlobalHydra
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import hybridml
from hybridml import HybridRegressor


@parametrize_with_checks([HybridRegressor(steps=150, members=2, w=4, N=1)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipelines_searches_and_arrays_leave_no_files_or_global_state(tmp_path):
    frame = make_curved_table(60)
    X, y = frame[["a", "b"]], frame["y"]
    pipeline = make_pipeline(StandardScaler(), HybridRegressor("gp"))
    assert cross_val_score(pipeline, X.to_numpy(), y, cv=2).min() > 0.99
    search = GridSearchCV(
        HybridRegressor(mechanism="2 * a + 5", members=2), {"steps": np.array([1, 200])}, cv=2
    )
    assert search.fit(X, y).best_params_ == {"steps": 200}
    assert HybridRegressor("gp", "2 * x0 + 5").fit(X.to_numpy(), y).gain_.clear
    assert not list(tmp_path.iterdir()) and not GlobalHydra.instance().is_initialized()


def test_it_saves_the_same_model_as_the_command(cli, on_curved, tmp_path):
    assert cli("train", *on_curved, "split=none", "steps=30", "out=run").code == 0
    frame = pd.read_csv("runs.csv")
    HybridRegressor(mechanism="2*a+5", steps=30).fit(frame[["a", "b"]], frame["y"]).save(
        "estimator"
    )
    for name in ("model.json", "tensors.safetensors"):
        assert (tmp_path / "estimator" / name).read_bytes() == (
            tmp_path / "run/model" / name
        ).read_bytes()


def test_every_column_of_x_is_a_feature_whatever_its_name():
    frame = make_curved_table(40).assign(year=np.arange(2000, 2040))
    estimator = HybridRegressor("gp").fit(
        frame.drop(columns="y"), frame["y"], groups=np.arange(40) // 4
    )
    assert estimator.model_.pipeline.inputs.columns == ["a", "b", "year"]


def test_a_bad_row_is_an_error_that_names_it():
    frame = make_curved_table(20)
    frame.loc[3, "b"] = np.nan
    with pytest.raises(hybridml.InputError, match=r"row 3 .*'b' is empty"):
        HybridRegressor("gp").fit(frame[["a", "b"]], frame["y"])


@pytest.mark.parametrize(("model", "has_residual"), [(None, False), ("rpcate", True)])
def test_an_explicit_rpcate_adds_a_residual_to_learned_terms(model, has_residual):
    frame, steps = make_curved_table(40), {"steps": 5} if has_residual else {}
    estimator = HybridRegressor(
        model, "2 * a + 5 + learn(b)", members=2, options={"always_correct": True}, **steps
    )
    pipeline = estimator.fit(frame[["a", "b"]], frame["y"]).model_.pipeline
    assert pipeline.physics.terms is not None
    assert (pipeline.heads[0].residual is not None) == has_residual


def test_a_static_model_predicts_the_same_without_its_groups():
    frame = make_curved_table(40).assign(batch=np.arange(40) // 4)
    X = frame[["a", "b"]]
    estimator = HybridRegressor("gp", "2 * a + 5").fit(X, frame["y"], groups=frame["batch"])
    expected = pd.concat(estimator.model_.predict(rows) for _, rows in frame.groupby("batch"))
    np.testing.assert_allclose(estimator.predict(X), expected["prediction"])
    np.testing.assert_allclose(estimator.predict(X, frame["batch"]), expected["prediction"])
