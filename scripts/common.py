"""Shared by the studies and benchmarks: the panel's tasks, cached jobs, and Markdown tables."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

from hybridml.config.presets import make_settings
from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.data.loading import load_table
from hybridml.estimation.fit import create_dataset

ROOT = Path(__file__).resolve().parents[1]
OUTPUTS = ROOT / "outputs"
# The directory with tasks.json, panel/ and originals/; see docs/results.md.
BENCHMARK_DATA = Path(os.environ.get("HYBRIDML_BENCHMARKS", ROOT.parent / "shared" / "data"))
if (BENCHMARK_DATA / "originals").is_dir():
    os.environ.setdefault("HYBRIDML_DATA", str(BENCHMARK_DATA / "originals"))

Overrides = dict[str, Any]


def load_panel_tasks() -> dict[str, Overrides]:
    """Each benchmark task's settings, with its fixed test rows."""
    index = BENCHMARK_DATA / "tasks.json"
    if not index.is_file():
        raise SystemExit(f"{index} is missing: set HYBRIDML_BENCHMARKS to the benchmark data")
    return {
        name: {
            "data.path": str(BENCHMARK_DATA / "panel" / task.pop("file")),
            "split.column": "split",
            **{f"data.{key}": value for key, value in task.items()},
        }
        for name, task in json.loads(index.read_text()).items()
    }


def load_split(overrides: Overrides) -> tuple[Dataset, Dataset, Settings]:
    """The training rows, the test rows, and the settings."""
    settings = make_settings(overrides, allow_unused=True)
    table = load_table(settings.data)
    dataset, _ = create_dataset(table, settings, settings.data.target[0])
    return *dataset.split_rows(*dataset.plan.tests), settings


def run_jobs(function: Callable[[Overrides], Any], jobs: Iterable[Overrides]) -> list[Any]:
    """Run jobs on all cores. Results are cached by effective settings, so a study can resume."""
    return joblib.Parallel(-1, batch_size=1)(
        joblib.delayed(_run_cached)(function, job) for job in jobs
    )


def _run_cached(function: Callable[[Overrides], Any], job: Overrides) -> Any:
    key = joblib.hash(
        json.dumps(make_settings(job, allow_unused=True).get_effective_values(), sort_keys=True)
    )
    path = OUTPUTS / "cache" / function.__name__ / key
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        joblib.dump(function(job), temporary_path)
        temporary_path.replace(path)
    return joblib.load(path)


def publish_table(name: str, table: pd.DataFrame) -> None:
    """Print a table, and write it under outputs/ as CSV and Markdown."""
    path = OUTPUTS / name
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path.with_suffix(".csv"), index=False)
    cells = table.map(
        lambda x: "" if pd.isna(x) else f"{x:.3g}" if isinstance(x, float) else str(x)
    )
    rows = [list(table.columns), ["---"] * table.shape[1], *cells.to_numpy().tolist()]
    markdown = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
    path.with_suffix(".md").write_text(markdown, encoding="utf-8")
    print(f"\n{name}\n\n{markdown}", flush=True)
