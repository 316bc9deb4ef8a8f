"""How much of the formula's error each model removes, on tables that the project can make."""

import pytest
from helpers import compute_mae, fit_model, make_curved_table

BASELINES = ["transformer", "lstm", "gru", "tcn", "tgcns", "dgdl", "rada", "rbfnn", "ann", "dinn"]


@pytest.mark.parametrize("model", ["rpcate", *BASELINES])
def test_the_papers_models_remove_most_of_the_formulas_error_on_new_rows(model):
    steps = {"ann": 1500, "dinn": 1500, "rpcate": 600}.get(model, 150)
    window = {} if model in ("rbfnn", "ann", "dinn") else {"w": 4}
    fit = fit_model(make_curved_table(), {"model": model, "steps": steps, "members": 1} | window)
    new = make_curved_table(300, seed=1, noise=0)
    assert compute_mae(fit.model, new) < 0.1 * (new["y"] - 2 * new["a"] - 5).abs().mean()
