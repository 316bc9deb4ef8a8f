"""Runs the manual's examples."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

from hybridml.config.presets import make_settings

BLOCK = re.compile(
    r"(?:^`(?P<file>\S+)`:\n\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```", re.M | re.S
)


# tests/exporters/test_manual.py runs handover.md, which needs other programs.
# tests/cli/test_daily_job.py runs daily_job.md, which needs two exports.
RECIPES = ["tutorial", "constants", "steady_state", "soft_sensors", "unknown_terms", "balances"]
RECIPES += ["decisions"]


def run_page(cli, page):
    """The page's Python variables, and the output of each command."""
    blocks = list(BLOCK.finditer((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")))
    assert len(blocks) >= 2
    namespace, outputs = {}, []
    for block in blocks:
        if block["file"]:
            Path(block["file"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block["file"]).write_text(block["code"])
        elif block["language"] == "python":
            exec(block["code"], namespace)
        elif block["language"] != "text":
            for words in map(shlex.split, block["code"].replace("\\\n", "").splitlines()):
                if words[0] == "hybridml":
                    code, out, err = vars(cli(*words[1:])).values()
                else:
                    process = subprocess.run(words, capture_output=True, text=True, check=False)
                    code, out, err = process.returncode, process.stdout, process.stderr
                assert (code, err) == (0, "")
                outputs.append(out)
    return namespace, outputs


@pytest.mark.parametrize("page", [*RECIPES, "python", "models", "sweeps"])
def test_a_pages_blocks_run(cli, page):
    run_page(cli, page)


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_the_compiled_tracker_gives_the_forecast_of_the_stream(cli):
    namespace, outputs = run_page(cli, "tracking")
    expected = [namespace["output"][f"X_{name}"] for name in ("prediction", "lower", "upper")]
    assert [*map(float, outputs[-1].split())] == pytest.approx(expected, rel=1e-9)


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    for key, value in make_settings({"data.target": "y"}).model_dump(exclude={"model"}).items():
        names = set(value) - {"name", "kind"} if isinstance(value, dict) else {key}
        assert [name for name in names if not re.search(rf"[`.]{name}`", text)] == []


def test_links_and_anchors_exist():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, page.name
