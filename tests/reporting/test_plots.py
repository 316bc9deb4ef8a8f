"""Each plot renders a valid, reproducible SVG that depends on its data."""

import base64
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from hybridml.reporting import plots, time_plots
from hybridml.reporting.term_plots import plot_learned_term


def make_points(x):
    return {"truth": x, "baseline": 1.1 * x, "prediction": 0.9 * x, "error": -0.1 * x}


def make_time_series(x, dated):
    return {"dated": dated, "points": {"time": x, "bias": np.sin(x), **make_points(x)}}


def make_term_curve(x, logarithmic):
    names = {"fixed": "", "argument": "T", "term": "k", "logarithmic": logarithmic}
    lines = {"x": x, "members": [x, 2 * x], "mechanism": x, "range": x[[1, -2]]}
    return names | lines | {"data": {"x": x, "y": -x}}


WIDE, NARROW, BLANK = np.geomspace(1e-3, 1e6, 20), np.linspace(-4e-5, 2e-5, 7), np.full(3, np.nan)
CASES = {
    plots.plot_parity: [
        (make_points(WIDE), "y", "", True),
        (make_points(NARROW), "z", " (K)", False),
    ],
    plots.plot_errors: [
        (make_points(x), "a", x, x is WIDE, "", True) for x in (WIDE, NARROW, BLANK)
    ],
    plots.plot_effect: [
        (dict.fromkeys(["x", "effect", "lower", "upper"], x), "a", x is WIDE, "b")
        for x in (WIDE, NARROW)
    ],
    plots.plot_training_curve: [
        ([{"step": 5, "k": top}, {"step": 9, "k": 1}], "k", "loss") for top in (2, 90)
    ],
    plots.plot_significance: [({"a": 70, "b": 20, "c": 10},), ({"z": 100},)],
    plots.plot_attention: [
        (np.linspace(low, 2 * low, 2 * n).reshape(n, 2), list("abc"), "block")
        for n, low in ((3, 0.3), (20, 0.01))
    ],
    plots.plot_heat_map: [(pd.DataFrame(np.eye(n)),) for n in (1, 3)],
    time_plots.plot_trend: [
        (make_time_series(np.linspace(1e9, 2e9, 9), dated), "y") for dated in (0, 1)
    ],
    time_plots.plot_flagged_fractions: [
        ({"dated": 0, "points": {"time": WIDE, key: WIDE}},) for key in ("missed", "")
    ],
    plot_learned_term: [(make_term_curve(x, x is WIDE),) for x in (WIDE, NARROW)],
}


@pytest.mark.parametrize("plot", CASES, ids=lambda plot: plot.__name__)
def test_a_plot_is_a_reproducible_svg_of_its_data(plot):
    sources = [plot(*arguments) for arguments in CASES[plot]]
    assert len(set(sources)) == len(sources)
    assert plot(*CASES[plot][0]) == sources[0]
    for source in sources:
        assert ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).tag.endswith(
            "svg"
        )
