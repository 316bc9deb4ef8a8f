"""Runs docs/handover.md from top to bottom."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_docs import run_page

import hybridml
from hybridml.exporters.compilers import find_tool


def test_pipe_friction_reaches_a_spreadsheet_fortran_and_pyomo(cli, monkeypatch):
    pytest.importorskip("pyomo")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if missing := [name for name in ("soffice", "gfortran", "ipopt") if not find_tool(name)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    monkeypatch.syspath_prepend(Path.cwd())
    names, printed = run_page(cli, "handover")

    def predict_friction(reynolds, roughness):
        rows = pd.DataFrame({"Re": reynolds, "rel_roughness": roughness})
        return hybridml.load("outputs/pipes").predict(rows)["prediction"].to_numpy()

    assert "The correction beats the formula" in printed[0] and "LibreOffice on" in printed[1]
    assert float(printed[4]) == pytest.approx(predict_friction([1e5], 2e-3)[0], rel=1e-9)
    diameters = np.linspace(0.05, 0.5, 4501)
    speeds = 0.02 / (np.pi * diameters**2 / 4)
    f = predict_friction(speeds * diameters / 1e-6, 1.5e-4 / diameters)
    costs = 100 * diameters + 1.2 * f / diameters * 1000 * speeds**2 / 2 * 0.02
    assert names["main"].D.value == pytest.approx(diameters[costs.argmin()], abs=1e-4)
    assert names["main"].f() == pytest.approx(names["optimum"]["prediction"], rel=1e-9)
    assert names["optimum"]["in_domain"]
