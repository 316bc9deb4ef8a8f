"""Time and peak memory of each interface that users call. Each figure is a process on one core.

    python scripts/bench_interfaces.py [startup interfaces features decisions join exports]
    python scripts/bench_interfaces.py scaling million memory

The first six run by default. The tables are synthetic, and nothing was tuned on them.
Linux only: it reads /proc.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from itertools import product
from pathlib import Path

import pandas as pd
import yaml
from common import publish_table
from feature_cases import CASE_FACTORIES, make_static_table

from hybridml.config.presets import list_choices, make_settings
from hybridml.exporters.formats import SUFFIXES
from hybridml.learners.base import make_learner

TRAIN = ["train", "data=table", "data.target=y", "data.mechanism=2*x0"]
ISO_DATES, DAY_FIRST_DATES = "%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S"
# Every measured process ends by printing its `measurements` and its peak memory.
PRELUDE = """
import atexit, json, sys, time
measurements = {}
def read_memory(key):
    return int(open('/proc/self/status').read().split(key)[1].split()[0]) / 1024
def record_time(name, function, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter(); function(); times.append(time.perf_counter() - start)
    measurements[name] = sorted(times)[len(times) // 2]
atexit.register(lambda: print(json.dumps(measurements | {'MB': read_memory('VmHWM:')})))
"""
COMMAND = "from hybridml.__main__ import main; main()"
ARRAYS = """
import pandas as pd
frame = pd.read_parquet('table.parquet'); X, y = frame.drop(columns='y'), frame['y']
"""
ESTIMATOR = f"""{ARRAYS}
from hybridml import HybridRegressor
model = HybridRegressor(mechanism='2*x0', **json.loads(sys.argv[1]))
HybridRegressor(**json.loads(sys.argv[1])).fit(X[:30], y[:30])  # loads the libraries and kernels
record_time('fit', lambda: model.fit(X, y))
record_time('predict', lambda: model.predict(X), 3)
"""
LOADED = f"""{ARRAYS}
import hybridml
model = hybridml.load('run')
record_time('predict', lambda: model.predict(X), 5)
"""
ONNX = f"""{ARRAYS}
import onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession('model.onnx', options)
columns = {{node.name: X[node.name].to_numpy() for node in session.get_inputs()}}
one = {{name: column[:1] for name, column in columns.items()}}
record_time('one row', lambda: session.run(None, one), 2001)
record_time('predict', lambda: session.run(None, columns), 5)
assert 'torch' not in sys.modules
"""
CATBOOST = f"""{ARRAYS}
from catboost import CatBoostRegressor
model = CatBoostRegressor(verbose=0, thread_count=1, allow_writing_files=False)
record_time('fit', lambda: model.fit(X, y - 2 * X['x0']))
record_time('predict', lambda: model.predict(X, thread_count=1), 5)
"""
FEATURE = """
import pandas as pd
from hybridml import HybridRegressor
options = json.loads(sys.argv[1]); frame = pd.read_csv('table.csv')
target = options.pop('data.target'); X, y = frame.drop(columns=target), frame[target]
named = {key.removeprefix('data.'): options.pop(key) for key in ('model', 'data.mechanism')}
model = HybridRegressor(**named, options=options)
record_time('fit', lambda: model.fit(X, y))
record_time('predict', lambda: model.model_.predict(frame), 3)
"""
EXPORT = f"""
from hybridml.cli import export as command
export = command.export
command.export = lambda *arguments: record_time('call', lambda: export(*arguments))
{COMMAND}
"""
JOIN = """
from hybridml.config.presets import make_settings
from hybridml.data.loading import load_table
from hybridml.tables.stacking import FileSet
keys = {'path': 'log.csv', 'target': 'y', 'time': 'time', 'measurements.path': 'lab.csv'}
keys['measurements.known_at'] = 'reported'
data = make_settings({f'data.{key}': value for key, value in keys.items()}).data
load_table(data)  # loads the libraries and fills the page cache
record_time('read', lambda: FileSet('log.csv').read(), 3)
record_time('read and join', lambda: load_table(data), 3)
"""
DECISIONS = """
import pandas as pd, hybridml
model, cases = hybridml.load('run'), pd.read_csv('cases.csv')
goal = {'maximize': 'y', 'vary': {'x0': (-2, 2), 'x1': (-2, 2), 'x2': (-2, 2)}}
record_time('suggest', lambda: model.suggest(5, **goal), 3)
del goal['vary']['x2']
record_time('optimize', lambda: model.optimize(cases, subject_to=['y <= 3'], **goal))
"""
LONG_SWEEP = f"""
from hybridml.runs import execution
run = execution.run_job
def run_and_record(*arguments):
    run(*arguments); measurements[str(len(measurements) + 1)] = read_memory('VmRSS:')
execution.run_job = run_and_record
{COMMAND}
"""


def measure_process(code: str, *arguments: str, cores: int = 1) -> dict[str, float]:
    core = ",".join(map(str, sorted(os.sched_getaffinity(0))[-cores:]))
    start = time.perf_counter()
    command = ["taskset", "-c", core, sys.executable, "-c", PRELUDE + code, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1]) | {"s": time.perf_counter() - start}


def write_table_files(rows: int, features: int) -> None:
    frame = make_static_table(rows, features)
    frame.to_csv("table.csv", index=False)
    frame.to_parquet("table.parquet", row_group_size=100_000)


def measure_train(*overrides: str) -> dict[str, float]:
    return measure_process(
        COMMAND, *TRAIN, "data.path=table.csv", "out=run", "overwrite=true", *overrides
    )


def measure_predict(suffix: str = "csv") -> dict[str, float]:
    return measure_process(
        COMMAND,
        "predict",
        "run=run",
        f"input=table.{suffix}",
        f"output=out.{suffix}",
        "overwrite=true",
    )


def run_interfaces() -> None:
    training, predicting = [], []
    for features, rows in [(3, 1_000), (3, 100_000), (30, 100_000)]:
        write_table_files(rows, features)
        size, peer = {"rows": rows, "features": features}, measure_process(CATBOOST)
        command, estimator = measure_train(), measure_process(ESTIMATOR, "{}")
        measure_process(COMMAND, "export", "run=run", "output=model.onnx", "overwrite=true")
        training.append(
            size
            | {"train, s": command["s"], "MB": command["MB"], "estimator, s": estimator["fit"]}
            | {"over CatBoost": estimator["fit"] / peer["fit"]}
        )
        command, loaded, onnx = measure_predict(), measure_process(LOADED), measure_process(ONNX)
        predicting.append(
            size
            | {
                "command, s": command["s"],
                "MB": command["MB"],
                "DataFrame, ms": 1e3 * loaded["predict"],
            }
            | {"million rows/s a member": 5 * rows / loaded["predict"] / 1e6}
            | {"over CatBoost": loaded["predict"] / peer["predict"]}
            | {"ONNX, ms": 1e3 * onnx["predict"], "ONNX one row, µs": 1e6 * onnx["one row"]}
        )
    publish_table("bench/training", pd.DataFrame(training))
    publish_table("bench/predicting", pd.DataFrame(predicting))


def run_startup() -> None:
    """Whole processes beside the imports that they cannot do without; the median of three."""
    job = COMMAND, "train", "out=job", "overwrite=true"
    write_table_files(140, 3)
    measure_train("steps=10")
    runs = {
        "import torch, lightning": lambda: measure_process("import torch, lightning"),
        "train": lambda: measure_process(*job),
        "train, two cores": lambda: measure_process(*job, cores=2),
        "train steps=1": lambda: measure_process(*job, "steps=1"),
        "import torch, pandas": lambda: measure_process("import torch, pandas"),
        "predict": measure_predict,
        "train --help": lambda: measure_process(COMMAND, "train", "--help"),
    }
    trials = pd.DataFrame({name: run()["s"] for name, run in runs.items()} for _ in range(3))
    times = trials.median()
    table = pd.DataFrame({"s": times, "over the first": times / times.iloc[0]})
    publish_table("bench/startup", table.rename_axis("process").reset_index())


def run_features() -> None:
    """Each feature through the command and through Python, at a usual size and ten times that."""
    results = []
    for name, scale in product(CASE_FACTORIES, (1, 10)):
        frame, settings = CASE_FACTORIES[name](name, scale)
        frame.to_csv("table.csv", index=False)
        data = {k.removeprefix("data."): v for k, v in settings.items() if k.startswith("data.")}
        config = {
            "defaults": ["hybridml", {"override data": "table"}, "_self_"],
            "data": data | {"path": "table.csv"},
        }
        Path("case.yaml").write_text(yaml.safe_dump(config))
        python = measure_process(FEATURE, json.dumps(settings))
        options = [f"{key}={value}" for key, value in settings.items() if key.startswith("model")]
        train = COMMAND, "train", "--config", "case.yaml", *options, "out=run", "overwrite=true"
        results.append(
            {"feature": name, "rows": len(frame), "fit, s": python["fit"]}
            | {"train on two cores, s": measure_process(*train, cores=2)["s"]}
            | {"predict command, s": measure_predict()["s"], "predict, ms": 1e3 * python["predict"]}
        )
    publish_table("bench/features", pd.DataFrame(results))


def run_decisions() -> None:
    """`optimize` on one case for every 20 training rows, and five suggestions."""
    results, common = [], ["run=run", "maximize=y", "vary.x0=[-2,2]", "vary.x1=[-2,2]"]
    commands = {
        "optimize": ["input=cases.csv", "subject_to=[y <= 3]"],
        "suggest": ["count=5", "vary.x2=[-2,2]"],
    }
    for rows in (100, 1_000):
        write_table_files(rows, 3)
        make_static_table(rows // 20, 3).drop(columns="y").clip(-1, 1).to_csv(
            "cases.csv", index=False
        )
        measure_train("model=gp")
        python = measure_process(DECISIONS)
        for name, options in commands.items():
            command = measure_process(COMMAND, name, *common, *options, f"output={name}{rows}.csv")
            results.append(
                {"call": name, "rows": rows, "command, s": command["s"], "Python, s": python[name]}
            )
    publish_table("bench/decisions", pd.DataFrame(results))


def run_exports() -> None:
    """Each format as a command, and the time in Python once the model is loaded."""
    results = {suffix: {} for suffix in SUFFIXES}
    for rows in (500, 5_000):
        write_table_files(rows, 3)
        measure_train()
        for suffix, timings in results.items():
            measurements = measure_process(
                EXPORT, "export", "run=run", f"output=model{rows}{suffix}"
            )
            timings |= {
                f"command at {rows} rows, s": measurements["s"],
                f"Python at {rows}, s": measurements["call"],
            }
    publish_table("bench/exports", pd.DataFrame(results).T.rename_axis("format").reset_index())


def run_scaling() -> None:
    """Growth from 10,000 to 100,000 rows, where 10 is linear. Few steps, so that rows dominate."""
    measurements = {}
    for rows in (10_000, 100_000):
        write_table_files(rows, 3)
        for model in sorted(
            set(list_choices("model")) - {"learn", "none"}
        ):  # which `run_features` times
            is_network = make_learner(make_settings({"model": model}).model).is_network
            arguments = {"model": model} | ({"steps": 100} if is_network else {})
            arguments |= {"options": {"time_budget": 1e6}} if model == "auto" else {}
            measurements[rows, model] = measure_process(ESTIMATOR, json.dumps(arguments))
    table = pd.DataFrame(measurements).T
    growth = (table.loc[100_000] / table.loc[10_000])[["fit", "predict", "MB"]].add_suffix(
        " growth"
    )
    sizes = table.loc[100_000][["fit", "predict", "MB"]].add_suffix(" at 100,000")
    publish_table("bench/scaling", growth.join(sizes).rename_axis("model").reset_index())


def run_million() -> None:
    results = []
    for rows in (250_000, 1_000_000):
        write_table_files(rows, 30)
        runs = {
            "train": measure_train(),
            **{f"predict {s}": measure_predict(s) for s in ("csv", "parquet")},
        }
        results += [{"rows": rows, "command": name, **run} for name, run in runs.items()]
    publish_table("bench/million", pd.DataFrame(results))


def run_memory() -> None:
    write_table_files(140, 3)
    sweep = ["-m", "hydra/launcher=basic", "seed=range(100)", "steps=10", "out=sweep"]
    measurements = measure_process(LONG_SWEEP, *TRAIN, "data.path=table.csv", *sweep)
    rows = [{"after job": job, "MB": round(measurements[str(job)])} for job in (1, 10, 50, 100)]
    publish_table("bench/sweep_memory", pd.DataFrame(rows))


def run_join() -> None:
    """A log of 10 sensors, read alone and joined with a lab sample for every 300 rows."""
    results, keys = [], ["time=time", "measurements.path=lab.csv", "measurements.known_at=reported"]
    for rows, date_format in [(100_000, ISO_DATES), (10**6, ISO_DATES), (10**6, DAY_FIRST_DATES)]:
        log = make_static_table(rows, 10)
        log.insert(0, "time", pd.date_range("2024-01-01", periods=rows, freq="min"))
        lab = log[["time", "y"]].sample(rows // 300, random_state=0).sort_index()
        lab["time"] += pd.Timedelta("20s")
        lab["reported"] = lab["time"] + pd.Timedelta("2h")
        for frame, path in (log.drop(columns="y"), "log.csv"), (lab, "lab.csv"):
            frame.to_csv(path, index=False, date_format=date_format)
        python = measure_process(JOIN)
        command = measure_train("data.path=log.csv", "model=linear", *(f"data.{x}" for x in keys))
        results.append(
            {"rows": rows, "dates": date_format, "train, s": command["s"]}
            | {"read and join, s": python["read and join"]}
            | {"over reading": python["read and join"] / python["read"]}
        )
    publish_table("bench/join", pd.DataFrame(results))


DEFAULT_PARTS = (run_startup, run_interfaces, run_features, run_decisions, run_join, run_exports)
PARTS = {
    part.__name__.removeprefix("run_"): part
    for part in (*DEFAULT_PARTS, run_scaling, run_million, run_memory)
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or list(PARTS)[: len(DEFAULT_PARTS)]:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            PARTS[part_name]()
