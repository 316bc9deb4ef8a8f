"""Runs the commands of docs/daily_job.md on a simulated log with two shutdowns."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from hybridml.data.plant.example import simulate_plant

PAGE = (ROOT / "docs" / "daily_job.md").read_text(encoding="utf-8")


def write_exports():
    """Returns the latest rows, with the lab's values and the mask of the stopped rows."""
    rng, plant = np.random.default_rng(0), simulate_plant()
    is_stopped = plant.index.isin([*range(2_000, 2_400), *range(3_900, 4_000)])
    plant.loc[is_stopped, "feed"] = rng.uniform(0, 0.3, is_stopped.sum()).round(3)
    plant.loc[is_stopped, "top_temperature"] -= 30
    plant.loc[is_stopped, "impurity"] *= 4
    plant = plant.rename(columns={"feed": "feed (t/h)"})
    for rows, names in (
        (plant[:3_500], ("historian.csv", "lab.csv")),
        (plant[3_400:], ("latest.csv", "latest_lab.csv")),
    ):
        rows.drop(columns="impurity").to_csv(names[0], index=False)
        samples = rows.dropna(subset="impurity")
        offsets = pd.to_timedelta(rng.integers(0, 9, len(samples)), "min")
        sampled = pd.to_datetime(samples["time"]) + offsets
        lab = pd.DataFrame({"sampled": sampled, "reported": sampled + pd.Timedelta("100min")})
        lab.join(samples["impurity"]).to_csv(names[1], index=False)
    return plant[3_400:].reset_index(drop=True), is_stopped[3_400:]


def format_events():
    """The lines of events.txt, in the order in which rows and results arrive."""
    rows, lab = pd.read_csv("latest.csv"), pd.read_csv("latest_lab.csv")
    for frame, column in ((rows, "time"), (lab, "sampled"), (lab, "reported")):
        frame[column] = (pd.to_datetime(frame[column]) - pd.Timestamp(0)).dt.total_seconds()
    events = [(row[1], "lab", *row) for row in lab.to_numpy().tolist()]
    events += [(row[0], "row", *row) for row in rows.to_numpy().tolist()]
    return [" ".join(map(str, event[1:])) + "\n" for event in sorted(events)]


def test_the_recipe_runs_from_two_raw_files(cli):
    latest, is_stopped = write_exports()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S)
    samples = [code for language, code in blocks if language == "text"]
    for sample, name in zip(samples, ("historian.csv", "lab.csv"), strict=True):
        assert Path(name).read_text().startswith(sample.splitlines()[0])
    outputs = []
    for language, code in blocks:
        if language == "sh" and code.startswith("hybridml"):
            outcome = cli(*shlex.split(code.replace("\\\n", ""))[1:])
            assert (outcome.code, outcome.err) == (0, "")
            outputs.append(outcome.out)
        elif language == "yaml":
            assert code.rstrip() in Path("impurity.yaml").read_text(encoding="utf-8")

    assert "lag(feed (t/h), 6)" in " ".join(outputs[1].split())
    assert outputs[-2].endswith("Nothing here calls for retraining.\n")
    result = pd.read_csv("predicted.csv")
    assert result["prediction"].isna().tolist() == is_stopped.tolist()
    errors = (result["prediction"] - latest["impurity"]).abs()
    assert errors.mean() < 0.3 * latest["impurity"][~is_stopped].std()

    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    (_, program), (_, commands) = blocks[-2:]
    Path("main.c").write_text(program)
    build, run = commands.splitlines()
    subprocess.run(build, shell=True, check=True)
    events, lines = format_events(), []
    for part in (events[:300], events[300:]):  # with a restart between them
        Path("events.txt").write_text("".join(part))
        lines += subprocess.check_output(run, shell=True, text=True).splitlines()
    actual = np.loadtxt(lines)
    np.testing.assert_allclose(actual[:, :3], result[["prediction", "lower", "upper"]], rtol=1e-9)
    assert (actual[:, 3] > 0).tolist() == result["note"].notna().tolist()
