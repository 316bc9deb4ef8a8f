"""Fit a correction to a formula, score it, and save it.

  hybridml train                                  RP-CATE on the built-in reference fluids
  hybridml train --config runs.yaml               a config that `hybridml init` wrote
  hybridml train -m w=9,25 N=1,2,3                a sweep, ranked by validation
  hybridml train data=table data.path=runs.csv data.target=y data.mechanism='2*x' model=auto

Main settings (all are in docs/settings.md):
  model       rpcate, auto, gp, trees, linear, equation, learn, mlp, transformer, lstm, gru, tcn,
              rbfnn, dinn, ann, tgcns, dgdl, rada, rpcate_no_rp, rpcate_no_attention
  data        fluids, paper, energy, turbine, plant, reactor, table
  data.path, data.target, data.features, data.group, data.time, data.lags, data.delay
  data.mechanism   a column, a built-in, a formula, module:function or null
  correction  auto, additive, ratio
  split       random, column, group, time, extrapolate, kfold, none
  trainer     cpu, gpu; +trainer.NAME=... passes an argument to Lightning's Trainer
  logger      tensorboard, csv, mlflow, none
  experiment  a file of settings in conf/experiment/ or in --config-dir
  smooth, rising, falling, side, confidence, group_offsets, always_correct
  w, N, lr, steps, batch_rows, members, seed, level, out, overwrite

Flags:
  -m, --multirun      run each combination of the comma-separated values, or with
                      hydra/sweeper=optuna search among them
  --config FILE       start from this config
  --config-dir DIR    look here for configs too, such as model/my_net.yaml
  --config-name NAME  start from this config in --config-dir
  --cfg job           print the settings in effect, and stop
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hybridml.config.settings import MAIN_CONFIG
from hybridml.errors import InputError
from hybridml.files import read_json
from hybridml.reporting.terminal import describe_run


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("overrides", nargs="*")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("--config", type=Path)
        self.add_argument("--config-name", "-cn", default=MAIN_CONFIG)
        self.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
        self.add_argument("--cfg", "-c", choices=["job"])

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def main(arguments: Sequence[str]) -> int:
    import yaml

    from hybridml.runs.composer import Composer
    from hybridml.runs.job import Job
    from hybridml.runs.single import run_in_process
    from hybridml.runs.sweep import run_sweep

    flags = _ArgumentParser().parse_intermixed_args(arguments)
    composer = Composer(flags.config_name, flags.config_dir, flags.config)
    if flags.multirun or composer.is_multirun(flags.overrides):
        if flags.cfg:
            raise InputError("--cfg shows the settings of one job, and not of a sweep")
        out = run_sweep(composer, flags.overrides)
        from hybridml.reporting.ranking import build_sweep_table, describe_sweep

        table = build_sweep_table(out)
        print(describe_sweep(table, out))
        return int((table["status"] != "finished").any())

    settings, command = composer.compose_settings(flags.overrides)
    if flags.cfg:
        print(
            yaml.safe_dump(settings.get_effective_values(), sort_keys=False, allow_unicode=True),
            end="",
        )
        return 0
    for directory, was_up_to_date in run_in_process(Job.from_settings(settings, command)):
        metrics = read_json(directory / "metrics.json")
        print(describe_run(metrics, settings.model.name, directory, was_up_to_date))
    return 0
