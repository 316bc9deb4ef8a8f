"""A large table goes through compiled code, which must give what torch gives."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table, make_fast_overrides
from plants import fit_sensor, make_plant

from hybridml.kernels import CHUNK_ROWS
from hybridml.kernels.bulk import BulkNetwork
from hybridml.model import predictors

NUMBERS = ["prediction", "lower", "upper"]
AUTO = make_fast_overrides("auto")
NETWORKS = {name: {"model": name, "steps": 100} for name in ("mlp", "rpcate")}
CASES = {
    **{
        name: make_fast_overrides(name)
        for name in ("rpcate", "rpcate_no_rp", "rpcate_no_attention")
    },
    **{name: make_fast_overrides(name) for name in ("mlp", "ann")},
    **{name: make_fast_overrides(name, 10) for name in ("gru", "tcn", "rada")},
    "a blend": {**AUTO, "model.candidates": dict.fromkeys(AUTO["model.candidates"]) | NETWORKS},
    "one row a window": make_fast_overrides("rpcate") | {"w": 1, "N": 3},
    "a wide window": make_fast_overrides("rpcate") | {"w": 49, "members": 1},
}


@pytest.fixture
def compiled_rows(monkeypatch):
    """Make any table of several chunks a large one, and count the rows that are compiled."""
    counts, call = [], BulkNetwork.__call__
    monkeypatch.setattr(predictors, "MIN_COMPILED_PRODUCTS", 0)
    monkeypatch.setattr(
        BulkNetwork,
        "__call__",
        lambda network, x, *rest: counts.append(len(x)) or call(network, x, *rest),
    )
    return counts


def add_noise_columns(frame, columns, seed):
    noise = np.random.default_rng(seed).normal(size=(len(frame), columns))
    return frame.join(pd.DataFrame(noise).add_prefix("x"))


@pytest.mark.parametrize("columns", [0, 17])
@pytest.mark.parametrize("case", CASES)
def test_compiled_code_predicts_what_torch_does(case, columns, request):
    model = fit_model(add_noise_columns(make_curved_table(80), columns, 0), CASES[case]).model
    rows = add_noise_columns(make_curved_table(4 * CHUNK_ROWS + 77, seed=1), columns, 1)
    rows.loc[:4, "a"] = [np.nan, np.inf, -1e30, 0.0, 50.0]
    expected = model.predict(rows)
    counts = request.getfixturevalue("compiled_rows")
    actual = model.predict(rows)
    assert sum(counts) >= len(rows)
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], atol=5e-6, rtol=1e-6)
    pd.testing.assert_frame_equal(actual[["in_domain", "note"]], expected[["in_domain", "note"]])


def test_a_large_table_leaves_the_model_as_it_was(compiled_rows):
    model, rows = (
        fit_model(make_curved_table(80), make_fast_overrides("rpcate")).model,
        make_curved_table(CHUNK_ROWS + 1, seed=1),
    )
    before, slopes = model.predict(rows[:9]), model.derivatives(rows[:9])
    compiled_rows.clear()
    model.predict(rows)
    assert compiled_rows
    pd.testing.assert_frame_equal(model.predict(rows[:9]), before, check_exact=True)
    pd.testing.assert_frame_equal(model.derivatives(rows)[:9], slopes, atol=1e-4)


def test_a_network_with_a_hook_is_run_by_torch(compiled_rows):
    model, rows = (
        fit_model(make_curved_table(80), make_fast_overrides("mlp")).model,
        make_curved_table(CHUNK_ROWS + 1, seed=1),
    )
    model.pipeline.heads[0].residual.coupling.predictor.network.register_forward_hook(
        lambda *call: 0 * call[-1]
    )
    compiled_rows.clear()
    assert np.ptp(model.predict(rows).query("in_domain")["correction"]) < 1e-9
    assert not compiled_rows


def test_a_replay_rounds_alike_in_chunks_of_any_size(compiled_rows):
    model, rows = (
        fit_sensor(make_plant(300), make_fast_overrides("mlp")),
        make_plant(CHUNK_ROWS + 500, seed=1),
    )
    compiled_rows.clear()
    assert model.predict(rows)["prediction"].notna().all() and not compiled_rows


def test_a_damaged_table_of_contexts_is_not_read_past_its_end(compiled_rows):
    model = fit_model(make_curved_table(80), make_fast_overrides("rpcate")).model
    predictor = model.pipeline.heads[0].residual.coupling.predictor
    predictor.contexts = predictor.contexts[:5]
    with pytest.raises(ValueError, match="do not fit the network"):
        model.predict(make_curved_table(CHUNK_ROWS + 1))
