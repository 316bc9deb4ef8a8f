"""Training speed against peer implementations, as ratios within one run on the same cores.

    python scripts/bench_training.py [step baselines cores sweep networks]

step:      RP-CATE per member and step on one core, against jitted JAX and stock Lightning
baselines: the same for lstm, gru, transformer, tcn and dinn, against jitted JAX
cores:     one job's training on two cores against one
sweep:     the 20-job sweep as a whole command on two cores, against the same training in JAX
networks:  the twelve networks on data=paper as one command on two cores, against RP-CATE alone
"""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product, starmap
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import torch
from common import ROOT, publish_table
from step_timing import (
    PEER_MODELS,
    W,
    compare_step_times,
    create_module,
    create_peer_arguments,
    create_peer_job,
    measure_seconds,
    train_module,
)

from hybridml.learners.network.trainer import suppress_lightning_output
from hybridml.networks.rpcate import RPCATE

BASELINE_SIZES = ((96, 3), (96, 30), (1_000, 3))  # rows and features
SWEEP = {"w": (9, 25), "N": (1, 2, 3, 4, 5), "lr": (0.01, 0.001)}
NETWORKS = (*PEER_MODELS, "rbfnn", "tgcns", "dgdl", "rada", "rpcate_no_rp", "rpcate_no_attention")
SWEEP_CHANNELS = 4  # three features and the formula's value
SWEEP_ROWS = 67  # the mean of a default step on data=fluids: 50 to 100% of a member's 89 rows


def time_stock_lightning(rows: int, steps: int) -> float:
    """Seconds a step for one literal network, under a DataLoader and Lightning's defaults."""
    sys.path.append(str(ROOT / "tests"))
    import literal_rpcate

    class StockModule(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = RPCATE(members=1, features=3, w=W, N=2, width=16)

        def training_step(self, batch):
            loss = (literal_rpcate.rpcate(self.network, 0, batch[0]) - batch[1]).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.TensorDataset(torch.randn(rows, 3), torch.randn(rows))
    with tempfile.TemporaryDirectory() as directory, suppress_lightning_output():
        options = {
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "accelerator": "cpu",
        }
        trainer = lightning.Trainer(max_epochs=steps, default_root_dir=directory, **options)
        return (
            measure_seconds(
                lambda: trainer.fit(StockModule(), torch.utils.data.DataLoader(data, rows))
            )
            / steps
        )


def benchmark_rpcate() -> None:
    results = []
    for feature_count, row_count in product((3, 30), (140, 1_000, 10_000)):
        job = {"steps": max(10, 400_000 // row_count // (1 if feature_count == 3 else 4))}
        results.append(compare_step_times([job], row_count, feature_count))
    stock_ms = time_stock_lightning(140, 50) * 1e3
    results[0]["against stock Lightning"] = stock_ms / results[0]["hybridml, ms"]
    # Within a sweep over w and lr, JAX can stack the jobs that share a w.
    jobs = [{"w": w, "lr": lr, "steps": 1_000} for w, lr in product(SWEEP["w"], SWEEP["lr"])]
    peer_jobs = [
        create_peer_job(
            create_peer_arguments(create_module(140, 3, w=w, steps=1_000), w), SWEEP["lr"]
        )
        for w in SWEEP["w"]
    ]
    results.append(compare_step_times(jobs, 140, 3, peer_jobs))
    publish_table("bench/training_step", pd.DataFrame(results))


def benchmark_baselines() -> None:
    results = []
    for model, (row_count, feature_count) in product(PEER_MODELS[1:], BASELINE_SIZES):
        steps = max(10, (1_000_000 if model == "dinn" else 72_000) // row_count)
        job = {"model": model, "steps": steps}
        results.append(compare_step_times([job], row_count, feature_count))
    publish_table("bench/baseline_step", pd.DataFrame(results))


def benchmark_two_cores() -> None:
    results = []
    for row_count, feature_count, steps in ((140, 3, 3_000), (1_000, 3, 500), (1_000, 30, 200)):
        times = []
        for core_count in "1212121":  # the first run loads the kernels
            os.environ["OMP_NUM_THREADS"] = core_count
            module = create_module(row_count, feature_count, steps=steps)
            times.append(measure_seconds(partial(train_module, module)))
        gain = np.median(times[2::2]) / np.median(times[1::2])
        results.append(
            {"rows": row_count, "features": feature_count, "speed against one core": gain}
        )
    publish_table("bench/cores", pd.DataFrame(results))


def write_peer_jobs(shapes: list[tuple[int, int]], path: Path) -> None:
    """Write the sweep's jobs with these (w, N). The learning rates share a compilation."""
    jobs = []
    for (w, N), lr in product(shapes, SWEEP["lr"]):
        module = create_module(SWEEP_ROWS, SWEEP_CHANNELS, w=w, N=N, lr=lr)
        jobs.append(create_peer_arguments(module, w, check=False))
    path.write_bytes(pickle.dumps(jobs))


def start_pinned_process(cores: list[int], *arguments: str) -> subprocess.Popen:
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def run_concurrently(commands: list[tuple]) -> None:
    processes = list(starmap(start_pinned_process, commands))
    if any([process.wait() for process in processes]):  # noqa: C419 (wait for all of them)
        raise SystemExit("a benchmarked command failed")


def benchmark_sweep(cores: list[int]) -> None:
    grid = [f"{key}={','.join(map(str, values))}" for key, values in SWEEP.items()]
    train_module(create_module(140, 3, steps=2))  # fills the kernels' disk cache
    shapes, trials = list(product(SWEEP["w"], SWEEP["N"])), []
    with tempfile.TemporaryDirectory() as directory:
        peers = []
        for index, core in enumerate(cores):
            write_peer_jobs(shapes[index :: len(cores)], path := Path(directory, f"jobs_{index}"))
            peers.append(([core], str(ROOT / "scripts" / "jax_training.py"), str(path)))
        for trial in range(3):
            command = cores, "-m", "hybridml.train", "-m", *grid, f"out={directory}/sweep_{trial}"
            trials.append(
                [measure_seconds(partial(run_concurrently, x)) for x in ([command], peers)]
            )
    hybridml_s, jax_s = np.median(trials, axis=0)
    times = {"hybridml, s": hybridml_s, "JAX, s": jax_s, "speed against JAX": jax_s / hybridml_s}
    publish_table("bench/sweep", pd.DataFrame([{"cores": len(cores), **times}]))


def benchmark_networks(cores: list[int]) -> None:
    train_module(create_module(140, 3, steps=2))  # fills the kernels' disk cache
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for names in (NETWORKS[:1], NETWORKS):
            options = "data=paper", f"model={','.join(names)}", f"out={directory}/{len(names)}"
            command = cores, "-m", "hybridml.train", "-m", *options
            seconds = measure_seconds(partial(run_concurrently, [command]))
            results.append({"networks": len(names), "s": seconds})
    table = pd.DataFrame(results)
    publish_table("bench/networks", table.assign(ratio=table["s"] / table["s"][0]))


if __name__ == "__main__":
    parts = sys.argv[1:] or ["step", "baselines", "cores", "sweep", "networks"]
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(1)
    if "sweep" in parts:
        benchmark_sweep(cores[:2])
    if "networks" in parts:
        benchmark_networks(cores[:2])
    if "cores" in parts:
        benchmark_two_cores()
    os.sched_setaffinity(0, cores[-1:])  # before JAX starts, so that it also has one core
    os.environ["OMP_NUM_THREADS"] = "1"
    if "step" in parts:
        benchmark_rpcate()
    if "baselines" in parts:
        benchmark_baselines()
