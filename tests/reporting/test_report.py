import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_curved_table, read_metrics
from scipy import stats

import hybridml
from hybridml.evaluation.verdict import bootstrap_gain
from hybridml.reporting.recommendation import build_recommendation
from hybridml.reporting.terminal import format_number

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<script>document.title='ran'</script><b id=injected>$\\x$"
# Appended to a copy of the page, without its policy, to count the images that really decoded.
PROBE = """<script>onload = () => document.body.append(
  'decoded ' + [...document.images].filter(i => i.naturalWidth).length
  + ' of ' + document.images.length
  + (document.getElementById('injected') ? ' and markup ran' : ' and all is text'))</script>"""
TYPING = """<script nonce="test">
const typed = ROWS.map(row => {
  document.querySelectorAll('input, select').forEach((field, k) => {
    field.value = row[k];
    field.dispatchEvent(new Event('input', {bubbles: true}));
  });
  return [...document.querySelectorAll('output')].map(output => Number(output.dataset.value));
});
document.body.insertAdjacentHTML('beforeend', `<pre id="typed">${JSON.stringify(typed)}</pre>`);
</script>"""


def assert_opens_offline_with_text_as_text(page, images):
    html = Path(page).read_text(encoding="utf-8")
    assert "<script" not in html and not re.search(r'(src|href)="(?!data:|\./)', html)
    dom = dump_dom(re.sub("<meta http-equiv.*", "", html) + PROBE)
    assert f"decoded {images} of {images} and all is text" in dom


def dump_dom(html):
    if BROWSER is None:
        pytest.skip("no Chromium on PATH")
    Path("probe.html").write_text(html, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags.split(), Path("probe.html").resolve().as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_a_runs_page(cli, on_curved):
    frame = make_curved_table().rename(columns={"b": MARKUP})
    frame.assign(name=[f"{MARKUP}{i}" for i in range(120)], lot=np.arange(120) // 3).to_csv(
        "runs.csv", index=False
    )
    assert cli("train", *on_curved, "data.group=lot", "steps=300", "out=run").code == 0
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert f"average error is {read_metrics('run')['hybrid']['mae']:.4g}" in page
    assert "the gain is beyond chance" in page and "bootstrap by group" in page
    listed_count = page[page.index("<h2>By group") :].count("<tr><td>")
    assert listed_count == len(read_metrics("run")["intervals"]["by_group"]) > 3

    Path("run/report.html").unlink()
    assert cli("report", "run=run").code == 0
    assert Path("run/report.html").read_text(encoding="utf-8") == page
    # Parity, two of errors, two of corrections, significance, two of attention and two curves.
    assert_opens_offline_with_text_as_text("run/report.html", images=10)


def test_the_calculator_gives_what_predict_gives(cli):
    kinds = ["plain", f"</script>{MARKUP}"]
    frame = make_curved_table().rename(columns={"b": f"</script>{MARKUP} (bar)", "y": "y (MPa)"})
    frame.assign(kind=kinds * 60).to_csv("runs.csv", index=False)
    table = ["data=table", "data.path=runs.csv", "data.target=y", "data.mechanism='u=2*a;u+5'"]
    assert cli("train", *table, "model=gp", "out=run").code == 0
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.count("<script") == 1 and '<pre class="formula">u=2*a\nu+5</pre>' in page
    error = format_number(read_metrics("run")["hybrid"]["mae"])
    assert page.index("Use this model") < page.index(f"error is {error} MPa") < page.index("<table")
    assert "average error (MPa)" in page and "formula, out of fold" in page
    images = [base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)"', page)]
    assert sum("MPa" in image for image in images) == len(images) - 1  # all but the significance

    # The page's own policy stays, and allows one more script, which enters the rows.
    rows = [[2.2, 1.4, 0], [1.1, 2.9, 1], [3.6, 2, 1], [9, -4, 0], [2, "", 0]]
    typing = TYPING.replace("ROWS", json.dumps(rows))
    dom = dump_dom(page.replace("script-src", "script-src 'nonce-test'") + typing)
    actual = np.array(json.loads(re.search(r'<pre id="typed">(\[.*?)</pre>', dom)[1]), float)
    cases = pd.DataFrame(rows, columns=[*frame.columns[:2], "kind"]).replace("", np.nan)
    cases["kind"] = [sorted(kinds)[code] for code in cases["kind"]]
    expected = hybridml.load("run").predict(cases.infer_objects())
    columns = ["prediction", "lower", "upper", "mechanism", "in_domain"]
    # The calculator's Gaussian process is refitted on centres that are not training rows.
    np.testing.assert_allclose(actual, expected[columns].astype(float), rtol=1e-3)
    assert "These inputs have no answer</output>" in dom and 'id="injected"' not in dom


def test_the_curves_recover_each_inputs_own_effect_from_correlated_rows(cli, on_curved):
    frame = make_curved_table(300)
    frame["b"] = 0.7 * frame["a"] + 0.3 * frame["b"]
    frame["y"] = 2 * frame["a"] + 5 + np.sin(2 * frame["a"]) + 0.5 * frame["b"]
    frame.to_csv("runs.csv", index=False)
    assert cli("train", *on_curved, "model=gp", "out=run").code == 0
    effects = json.loads(Path("run/findings.json").read_text())["effects"]
    for name, truth in {"a": lambda x: np.sin(2 * x), "b": lambda x: 0.5 * x}.items():
        x, effect = np.array(effects[name]["x"]), np.array(effects[name]["effect"])
        assert np.ptp(effect - truth(x)) < 0.05
        assert max(effects[name]["lower"]) < 0 < min(effects[name]["upper"])


def make_recommendation(verdict, gain_interval, borne_out=True, mae=3.0, baseline_mae=4.0):
    intervals = {"borne_out": borne_out, "coverage": 0.9, "level": 0.9, "side": "both"}
    metrics = {
        "verdict": {"rival": "the formula", "refit_is_enough": False} | verdict,
        "learns": True,
        "refitted_formula": "the formula times 1.2",
        "targets": {"y": {"intervals": intervals, "limit": None}},
    }
    errors = {"hybrid": mae, "baseline": baseline_mae}
    target = {"name": "y", "unit": "kN", "rows": 50, "mae": errors, "over_time": None}
    return build_recommendation(
        metrics, {"kind": "test", "gain_interval": gain_interval, "targets": [target]}
    )


@pytest.mark.parametrize(
    ("verdict", "gain_interval", "borne_out", "advice"),
    [
        ({"better": True}, [1, 2], True, "Use this model, for"),
        ({"better": True}, [1, 2], False, "Use this model's predictions, but not"),
        ({"better": True}, [-1, 2], True, "Gather more rows"),
        ({"better": True}, None, True, "Gather more rows"),
        ({"better": True}, [-2, -1], True, "Do not use this model yet"),
        ({"better": True, "refit_is_enough": True}, [1, 2], True, "Use the formula times 1.2"),
        ({"better": False}, [1, 2], True, "Use the formula alone"),
        ({"better": None}, [1, 2], True, "Do not rely"),
    ],
)
def test_the_recommendation(verdict, gain_interval, borne_out, advice):
    recommendation = make_recommendation(verdict, gain_interval, borne_out)
    assert recommendation.advice.startswith(advice)
    assert recommendation.is_confirmed == (advice == "Use this model, for")
    assert "3 kN, against 4 kN for the formula: 25% lower" in recommendation.reasons[0]


@pytest.mark.parametrize(("mae", "expected"), [(1.9999, False), (1.99, False), (1.96, True)])
def test_a_significant_but_negligible_test_gain_is_not_recommended(mae, expected):
    gain_interval = [0.9 * (2 - mae), 1.1 * (2 - mae)]
    recommendation = make_recommendation({"better": True}, gain_interval, mae=mae, baseline_mae=2.0)
    assert recommendation.is_confirmed == expected


def test_a_sweeps_page(cli, on_curved):
    sweep = ["-m", "model=gp", "hydra/launcher=basic", "members=2,3", f'data.sort_by=a,"{MARKUP}"']
    assert cli("train", *on_curved, *sweep, "out=sweep").code == 1
    Path("sweep/report.html").unlink()
    assert cli("report", "run=sweep").code == 0
    assert_opens_offline_with_text_as_text("sweep/report.html", images=1)


def test_the_bootstrap_is_near_the_t_interval_and_counts_a_group_once():
    gains = np.random.default_rng(0).normal(0.3, 1, 100)
    expected = pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval(), abs=0.025)
    assert bootstrap_gain(gains, np.arange(100)) == expected
    assert bootstrap_gain(gains.repeat(9), np.arange(100).repeat(9)) == expected
    assert bootstrap_gain(gains, np.arange(100) % 2) is None
