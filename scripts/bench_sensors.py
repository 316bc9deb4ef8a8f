"""Soft sensors on plant data: against simple baselines and River, by architecture, and for speed.

python scripts/bench_sensors.py accuracy [--model linear] [--tasks sru debutanizer]
python scripts/bench_sensors.py river
python scripts/bench_sensors.py sequences
python scripts/bench_sensors.py speed [--rows 1000000]
python scripts/bench_sensors.py online

With --development, the test rows are left out and the last 30% of the training rows replace them.
"""

import argparse
import ctypes
import io
import json
import shutil
import subprocess
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd
from common import BENCHMARK_DATA, OUTPUTS, Overrides, publish_table
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hybridml import HybridModel
from hybridml.cli import predict
from hybridml.config.presets import make_settings
from hybridml.estimation.holdout import Evaluation, evaluate
from hybridml.estimation.threads import limit_threads
from hybridml.exporters.formats import export
from hybridml.learners.task import Monitor
from hybridml.reporting.metrics import compute_metrics
from hybridml.tables.reading import CHUNK_ROWS
from hybridml.tables.table import Table

GAINS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
SEQUENCE_MODELS = ("rpcate", "lstm", "gru", "tcn", "transformer", "tgcns", "dgdl", "rada")
SEQUENCE_SETTINGS = {"data.delay": None, "w": 9, "steps": 1_000, "validation": "none", "members": 2}
TIMED_ROWS = 2_000
C_FLAGS = ("-O2", "-O3", "-O3 -march=native")
C_DRIVER = """
#include "sensor.c"
void run_rows(const double *row, int count)
{
    static hybridml_state state;
    double outputs[HYBRIDML_OUTPUTS];
    hybridml_initialize(&state);
    for (int i = 0; i < count; i++, row += 2 + HYBRIDML_INPUTS) {
        hybridml_step(&state, row[0], row + 2, outputs);
        hybridml_measure(&state, row[1], row[0], NAN);
    }
}
"""


@dataclass
class Plant:
    """A table whose rows are in time order, with its test rows marked in `split`."""

    frame: pd.DataFrame
    features: list[str]
    target: str
    time: str
    delay: int

    def evaluate(self, overrides: Overrides) -> Evaluation:
        keys = {key: getattr(self, key) for key in ("features", "target", "time", "delay")}
        defaults = {f"data.{key}": value for key, value in keys.items()}
        defaults |= {"data.lags": "auto", "split.column": "split"}
        settings = make_settings(defaults | overrides, allow_unused=True)
        return evaluate(Table(self.frame), settings, self.target, Monitor())

    @property
    def complete(self) -> pd.Series:
        return self.frame[[*self.features, self.target]].notna().all(axis=1)

    def compute_test_mae(self, prediction: Any) -> float:
        errors = (self.frame[self.target] - prediction).abs()
        return float(errors[self.complete & (self.frame["split"] == "test")].mean())

    def find_best_baseline(self) -> tuple[str, float]:
        """The simple baseline with the least test MAE, its gain included, chosen in hindsight."""
        x, y = self.frame[self.features].ffill(), self.frame[self.target]
        training = self.complete & (self.frame["split"] == "train")
        ridge = make_pipeline(StandardScaler(), RidgeCV()).fit(x[training], y[training]).predict(x)
        residual = (y - ridge).where(self.complete)
        biases = (residual.ewm(alpha=g, ignore_na=True).mean().shift(self.delay) for g in GAINS)
        errors = {
            "last value": self.compute_test_mae(y.ffill().shift(self.delay)),
            "ridge": self.compute_test_mae(ridge),
            "ridge and bias": min(self.compute_test_mae(ridge + bias) for bias in biases),
        }
        return min(errors.items(), key=lambda item: item[1])


def compute_model_mae(result: Evaluation) -> float:
    return compute_metrics(result)["hybrid"]["mae"]


def load_plants(options: argparse.Namespace) -> dict[str, Plant]:
    """The four soft sensors, and the panel's gas turbine with a day's delay."""
    if not (BENCHMARK_DATA / "sensors.json").is_file():
        raise SystemExit("sensors.json is missing: set HYBRIDML_BENCHMARKS to the benchmark data")
    tasks = json.loads((BENCHMARK_DATA / "sensors.json").read_text())
    turbine = json.loads((BENCHMARK_DATA / "tasks.json").read_text())["gas_turbine"]
    tasks["gas_turbine"] = turbine | {
        "file": f"panel/{turbine['file']}",
        "time": "row",
        "delay": 24,
    }
    plants = {}
    for name in options.tasks or tasks:
        task, frame = tasks[name], pd.read_csv(BENCHMARK_DATA / tasks[name]["file"])
        if options.development:
            frame = frame[frame["split"] == "train"]
            frame = frame.assign(split=np.where(frame.index < 0.7 * len(frame), "train", "test"))
        plants[name] = Plant(frame, *(task[key] for key in ("features", "target", "time", "delay")))
    return plants


def run_accuracy(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name, plant in load_plants(options).items():
        metrics = compute_metrics(plant.evaluate({"model": options.model}))
        baseline, error = plant.find_best_baseline()
        yield {
            "task": name,
            "best simple baseline": baseline,
            "its MAE": error,
            f"model={options.model}": metrics["hybrid"]["mae"],
            "ratio": metrics["hybrid"]["mae"] / error,
            "coverage %": 100 * metrics["intervals"]["coverage"],
        }


def run_sequences(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Test MAE without feedback, so that the architectures alone differ."""
    tasks = {name: plant for name, plant in load_plants(options).items() if name != "gas_turbine"}
    for model, lags in [("mlp", 0), *((model, 8) for model in ("linear", "mlp", *SEQUENCE_MODELS))]:
        settings = SEQUENCE_SETTINGS | {"model": model, "data.lags": lags}
        errors = {name: compute_model_mae(p.evaluate(settings)) for name, p in tasks.items()}
        yield {"model": model, "data.lags": lags, **errors}


def create_river_regressors() -> dict[str, Any]:
    from river import forest, linear_model, optim, preprocessing, tree

    regressors = {
        "LinearRegression": linear_model.LinearRegression(
            optim.SGD(0.005), optim.losses.Huber(0.5), intercept_lr=0.05
        ),
        "BayesianLinearRegression": linear_model.BayesianLinearRegression(beta=25),
        "the same, with forgetting": linear_model.BayesianLinearRegression(
            beta=25, smoothing=0.998
        ),
        "HoeffdingAdaptiveTreeRegressor": tree.HoeffdingAdaptiveTreeRegressor(seed=0),
        "ARFRegressor": forest.ARFRegressor(seed=0),
    }
    return {
        name: preprocessing.StandardScaler() | regressor for name, regressor in regressors.items()
    }


def create_river_rows(plant: Plant, result: Evaluation) -> list[tuple[dict[str, float], float]]:
    """The sensor's inputs and lags, the last known measurements, and the standardised target."""
    y = standardize_target(plant, plant.frame[plant.target])
    past = {f"y{k}": y.ffill().shift(plant.delay + k).fillna(0) for k in range(6)}
    dataset = result.fit.dataset
    x = dataset.series.compute_columns(dataset.windows).sort_index()
    x = x.reindex(plant.frame.index).ffill().assign(**past, one=1.0)
    return list(zip(x.to_dict("records"), y.where(plant.complete), strict=True))


def standardize_target(plant: Plant, values: Any, inverse: bool = False) -> Any:
    training = plant.frame.loc[plant.frame["split"] == "train", plant.target]
    centre, spread = training.mean(), training.std()
    return values * spread + centre if inverse else (values - centre) / spread


def predict_online(
    regressor: Any, rows: list[tuple[dict[str, float], float]], delay: int
) -> np.ndarray:
    """Predict each row, and learn from it `delay` rows later."""
    pending: deque[tuple[dict[str, float], float]] = deque()
    predictions = []
    for x, y in rows:
        if len(pending) == delay and not np.isnan((known := pending.popleft())[1]):
            regressor.learn_one(*known)
        predictions.append(regressor.predict_one(x) or 0.0)
        pending.append((x, y))
    return np.array(predictions)


def run_river(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name, plant in load_plants(options).items():
        if name != "gas_turbine":
            result = plant.evaluate({"model": "linear"})
            rows = create_river_rows(plant, result)
            errors = {
                regressor_name: plant.compute_test_mae(
                    standardize_target(plant, predict_online(model, rows, plant.delay), True)
                )
                for regressor_name, model in create_river_regressors().items()
            }
            yield {"task": name, "model=linear": compute_model_mae(result), **errors}


def measure_seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def prepare_python_call(model: HybridModel, table: pd.DataFrame) -> Callable[[], Any]:
    return lambda: model.predict(table)


def prepare_command_call(model: HybridModel, table: pd.DataFrame) -> Callable[[], Any]:
    """`hybridml predict` within this process, so without the time that Python takes to start."""
    directory = OUTPUTS / "sensors_timed"
    model.save(directory)
    table.to_csv(directory / "in.csv", index=False)
    paths = [f"run={directory}", f"input={directory / 'in.csv'}", f"output={directory / 'out.csv'}"]

    def work() -> None:
        with redirect_stdout(io.StringIO()):
            predict.main([*paths, "overwrite=true"])

    return work


def load_turbine(options: argparse.Namespace) -> Plant:
    """The turbine's NOx, whose measurement on every row is the most work for feedback."""
    options.tasks = ["turbine_nox"]
    return load_plants(options)["turbine_nox"]


def run_speed(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A replay's time in µs a row, against that of a static model, and its memory."""
    plant = load_turbine(options)
    columns = plant.frame[[*plant.features, plant.target]]

    def make_chunk(start: int, rows: int) -> pd.DataFrame:
        numbers = np.arange(start, start + rows)
        return columns.iloc[numbers % len(columns)].assign(t=numbers).set_axis(numbers)

    table = make_chunk(0, options.rows // 10)
    sparse = table.assign(**{plant.target: table[plant.target].where(table["t"] % 10 == 0)})
    for name in ("mlp", "linear"):
        settings = {"model": name, "steps": 300}
        sensor = plant.evaluate(settings).fit.model
        static = plant.evaluate(settings | {"data.lags": 0, "data.delay": None}).fit.model
        cases = {"static": (static, table), "replay": (sensor, table), "1 in 10": (sensor, sparse)}
        for interface, prepare in (("Python", prepare_python_call), ("CSV", prepare_command_call)):
            times = {case: measure_seconds(prepare(*inputs)) for case, inputs in cases.items()}
            yield {"what": f"{name}, {interface}"} | {
                k: 1e6 * x / len(table) for k, x in times.items()
            }

    for count in (options.rows // 5, options.rows):
        session = sensor.create_session()
        tracemalloc.start()
        for start in range(0, count, CHUNK_ROWS):
            session.predict(Table(make_chunk(start, min(CHUNK_ROWS, count - start))))
        yield {
            "what": f"linear: {count:,} rows",
            "peak MB": tracemalloc.get_traced_memory()[1] / 1e6,
        }
        tracemalloc.stop()


def prepare_c_call(model: HybridModel, table: pd.DataFrame, flags: str) -> Callable[[], Any]:
    """The exported C on a table of the time, the target and the inputs."""
    directory = Path(mkdtemp())
    export(model, directory / "sensor.c")
    (directory / "driver.c").write_text(C_DRIVER)
    command = ["gcc", *flags.split(), "-shared", "-fPIC", "-o", "driver.so", "driver.c", "-lm"]
    subprocess.run(command, cwd=directory, check=True)
    library, rows = ctypes.CDLL(str(directory / "driver.so")), np.ascontiguousarray(table, float)
    shutil.rmtree(directory)
    return lambda: library.run_rows(rows.ctypes, len(rows))


def run_online(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One row at a time, each of which is predicted and later learned from."""
    plant = load_turbine(options)
    result = plant.evaluate({"model": "linear"})
    sensor, table = result.fit.model, plant.frame[[plant.time, plant.target, *plant.features]]
    table, river_rows = table[-TIMED_ROWS:], create_river_rows(plant, result)[-TIMED_ROWS:]
    records = table.to_dict("records")
    calls = {"stream": lambda: [*map(sensor.stream().predict, records)]}
    calls |= {f"C, {flags}": prepare_c_call(sensor, table, flags) for flags in C_FLAGS}
    for name in list(create_river_regressors())[:3]:  # its trees are slower and less accurate
        calls[f"River {name}"] = lambda name=name: predict_online(
            create_river_regressors()[name], river_rows, plant.delay
        )
    # The repeats alternate, so that a change in the machine's load affects all alike.
    times = [[measure_seconds(call, 1) for call in calls.values()] for _ in range(7)]
    for name, seconds in zip(calls, np.min(times, axis=0), strict=True):
        yield {"what": name, "µs a row": 1e6 * seconds / TIMED_ROWS}


def main() -> None:
    parts = {
        part.__name__.removeprefix("run_"): part
        for part in (run_accuracy, run_river, run_sequences, run_speed, run_online)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="auto")
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--development", action="store_true")
    options, rows = parser.parse_args(), []
    with limit_threads(1):
        for row in parts[options.part](options):
            print(row, flush=True)
            rows.append(row)
    publish_table(f"sensors_{options.part}", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
