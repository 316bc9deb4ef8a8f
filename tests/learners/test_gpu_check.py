"""The logic of `make test-gpu`, on the CPU."""

import importlib

import pytest
import torch
from helpers import ROOT

from hybridml.config.presets import list_choices, make_settings


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("check_gpu")


def test_the_checks_pass_on_the_cpu(check_gpu, capsys):
    assert check_gpu.main(["gradients", "models", "--accelerator=cpu", "--networks=dinn"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 3


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_fails_and_later_checks_still_run(check_gpu, monkeypatch, capsys, factor):
    factors = iter([factor, 1, 1, 1])
    monkeypatch.setattr(
        check_gpu, "compute_final_step", lambda *_: [torch.ones(1), next(factors) * torch.ones(9)]
    )
    assert check_gpu.main(["gradients", "--accelerator=cpu", "--networks", "gru", "tcn"]) == 1
    output = capsys.readouterr().out
    assert "FAILED  gradient gru" in output and "ok      gradient tcn" in output


def test_a_missing_gpu_is_an_error(check_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        check_gpu.main([])
    assert "finds no CUDA GPU" in capsys.readouterr().err


def test_every_network_is_checked(check_gpu):
    def is_network(name):
        model = make_settings({"model": name, "data.target": "y"}, allow_unused=True).model
        return "NetworkLearner" in str(model.learner)

    assert set(filter(is_network, list_choices("model"))) == set(check_gpu.NETWORKS) - {
        "monotonic_mlp"
    }
