"""Checks training on a GPU against the CPU, and times it against JAX on the same card.

    python scripts/check_gpu.py [gradients models sweep speed] [--accelerator cpu]

gradients: each network's loss and gradient after several optimiser steps, against the CPU's
models:    each network learns on the GPU, and its saved model predicts in a process without one
sweep:     a sweep of four jobs through the train command
speed:     a step against jitted JAX, at 1,000 and 10,000 rows
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from step_timing import PEER_MODELS, compare_step_times, create_module, train_module

from hybridml import HybridRegressor

NETWORKS = {
    name: {"model": name}
    for name in (
        *PEER_MODELS,
        *("rpcate_no_attention", "rpcate_no_rp", "mlp", "ann", "rbfnn", "rada", "dgdl", "tgcns"),
    )
}
NETWORKS["monotonic_mlp"] = {
    "model": "mlp",
    "model.network._target_": "hybridml.networks.monotonic_mlp.MonotonicMLP",
    "model.network.directions": [0, 1, 0],
}
MECHANISM = "2*x0+5"
MAX_RELATIVE_ERROR = 1e-3
MAX_ERROR_RATIO = 0.5  # of a trained model's MAE to that of the best constant correction
PREDICT_SOURCE = """
import sys, pandas, hybridml
table = pandas.read_csv(sys.argv[1])
for directory in sys.argv[2:]:
    hybridml.load(directory).predict(table).to_csv(directory + ".csv")
"""


def create_table(seed: int) -> pd.DataFrame:
    """y is the mechanism, plus a wave in x0 and a slope in x1."""
    x0, x1 = np.random.default_rng(seed).uniform(1, 3, (2, 200))
    return pd.DataFrame({"x0": x0, "x1": x1, "y": 2 * x0 + 5 + np.sin(2 * x0) + 0.5 * x1})


def compute_final_step(options: dict, accelerator: str) -> list[torch.Tensor]:
    """The loss and the gradient of the last of 20 steps, which use several row counts."""
    options = options | {
        "steps": 20,
        "lr": 0.001,
        "model.training.optimizer": "momentum",  # Adam amplifies the rounding of a zero gradient
        "model.training.min_share": 0.9,
        "trainer.accelerator": accelerator,
    }
    module = create_module(60, 3, **options)
    train_module(module)
    (vector,) = module.trainer.optimizers[0].param_groups[0]["params"]
    return [module.trainer.callback_metrics["loss/train"].cpu(), vector.grad.cpu()]


def check_gradient(name: str, arguments: argparse.Namespace) -> str:
    actual, expected = (
        compute_final_step(NETWORKS[name], x) for x in (arguments.accelerator, "cpu")
    )
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True)]
    summary = "relative error of the loss {:.1e}, of the gradient {:.1e}".format(*errors)
    if not all(error < MAX_RELATIVE_ERROR for error in errors):
        raise AssertionError(summary)
    return summary


def check_training(name: str, arguments: argparse.Namespace) -> str:
    training, test, options = create_table(0), create_table(1), dict(NETWORKS[name])
    options |= {"trainer.accelerator": arguments.accelerator, "always_correct": True}
    estimator = HybridRegressor(options.pop("model"), MECHANISM, steps=300, options=options)
    prediction = estimator.fit(training[["x0", "x1"]], training["y"]).predict(test[["x0", "x1"]])
    estimator.save(arguments.directory / name)
    np.save(arguments.directory / f"{name}.npy", prediction)
    residual = test["y"] - test.eval(MECHANISM)
    ratio = (prediction - test["y"]).abs().mean() / (residual - residual.median()).abs().mean()
    summary = f"{ratio:.3f} of a constant correction's test error"
    if not ratio < MAX_ERROR_RATIO:
        raise AssertionError(summary)
    return summary


def check_loading(arguments: argparse.Namespace) -> str:
    directories = [arguments.directory / name for name in arguments.networks]
    create_table(1).to_csv(table_path := arguments.directory / "test.csv", index=False)
    command = [sys.executable, "-c", PREDICT_SOURCE, table_path, *directories]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    for directory in directories:
        actual, expected = pd.read_csv(f"{directory}.csv"), np.load(f"{directory}.npy")
        np.testing.assert_allclose(actual["prediction"], expected, rtol=1e-6)
    return f"{len(directories)} saved models predict the same without a GPU"


def check_sweep(arguments: argparse.Namespace) -> str:
    create_table(0).to_csv(table_path := arguments.directory / "training.csv", index=False)
    output_directory = arguments.directory / "sweep"
    command = [
        *(sys.executable, "-m", "hybridml.train", "-m", "model=rpcate,lstm", "w=4,9", "steps=300"),
        *("data=table", f"data.path={table_path}", "data.target=y", f"data.mechanism={MECHANISM}"),
        *(f"trainer.accelerator={arguments.accelerator}", f"out={output_directory}"),
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    jobs = [json.loads(path.read_text()) for path in output_directory.glob("*/metrics.json")]
    improved_count = sum(job["hybrid"]["mae"] < job["mechanism"]["mae"] for job in jobs)
    if improved_count != 4:
        raise AssertionError(f"expected 4 jobs to beat the mechanism, got {improved_count}")
    return "4 jobs beat the mechanism"


def time_step(name: str, row_count: int, arguments: argparse.Namespace) -> str:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the card
    import jax

    if (jax.default_backend() == "cpu") != (arguments.accelerator == "cpu"):
        raise AssertionError(f"JAX runs on the {jax.default_backend()}; install jax[cuda13]")
    steps = {"rpcate": 200_000 // row_count, "dinn": 2_000}.get(name, 300)
    job = {"model": name, "steps": steps, "trainer.accelerator": arguments.accelerator}
    result = compare_step_times([job], row_count, 3, trial_count=1)
    return ", ".join(f"{key}: {result[key]:.3g}" for key in list(result)[-3:])


def list_checks(arguments: argparse.Namespace) -> dict[str, Callable[..., str]]:
    names = arguments.networks
    parts = {
        "gradients": {f"gradient {name}": partial(check_gradient, name) for name in names},
        "models": {f"training {name}": partial(check_training, name) for name in names}
        | {"loading": check_loading},
        "sweep": {"sweep": check_sweep},
        "speed": {
            f"step {name} at {row_count} rows": partial(time_step, name, row_count)
            for name in names
            for row_count in (1_000, 10_000)
            if name in PEER_MODELS
        },
    }
    return {
        label: check for part in arguments.parts or parts for label, check in parts[part].items()
    }


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--accelerator", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments, failure_count = parser.parse_args(argv), 0
    if arguments.accelerator == "gpu":
        if not torch.cuda.is_available():
            parser.error(f"PyTorch {torch.__version__} finds no CUDA GPU")
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        arguments.directory = Path(directory)
        for label, check in list_checks(arguments).items():
            try:
                print(f"ok      {label}: {check(arguments)}", flush=True)
            except Exception:  # the remaining checks still run
                failure_count += 1
                print(f"FAILED  {label}\n{traceback.format_exc(-4)}", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
