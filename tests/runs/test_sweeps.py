import importlib.util
import json
import math
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_curved_table

from hybridml.reporting.records import read_record
from hybridml.runs.composer import Composer
from hybridml.runs.directories import lock_output_directory
from hybridml.runs.launching import _has_parent_exited
from hybridml.runs.search import OptunaSearch
from hybridml.runs.sweep import SweepPlan, _generate_batches

GRID = ["-m", "steps=30", "members=2", "w=4,9", "N=1,2"]
IN_PROCESS = "hydra/launcher=basic"


def start_training(*arguments, **options):
    command = [sys.executable, "-m", "hybridml.train", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.fixture(scope="module")
def local_sweep(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep") / "out"
    stdout, stderr = start_training(*GRID, f"out={out}").communicate()
    assert stderr == ""
    return out, stdout


def test_a_sweep_prints_one_table_ranked_by_validation(local_sweep):
    out, stdout = local_sweep
    table = pd.read_csv(out / "results.csv")
    assert (
        table["rank"].tolist() == [1, 2, 3, 4] and table["validation_mae"].is_monotonic_increasing
    )
    assert set(zip(table["w"], table["N"], strict=True)) == {(4, 1), (4, 2), (9, 1), (9, 2)}
    assert stdout.count("validation MAE") == 1 and stdout.count("finished") == 4
    assert [path.name for path in out.parent.iterdir()] == ["out"]


def test_submitit_gives_the_same_table(local_sweep):
    pytest.importorskip("submitit")
    start_training(*GRID, "out=out", "hydra/launcher=submitit_local").communicate()
    assert Path("out/results.csv").read_text() == (local_sweep[0] / "results.csv").read_text()


def test_ray_on_loopback_gives_the_same_table(local_sweep, tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("the ray extra is not installed")
    # Without this file in its home, Ray asks the cloud metadata services where it runs, even with
    # usage statistics off. The dead proxy keeps any other web request on this machine.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's own 15, other tests starve its workers
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback on every system
        **dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9"),
        "no_proxy": "127.0.0.1,localhost",
    }
    launcher = [
        "hydra/launcher=ray",
        "hydra.launcher.ray.init.address=local",
        "+hydra.launcher.ray.init._node_ip_address=127.0.0.1",
        "+hydra.launcher.ray.init.include_dashboard=false",
    ]
    start_training(*GRID, "out=out", *launcher, env=environment).communicate()
    assert Path("out/results.csv").read_text() == (local_sweep[0] / "results.csv").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_sweep_resumes_to_the_same_table(cli, local_sweep, signal_number):
    def get_finished_mtimes():
        records = Path().glob("out/*/job.json")
        return {
            p: p.stat().st_mtime_ns
            for p in records
            if json.loads(p.read_text())["status"] == "finished"
        }

    # A shell's background job ignores SIGINT, and children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    sweep = start_training(*GRID, "out=out", start_new_session=True, preexec_fn=restore_sigint)
    while not get_finished_mtimes():
        assert sweep.poll() is None
        time.sleep(0.02)
    os.kill(sweep.pid, signal_number) if signal_number == signal.SIGKILL else os.killpg(
        sweep.pid, signal_number
    )
    sweep.communicate(timeout=60)  # returns once the workers, which share its pipes, are gone too
    initial_mtimes = get_finished_mtimes()
    assert sweep.returncode != 0 and len(initial_mtimes) < 4

    assert cli("train", *GRID, "out=out", IN_PROCESS).code == 0
    assert initial_mtimes.items() <= get_finished_mtimes().items()
    assert Path("out/results.csv").read_text() == (local_sweep[0] / "results.csv").read_text()


def test_failures_are_listed_and_ignored_keys_train_once(cli, on_curved):
    arguments = [
        "-m",
        *on_curved,
        "model=gp,nope,rpcate",
        "w=4,9",
        "steps=5",
        "data.sort_by=a,c",
        IN_PROCESS,
    ]
    outcome = cli("train", *arguments, "out=out")
    table = pd.read_csv("out/results.csv")
    assert (
        outcome.code == 1 and "unknown model 'nope'" in outcome.out and "sort_by=c" in outcome.out
    )
    assert table.loc[table["status"] == "finished", "model"].sort_values().tolist() == [
        "gp",
        "rpcate",
        "rpcate",
    ]
    assert table["rank"].dropna().tolist() == [1, 2, 3]


def test_a_crashed_worker_fails_only_its_job(on_curved):
    Path("fatal.py").write_text("import os\ndef crash(a):\n    os._exit(9)\n")
    sweep = start_training("-m", *on_curved, "model=gp", "data.mechanism=fatal:crash,a", "out=out")
    assert "Failed: data.mechanism=fatal:crash" in sweep.communicate()[0] and sweep.returncode == 1
    assert pd.read_csv("out/results.csv")["status"].tolist() == ["finished", "failed"]


def test_two_launches_never_share_a_directory():
    with lock_output_directory(None) as first, lock_output_directory(None) as second:
        assert first != second
        assert "another launch" in start_training(*GRID, f"out={first}").communicate()[1]


def test_a_sweep_and_a_run_do_not_overwrite_each_other(cli, on_curved):
    train = ["train", *on_curved, "model=gp"]
    assert cli(*train, "out=run").code == cli(*train, "-m", IN_PROCESS, "out=sweep").code == 0
    assert cli(*train, "-m", "out=run").refused("single run")
    assert cli(*train, "out=sweep").refused("holds a sweep")


def test_a_ray_cluster_receives_no_store_size(cli, on_curved, monkeypatch):
    """Ray refuses object_store_memory for a running cluster, and Hydra's launcher adds one."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("the ray extra is not installed")
    import ray

    calls = []

    def init(**arguments):
        calls.append(arguments)
        raise ConnectionError("no cluster")

    monkeypatch.setattr(ray, "init", init)
    launcher = ["hydra/launcher=ray", "hydra.launcher.ray.init.address=127.0.0.1:6379"]
    assert "no cluster" in cli("train", "-m", *on_curved, *launcher).out
    assert calls[0] == {"address": "127.0.0.1:6379", "object_store_memory": None}


def test_a_worker_detects_its_parents_exit_through_the_process_handle(monkeypatch):
    handle, write_end = os.pipe()
    parent = multiprocessing.process._ParentProcess("sweep", os.getppid(), handle)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: parent)
    assert not _has_parent_exited()
    os.close(write_end)
    assert _has_parent_exited()


def test_overwrite_trains_a_sweep_again_and_preserves_user_files(cli, on_curved):
    sweep = ["train", "-m", *on_curved, "model=gp", IN_PROCESS, "hydra.sweep.dir=out"]
    assert cli(*sweep).code == 0
    (metrics,) = Path().glob("out/*/metrics.json")
    metrics.with_name("model").joinpath("notes.txt").write_text("custom")
    first = metrics.stat().st_mtime_ns
    assert cli(*sweep).code == 0 and metrics.stat().st_mtime_ns == first

    results = pd.read_csv("out/results.csv")
    for edit in ({"remark": "best"}, {"status": "checked in the lab"}):
        results.assign(**edit).to_csv("out/results.csv", index=False)
        assert cli(*sweep).refused("was edited") and cli("report", "run=out").refused("was edited")
    assert cli(*sweep, "overwrite=true").code == 0 and metrics.stat().st_mtime_ns > first
    assert metrics.with_name("model").joinpath("notes.txt").read_text() == "custom"


@pytest.mark.parametrize("name", ["results.csv", "report.html", "sweep.json"])
def test_a_sweep_never_replaces_a_file_that_it_did_not_write(cli, on_curved, name):
    Path(name).write_text("custom")
    assert cli("train", "-m", *on_curved, "out=.", "overwrite=true").refused(name)
    assert Path(name).read_text() == "custom"


def test_only_jobs_on_the_same_rows_and_folds_are_ranked_together(cli, on_curved):
    frame = make_curved_table(60).assign(lot=[i // 3 for i in range(60)], c=lambda f: f["b"] ** 2)
    frame.loc[:5, "c"] = None
    frame.to_csv("runs.csv", index=False)
    swept = ["data.features=[a],[a,b],[a,c]", "data.group=null,lot"]
    assert cli("train", "-m", *on_curved, "model=gp", *swept, IN_PROCESS, "out=out").code == 0
    table = pd.read_csv("out/results.csv")
    assert table["data.features"].tolist() == ["[a,b]", "[a]"] * 2 + ["[a,c]"] * 2
    assert table["rank"].tolist() == [1, 2, 1, 2, 1, 1]


def test_an_experiment_defines_a_sweep_and_each_job_can_be_repeated(cli, on_curved):
    Path("custom/experiment").mkdir(parents=True)
    Path("custom/experiment/grid.yaml").write_text(
        "# @package _global_\n"
        "defaults: [{override /model: gp}, {override /hydra/launcher: basic}]\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {model.smoothness: '1,3', members: '2,3'}}}\n"
    )
    arguments = ["--config-dir", "custom", *on_curved, "experiment=grid", "members=2", "w=4"]
    launcher = Composer(directory=Path("custom")).compose(["experiment=grid"]).hydra.launcher
    assert launcher["_target_"].endswith("BasicLauncher")
    assert cli("train", *arguments, "out=out").code == 0
    table = pd.read_csv("out/results.csv")
    assert sorted(table["model.smoothness"]) == [1, 3] and set(table["members"]) == {2}
    command = read_record(Path("out", table["folder"][0]))["command"]
    assert "w=4" not in command and cli(*shlex.split(command)[1:], "out=again").code == 0
    assert pd.read_csv("again/results.csv")["folder"].tolist() == [table["folder"][0]]


def test_the_shipped_experiment_plans_its_grid():
    plan = SweepPlan(Composer(), [])
    (grid,) = _generate_batches(plan, ["experiment=rpcate_grid"], ["experiment=rpcate_grid"])
    assert len(grid) == 10 and grid[-1] == ("w=25", "N=5", "experiment=rpcate_grid")


def test_a_search_is_ranked_in_the_same_table_and_resumes(cli, on_curved):
    pytest.importorskip("optuna")
    search = ["train", "-m", *on_curved, "model=gp", IN_PROCESS, "out=out", "hydra/sweeper=optuna"]
    search += ["model.iterations=int(interval(1,30))", "hydra.sweeper.n_startup_trials=2"]
    assert cli(*search, "hydra.sweeper.n_trials=3").code == 0
    first = {path: path.stat().st_mtime_ns for path in Path().glob("out/*/job.json")}
    assert cli(*search, "hydra.sweeper.n_trials=4").code == 0
    table = pd.read_csv("out/results.csv")
    assert {path.parent.name for path in first} < set(table["folder"])
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in first.items())
    assert table["validation_mae"].is_monotonic_increasing and Path("out/report.html").exists()


def test_a_search_converges_to_the_minimum_and_avoids_failures():
    pytest.importorskip("optuna")

    def get_score(overrides):
        kind, lr = (override.partition("=")[2] for override in overrides)
        return None if kind == "broken" else abs(math.log10(float(lr)) + 3)

    search = OptunaSearch(n_trials=60, n_jobs=2, n_startup_trials=10, seed=0)
    space = ["kind=fine,broken", "lr=tag(log,interval(1e-8,1))"]
    last_scores = [
        get_score(trial) for batch in search.propose_batches(space, get_score) for trial in batch
    ][-20:]
    assert (
        sum(distance is not None and distance < 0.5 for distance in last_scores) >= 5
    )  # 1.25 by chance
