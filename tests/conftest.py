import gc
import re
import shutil
import sys
from contextlib import chdir
from dataclasses import dataclass

import pytest
import torch
from helpers import BENCHMARKS, make_curved_table
from hypothesis import settings

from hybridml.__main__ import main
from hybridml.cli import train

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
ON_CURVED = ("data=table", "data.path=runs.csv", "data.target=y", "data.mechanism=2*a+5")
# These take 5 to 50 s each, or as much together.
SLOW_TESTS = re.compile(
    r"""test_(install|manual|equation|onnx_file|monotonic)\.py
    | test_(submitit|ray_|an_interrupted_sweep|a_crashed_worker|mlflow|scikit_learns_checks)
    | test_(whatever_init_writes|a_blend_with_pairs|pipelines_searches|the_checks_pass_on)
    | test_(a_search_is_ranked|only_jobs_on_the_same|overwrite_trains_a_sweep|an_experiment_def)
    | test_(the_exported_rates_give|the_commands_train_report|an_implicit_equation_keeps_its)
    | test_(export_replaces_only|a_copy_keeps_a_constraint|a_long_oscillation|a_constraint_holds)
    | test_(dinn_works_with_no_mechanism|concrete_trains_from|short_wide_tables)
    | test_(the_whole_prediction_is_monotonic_everywhere\[auto|unrolled_newton.*xlsx)
    | test_compiled_code_predicts_what_torch_does.*-17\]
    | test_every_panel_table_trains\[(?!pipe)
    | test_no_model_reads_a_later_input.*\[equation
    | test_an_export_gives_what_predict_gives\[(serial|mlp|smooth)-\.xlsx
    | test_an_exported_stream_equals_predict\[(?!state_filter)
    | test_(balances_with_a_category_and|the_band_holds_at_the_end)
    | test_exports_to_onnx.*\[(?!gp)
    | contract\.py.*\bequation\b
    | test_one_sentinel_cell.*\[.*(learn|implicit)""",
    re.VERBOSE,
)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def refused(self, cause):
        """Whether this was one line on stderr that names the cause, and a failing status."""
        return self.code != 0 and self.err.count("\n") == 1 and cause in self.err


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYBRIDML_DATA", str(BENCHMARKS / "originals"))


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs `hybridml ...` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybridml", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def on_curved(tmp_path):
    """The overrides that train on a small CSV in the test's directory."""
    make_curved_table().to_csv(tmp_path / "runs.csv", index=False)
    return list(ON_CURVED)


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("first")):
        make_curved_table().to_csv("runs.csv", index=False)
        train.main([*ON_CURVED, "model=gp", "out=run"])
    return directory


@pytest.fixture
def trained(first_run, tmp_path):
    """A copy of a finished run in run/, and the command that made it."""
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    return ["train", *ON_CURVED, "model=gp", "out=run"]


def pytest_collection_finish():
    gc.freeze()  # later collections need not traverse the imported libraries


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_TESTS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
