"""The Trainer's arguments, callbacks and loggers, as a Lightning user expects them."""

import os
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import fit_model, get_out_of_fold, make_curved_table, read_metrics
from lightning import Callback, Trainer
from torchmetrics import Metric

from hybridml.errors import InputError
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.network.trainer import use_deterministic_cudnn

SMALL = {"model": "mlp", "model.network.width": 8, "steps": 30, "members": 2}
CALLBACK_MODULE = "lightning.pytorch.callbacks"
SHORT_RUN = ["model=mlp", "steps=200", "members=2", "out=run"]


class ValidationRecorder(Callback):
    def on_validation_end(self, trainer, module):
        self.step, self.logged = trainer.global_step, dict(trainer.callback_metrics)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_standard_trainer_fits_the_module_and_sees_its_steps_and_scores(monkeypatch):
    frame, recorder, logged = make_curved_table(), ValidationRecorder(), {}
    x, mechanism = frame[["a", "b"]], 2 * frame["a"] + 5
    data = ResidualDataModule.from_arrays(x, frame["y"], mechanism, options=SMALL | {"steps": 300})
    module, log = ResidualModule(data), ResidualModule.log
    monkeypatch.setattr(
        ResidualModule,
        "log",
        lambda self, name, value, **k: (logged.update({name: value}), log(self, name, value, **k)),
    )
    Trainer(accelerator="cpu", callbacks=recorder).fit(module, data)
    assert recorder.step == 300 and isinstance(logged["validation/mae"], Metric)
    assert recorder.logged["validation/mae"] < 0.1 and recorder.logged["loss/train"] < 0.1
    assert (module.predict(x, mechanism) - frame["y"]).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("argument", "step"),
    [({"trainer.max_time": {"microseconds": 1}}, 10), ({"trainer.max_steps": 25}, 25)],
)
def test_a_trainer_argument_cuts_training_short(argument, step):
    fit = fit_model(make_curved_table(), SMALL | {"steps": 1000} | argument)
    assert f"the Trainer stopped at step {step} of 1000" in fit.notes


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"trainer.max_tme": 5}, "no setting 'trainer.max_tme'"),
        ({"trainer.max_time": "soon"}, "trainer.max_time: "),
        ({"trainer.max_epochs": 5}, "trainer.max_epochs cannot be set"),
        ({"trainer.strategy": "ddp"}, "trainer.strategy cannot be set"),
        ({"callbacks.mine.patience": 3}, "'mine' needs a _target_"),
        ({"callbacks.mine._target_": "builtins.dict"}, "dict is not a Lightning Callback"),
        (
            {"callbacks.mine._target_": f"{CALLBACK_MODULE}.EarlyStopping"},
            "callbacks.mine: .*'monitor'",
        ),
        (
            {"callbacks.mine._target_": f"{CALLBACK_MODULE}.BatchSizeFinder"},
            "BatchSizeFinder does not support",
        ),
        *(
            (
                {
                    "callbacks.best": {
                        "_target_": f"{CALLBACK_MODULE}.{kind}",
                        "monitor": "validation/mae",
                    }
                },
                f"callbacks.best: {kind} cannot follow a validation score",
            )
            for kind in ("EarlyStopping", "ModelCheckpoint")
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, cause):
    with pytest.raises(InputError, match=cause):
        fit_model(make_curved_table(), SMALL | overrides)


def test_the_command_takes_a_callback_and_the_csv_logger(cli, on_curved):
    callback = f"+callbacks.rate._target_={CALLBACK_MODULE}.LearningRateMonitor"
    outcome = cli("train", *on_curved, *SHORT_RUN, "logger=csv", callback)
    assert (outcome.code, outcome.err) == (0, "")
    log, metrics = pd.read_csv("run/csv/metrics.csv"), read_metrics("run")
    curve = log.set_index("step")["validation/mae"].dropna()
    assert curve.index.tolist() == list(range(10, 201, 10))
    assert curve[200] == pytest.approx(metrics["validation"]["mae"], rel=1e-4)
    assert log["test/mae"].dropna().item() == pytest.approx(metrics["hybrid"]["mae"])
    assert log["lr-AdamW"].max() == pytest.approx(0.02, rel=0.1)
    assert not Path("run/tensorboard").exists()


def test_mlflow_gets_the_curves_settings_and_scores(cli, on_curved, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow = pytest.importorskip("mlflow", reason="the mlflow extra is not installed")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    assert cli("train", *on_curved, *SHORT_RUN, "logger=mlflow").code == 0
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"

    client = mlflow.MlflowClient("sqlite:///mlflow.db")
    (run,) = client.search_runs(client.get_experiment_by_name("hybridml").experiment_id)
    assert (run.info.status, run.data.params["model"]) == ("FINISHED", "mlp")
    assert run.data.metrics["test/mae"] == pytest.approx(read_metrics("run")["hybrid"]["mae"])
    assert len(client.get_metric_history(run.info.run_id, "validation/mae")) == 20


def test_a_stray_slurm_checkpoint_is_not_loaded(monkeypatch):
    expected = get_out_of_fold(fit_model(make_curved_table(), SMALL))
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train"}.items():
        monkeypatch.setenv(name, value)
    Path("hpc_ckpt_1.ckpt").write_text("another program's checkpoint")
    assert get_out_of_fold(fit_model(make_curved_table(), SMALL)).tolist() == expected.tolist()
    assert os.listdir() == ["hpc_ckpt_1.ckpt"]  # noqa: PTH208


def test_the_callers_fp32_precision_is_no_obstacle_and_is_restored(request):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn.conv, "fp32_precision", "tf32"))
    cudnn.conv.fp32_precision = "ieee"
    assert fit_model(make_curved_table(), SMALL).gain.clear
    with use_deterministic_cudnn():
        assert (cudnn.rnn.fp32_precision, cudnn.deterministic) == ("ieee", True)
    assert (cudnn.rnn.fp32_precision, cudnn.deterministic) == ("tf32", False)


def test_training_on_the_cpu_touches_no_gpus_random_state(monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    fit_model(make_curved_table(), SMALL)
    assert touched == []


def test_a_data_module_from_arrays_refuses_constraints():
    with pytest.raises(InputError, match="rising and falling"):
        ResidualDataModule.from_arrays([[1.0], [2.0]], [1.0, 2.0], options={"rising": ["x0"]})
