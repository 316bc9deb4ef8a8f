import pytest

from hybridml.reporting.constants import describe_estimate


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((136.2, 123.0, None, None), "140 ± 120 (standard error)"),
        (
            (4.68238e-08, 0.033, None, 0.071),
            "0.000 ± 0.033 (standard error; 95% interval below 0.071)",
        ),
        (
            (-0.30123, 0.0014, -0.30401, -0.29845),
            "-0.3012 ± 0.0014 (standard error; 95% interval -0.3040 to -0.2984)",
        ),
        ((3.04567e9, 2.1e7, None, None), "3.046e+09 ± 2.1e+07 (standard error)"),
        ((8.31234e-7, 1.2e-9, None, None), "8.312e-07 ± 1.2e-09 (standard error)"),
        ((0.353691, None, None, None), "0.3537 (not identifiable)"),
    ],
)
def test_a_value_is_rounded_to_its_uncertainty(numbers, expected):
    estimate = dict(zip(("value", "standard_error", "lower", "upper"), numbers, strict=True))
    estimate["group_sd"] = None
    assert describe_estimate("k", estimate) == f"k = {expected}"
