"""The regression of the errors' size, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor

from hybridml.estimation.calibration import PENALTIES, _fit_size_model


@pytest.mark.parametrize("penalty", PENALTIES)
def test_it_equals_a_gamma_regressor(penalty):
    rng = np.random.default_rng(0)
    basis, weights = rng.random((200, 12)), rng.uniform(0.1, 0.2, 200)
    sizes = np.abs(rng.normal(0, np.exp(2 * basis[:, 0])))
    expected = GammaRegressor(alpha=penalty / 200, tol=1e-3).fit(basis, sizes + 0.01, weights)
    coefficients, intercept = _fit_size_model(basis, sizes, weights, penalty)
    np.testing.assert_allclose(coefficients, expected.coef_, atol=1e-8)
    assert intercept == pytest.approx(expected.intercept_)
