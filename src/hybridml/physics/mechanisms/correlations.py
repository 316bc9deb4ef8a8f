"""The built-in correlations, on float64 tensors in SI units."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

ATMOSPHERE = 101_325.0  # Pa
PSI = 6_894.757293168  # Pa
RANKINE_PER_KELVIN = 1.8
PETROLEUM_TBR_THRESHOLD = 0.8
CRITICAL_REYNOLDS = 2_040.0


def lee_kesler(Tbr: Tensor, Pc: Tensor, Kw: Tensor | None = None) -> Tensor:
    """The acentric factor by Lee and Kesler (1975): ω = (−ln Pc[atm] − f⁰(Tbr)) / f¹(Tbr).

    Tbr is the normal boiling point over the critical temperature, and Pc the critical pressure
    [Pa]. Given the Watson factor Kw, rows with Tbr > 0.8 use the petroleum-fraction branch.
    Tbr = 425.6/631.1 and Pc = 32.1e5 give 0.325442.
    """
    t = Tbr
    f0 = 5.92714 - 6.09648 / t - 1.28862 * t.log() + 0.169347 * t**6
    f1 = 15.2518 - 15.6875 / t - 13.4721 * t.log() + 0.43577 * t**6
    omega = (-(Pc / ATMOSPHERE).log() - f0) / f1
    if Kw is None:
        return omega
    heavy = -7.904 + 0.1352 * Kw - 0.007465 * Kw**2 + 8.359 * t + (1.408 - 0.01063 * Kw) / t
    return torch.where(t > t.new_tensor(PETROLEUM_TBR_THRESHOLD), heavy, omega)


def kesler_lee_critical_point(Tb: Tensor, SG: Tensor) -> tuple[Tensor, Tensor]:
    """Tc [K] and Pc [Pa] of a petroleum fraction by Kesler and Lee (1976).

    Tb is the boiling point [K] and SG the specific gravity. Tb = 365.555 and SG = 0.7365 give
    545.012 K and 3,238,323 Pa.
    """
    T = Tb * RANKINE_PER_KELVIN
    Tc = 341.7 + 811.1 * SG + (0.4244 + 0.1174 * SG) * T + (0.4669 - 3.26238 * SG) * 1e5 / T
    ln_Pc = (
        8.3634
        - 0.0566 / SG
        - (0.24244 + 2.2898 / SG + 0.11857 / SG**2) * 1e-3 * T
        + (1.4685 + 3.648 / SG + 0.47227 / SG**2) * 1e-7 * T**2
        - (0.42019 + 1.6977 / SG**2) * 1e-10 * T**3
    )
    return Tc / RANKINE_PER_KELVIN, ln_Pc.exp() * PSI


def kesler_lee(Tb: Tensor, SG: Tensor) -> Tensor:
    """The acentric factor of a petroleum fraction from its boiling point [K] and gravity.

    `lee_kesler` at the Kesler-Lee critical point. Tb = 365.555 and SG = 0.7365 give 0.30639.
    """
    Tc, Pc = kesler_lee_critical_point(Tb, SG)
    return lee_kesler(Tb / Tc, Pc, Kw=(Tb * RANKINE_PER_KELVIN) ** (1 / 3) / SG)


def ambrose_walton(Tbr: Tensor, Pc: Tensor) -> Tensor:
    """The acentric factor by Ambrose and Walton (1989), with Pc in Pa.

    It is the root of ln(1 atm / Pc) = f⁰ + ω·f¹ + ω²·f² at the normal boiling point.
    """
    tau = 1 - Tbr

    def evaluate_series(a: float, b: float, c: float, d: float) -> Tensor:
        return (a * tau + b * tau**1.5 + c * tau**2.5 + d * tau**5) / Tbr

    f0 = evaluate_series(-5.97616, 1.29874, -0.60394, -1.06841) + (Pc / ATMOSPHERE).log()
    f1 = evaluate_series(-5.03365, 1.11505, -5.41217, -7.46628)
    f2 = evaluate_series(-0.64771, 2.41539, -4.26979, 3.25259)
    return 2 * f0 / ((f1**2 - 4 * f0 * f2).sqrt() - f1)  # this form survives f² = 0 at Tbr 0.7


def edmister(Tbr: Tensor, Pc: Tensor) -> Tensor:
    """The acentric factor by Edmister (1958): ω = 3/7 · Tbr/(1 − Tbr) · log₁₀ Pc[atm] − 1."""
    return 3 / 7 * Tbr / (1 - Tbr) * (Pc / ATMOSPHERE).log() / math.log(10) - 1


def colebrook(Re: Tensor, rel_roughness: Tensor) -> Tensor:
    """The Darcy friction factor: 64/Re below Re 2040, and Colebrook (1939) above it.

    1/√f = −2 log₁₀(ε/3.7D + 2.51/(Re √f)), where rel_roughness is ε/D. Re = 1e5 and
    ε/D = 1e-4 give 0.0185139.
    """
    a, b = rel_roughness / 3.7, 2.51 / Re.clamp(min=CRITICAL_REYNOLDS)
    c = 2 / math.log(10)
    x = -c * (a + 7 * b).log()
    for _ in range(3):  # Newton's method on x = 1/√f reaches float64 precision in three steps
        inside = a + b * x
        x = x - (x + c * inside.log()) / (1 + c * b / inside)
    f = torch.where(Re < CRITICAL_REYNOLDS, 64 / Re, 1 / x**2)
    return f.where((Re > 0) & (rel_roughness >= 0), math.nan)


CORRELATIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function
    for function in (lee_kesler, kesler_lee, ambrose_walton, edmister, colebrook)
}
# The unit that each dimensional argument is converted to. All others are dimensionless.
ARGUMENT_UNITS = {"Tb": "K", "Tc": "K", "Pc": "Pa"}
