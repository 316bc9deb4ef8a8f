"""Units in headers, and their conversion."""

import pandas as pd
import pytest

from hybridml.data.inputs import Inputs
from hybridml.errors import InputError
from hybridml.tables.headers import split_unit
from hybridml.tables.table import Table
from hybridml.tables.units import compute_conversion

# NIST Special Publication 811 (2008), appendix B.8, which gives seven digits.
NIST = [
    ("bbl", "m3", 1.589873e-1),
    ("gal", "L", 3.785412),
    ("gpm", "m³/s", 6.309020e-5),
    ("ft3/min", "m^3/s", 4.719474e-4),
    ("PSI", "Pa", 6.894757e3),
    ("psia", "kPa", 6.894757),
    ("psig", "barg", 6.894757e-2),
    ("atm", "Pa", 1.01325e5),
    ("Torr", "Pa", 1.333224e2),
    ("mm Hg", "Pa", 1.333224e2),
    ("inH2O", "Pa", 2.490889e2),
    ("kgf/cm2", "kPa", 9.80665e1),
    ("lb/ft3", "kg/m3", 1.601846e1),
    ("LB/HR", "kg/s", 1.259979e-4),
    ("lb/ft·h", "Pa·s", 4.133789e-4),
    ("cP", "Pa.s", 1e-3),
    ("cSt", "m2 s-1", 1e-6),
    ("Btu/h", "W", 2.930711e-1),
    ("Btu/lb °F", "J/kg K", 4.1868e3),
    ("Btu/(h·ft²·°F)", "W/m2K", 5.678263),
    ("Btu/hr-ft-F", "W/mK", 1.730735),
    ("kWh", "MJ", 3.6),
    ("hp", "W", 7.456999e2),
    ("rpm", "rad/s", 1.047198e-1),
    ("°", "rad", 1.745329e-2),
    ("°R", "K", 1 / 1.8),
    ("t/h", "kg/h", 1e3),
]
BY_DEFINITION = [
    ("bbl/d", "L/d", 158.9873),
    ("1/min", "rpm", 1),
    ("min⁻¹", "RPM", 1),
    ("Hz", "rpm", 60),
    ("kJ/kg K", "J/kg/K", 1e3),
    ("kJ/kgK", "J/(kg*°C)", 1e3),
    ("mol/L·min", "mol/L/s", 1 / 60),
    ("mmol/mol", "mol%", 0.1),
    ("wt%", "kg/kg", 0.01),
    ("%", "-", 0.01),
    ("M3/H", "L/h", 1e3),
    ("mPas", "cP", 1),
    ("MW", "mW", 1e9),
    ("Nm3/h", "Nm³/min", 1 / 60),
    ("bar(g)", "kPag", 100),
    ("nm3/h", "Nm3/h", 1),
    ("NM3/H", "kNm³/h", 1e-3),
    ("mg/nm3", "g/Nm3", 1e-3),
    ("nm3", "um3", 1e-9),
    ("ML/MIN", "L/min", 1e-3),
    ("ML/d", "m3/d", 1e3),
    ("MPa.s", "cP", 1),
    ("MG/L", "g/L", 1e-3),
    ("klb/h", "lb/h", 1e3),
    ("kNm", "N·m", 1e3),
]


@pytest.mark.parametrize(("source", "target", "factor"), NIST + BY_DEFINITION)
def test_factors(source, target, factor):
    assert compute_conversion(source, target) == pytest.approx((factor, 0), rel=1e-6)
    assert compute_conversion(target, source) == pytest.approx((1 / factor, 0), rel=1e-6)


@pytest.mark.parametrize(
    "pair",
    [
        "mol/mol kg/kg",
        "wt% vol%",
        "mt/h kg/h",
        "tons/h kg/h",
        "MT/h t/h",
        "barg bar",
        "Nm3/h m3/h",
        "nm3/h m3/h",
        "nm³ m3",
        "nl/min L/min",
        "km3/h m3/h",
        "Mm3/d m3/d",
        "Am3/h m3/h",
        "ML/H L/h",
        "Mlb/h klb/h",
        "mlb/hr lb/h",
        "Mgal/d gal/d",
        "MV V",
        "Mg/L g/L",
        "Hz rad/s",
        "m kg",
        "abs bar",
        "60/60 -",
        "9**9**9 m",
    ],
)
def test_units_that_do_not_convert(pair):
    assert compute_conversion(*pair.split()) is None


def read_input(trained, header, value, unit=None):
    inputs = Inputs([trained], [], {trained: unit or split_unit(trained)[1]}, [])
    table = Table(pd.DataFrame({header: [value]}))
    return inputs.read(table)[0][trained].item(), inputs.describe_conversions(table)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("T", 110 / 9), ("dT", 30), ("ΔT_lm", 30), ("Temp rise", 30), ("Width temp", 110 / 9)],
)
def test_a_difference_of_temperatures_has_no_offset(name, expected):
    assert read_input(f"{name} (°C)", f"{name} (℉)", 54)[0] == pytest.approx(expected)


def test_each_conversion_is_reported_with_its_factor():
    assert read_input("T (°C)", "T (K)", 300)[1] == [
        "'T (K)' is converted from K to °C: multiplied by 1, then -273.15 is added."
    ]
    assert read_input("L (mm)", "L (MM)", 3) == (3, [])
    with pytest.raises(InputError, match="'tons' is ambiguous"):
        read_input("F (kg/h)", "F (tons/h)", 1)


def test_brackets_need_not_hold_the_unit():
    assert read_input("P (abs)", "P (abs)", 2, "bar") == (2, [])
    assert read_input("P (abs)", "P (abs) (kPa)", 200, "bar")[0] == pytest.approx(2)


def test_a_last_letter_is_a_temperature_only_if_the_name_is():
    for header in ("T_C", "Tb_C", "T_in_F", "temp_C", "Inlet temperature, C", "T/C", "dT_F"):
        assert split_unit(header)[1] == header[-1]
    for header in ("x_C", "wt_F", "Total_C", "flow_F", "H/C", "Pump F", "x_R"):
        assert split_unit(header) == (header, None)
    assert split_unit("Pc_bar") == ("Pc", "bar")
