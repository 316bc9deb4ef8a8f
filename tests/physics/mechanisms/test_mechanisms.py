import chemicals
import numpy as np
import pandas as pd
import pytest
import torch
from fluids.friction import friction_factor
from helpers import fit_model, make_curved_table, make_dataset
from scipy.optimize import curve_fit

from hybridml.data.features import to_numeric_tensors
from hybridml.errors import InputError
from hybridml.physics.mechanisms import correlations as c


def make_tensors(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


def test_published_values():
    assert c.lee_kesler(*make_tensors(425.6 / 631.1, 32.1e5)) == pytest.approx(0.325442, abs=1e-6)
    assert c.lee_kesler(*make_tensors(0.833, 9e5, 14.0)) == pytest.approx(1.00033, abs=1e-5)
    assert c.kesler_lee(*make_tensors(365.555, 0.7365)) == pytest.approx(0.30639, abs=1e-5)
    Tc, Pc = c.kesler_lee_critical_point(*make_tensors(365.555, 0.7365))
    assert (float(Tc), float(Pc)) == pytest.approx((545.012, 3238323), rel=1e-6)


@pytest.mark.parametrize("Tbr", [0.55, 0.7, 0.85])
def test_acentric_factors_against_chemicals(Tbr):
    Tc, Pc = 600.0, 8e6
    lee_kesler, walton, edmister = (
        float(f(*make_tensors(Tbr, Pc))) for f in (c.lee_kesler, c.ambrose_walton, c.edmister)
    )
    assert lee_kesler == pytest.approx(chemicals.LK_omega(Tbr * Tc, Tc, Pc))
    assert chemicals.Ambrose_Walton(Tbr * Tc, Tc, Pc, walton) == pytest.approx(101325)
    # Edmister's is the straight line of log P against 1/T through the boiling and critical points.
    line = np.polyfit([1 / Tbr, 1], np.log10([101325, Pc]), 1)
    assert edmister == pytest.approx(
        chemicals.omega_definition(10 ** np.polyval(line, 1 / 0.7), Pc)
    )


def test_colebrook_against_fluids():
    Re, roughness = np.meshgrid([10, 2039, 2041, 4e3, 1e5, 1e8], [0, 1e-6, 1e-3, 0.05])
    expected = np.vectorize(friction_factor)(Re, roughness)
    np.testing.assert_allclose(c.colebrook(*make_tensors(Re, roughness)), expected, rtol=1e-12)


def evaluate_mechanism(columns, overrides):
    frame = pd.DataFrame({name: [value] * 2 for name, value in columns.items()}).assign(y=1.0)
    problem, _ = make_dataset(frame, {"data.mechanism": "lee_kesler", "split": "none", **overrides})
    return float(problem.mechanism(to_numeric_tensors(problem.frame))[0])


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        ({"Tb (K)": 425.6, "Tc [K]": 631.1, "Pc_Pa": 32.1e5}, {}),
        ({"Tb (°C)": 152.45, "Tc (°F)": 676.31, "Pc (bar)": 32.1}, {}),
        ({"tb_C": 152.45, "TC (R)": 1135.98, "Pc / MPa": 3.21}, {}),
        ({"Tbr": 425.6 / 631.1, "Pc": 3210.0}, {"data.units": {"Pc": "kPa"}}),
        (
            {"t": 425.6 / 631.1, "p": 32.1},
            {"data.inputs": {"Tbr": "t", "Pc": "p"}, "data.units": {"Pc": "bar"}},
        ),
    ],
)
def test_built_ins_convert_units(columns, overrides):
    assert evaluate_mechanism(columns, overrides) == pytest.approx(0.325442, abs=1e-6)


@pytest.mark.parametrize(
    ("columns", "overrides", "cause"),
    [
        ({"Tbr": 0.7, "Pc": 32.1}, {}, "needs the unit of 'Pc'"),
        ({"Tb": 152.0, "Tc": 358.0, "Pc (Pa)": 3e6}, {}, "needs the unit of 'Tb'"),
        ({"Tbr": 0.7, "Pc (barg)": 31.1}, {}, "cannot convert"),
        ({"Tbr": 0.7, "Pc (K)": 31.1}, {}, "cannot convert"),
        ({"Tbr": 0.7, "Pc (bar)": 32.1}, {"data.units": {"Pc": "Pa"}}, "the table says bar"),
        ({"Tbr": 0.7}, {}, "needs Pc"),
    ],
)
def test_a_unit_is_never_assumed(columns, overrides, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_mechanism(columns, overrides)


def test_constants_and_standard_errors_match_curve_fit():
    rng = np.random.default_rng(0)
    T = rng.uniform(300, 500, 60)
    frame = pd.DataFrame({"T": T, "y": 2e4 * np.exp(-2500 / T) + rng.normal(0, 1, 60)})
    fit = fit_model(
        frame, {"data.mechanism": "A * exp(-E / T)", "data.constants": {"A": 1e3, "E": 1e3}}
    )
    values, covariance = curve_fit(lambda T, A, E: A * np.exp(-E / T), T, frame["y"], (2e4, 2500))
    assert [constant.value for constant in fit.constants.values()] == pytest.approx(
        values, rel=1e-5
    )
    errors = [constant.standard_error for constant in fit.constants.values()]
    assert errors == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-3)
    np.testing.assert_allclose(
        fit.model.predict(frame)["mechanism"], values[0] * np.exp(-values[1] / T), 1e-5
    )


def test_unidentifiable_constants_have_no_standard_error():
    fit = fit_model(
        make_curved_table(),
        {"data.mechanism": "A * B * a + C", "data.constants": dict.fromkeys("ABC", 1)},
    )
    assert [constant.standard_error is None for constant in fit.constants.values()] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("function", [lambda a, c=5: 2 * a + c, lambda frame: 2 * frame["a"] + 5])
def test_a_python_function_takes_arrays_or_a_frame(function):
    frame = make_curved_table(30)
    np.testing.assert_allclose(
        fit_model(frame, function=function).model.predict(frame)["mechanism"], 2 * frame["a"] + 5
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.features": ["a", "Y"]},
        {"data.features": ["a + log(y)"]},
        {"data.mechanism": "y"},
        {"data.mechanism": "a + 0 * y"},
    ],
)
def test_the_target_cannot_be_an_input(overrides):
    with pytest.raises(InputError, match="the target 'y' cannot be"):
        make_dataset(make_curved_table(), overrides)
