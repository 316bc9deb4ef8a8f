"""Command-line overrides reach the settings unchanged."""

from pathlib import Path

import pytest
import yaml
from helpers import make_curved_table, read_metrics
from hydra.types import RunMode

from hybridml.config.presets import make_settings, remove_hydra_section
from hybridml.errors import InputError
from hybridml.runs.composer import Composer
from hybridml.runs.overrides import expand_override

TABLE_OVERRIDES = ["data=table", "data.path=runs.csv", "data.target=y"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.sheet=2024.10", "2024.10"),
        ("data.sheet=1e3", "1e3"),
        ("data.sheet='a, b'", "a, b"),
        ("data.sheet=null", None),
        ("data.delimiter=,", ","),
        ("data.header=[1,2]", [1, 2]),
        (r"data.path=\\server\share\(new)\runs.csv", r"\\server\share\(new)\runs.csv"),
        (r"data.path='\\server\share\runs.csv'", r"\\server\share\runs.csv"),
        ("data.path=${oc.env:HYBRIDML_NOT_SET,here}/runs.csv", "here/runs.csv"),
        ("data.group=Flow, total (kg/h)", "Flow, total (kg/h)"),
        ("data.group=operator's \\", "operator's \\"),
        ("data.group=${oc.env:HOME}", "${oc.env:HOME}"),
        (
            "data.features=[1_0,+5,True, T [K],'a,b',???]",
            ["1_0", "+5", "True", "T [K]", "a,b", "???"],
        ),
        ("data.features=[max(a,`b)`),c]", ["max(a,`b)`)", "c"]),
        ("data.mechanism={y:2*a}", {"y": "2*a"}),
        ("data.units.P (abs.)=bar", {"P (abs.)": "bar"}),
        ("data.missing_values=[-9999.00,n.d.]", [-9999, "n.d."]),
        ("data.keep_suspects=true", True),
    ],
)
def test_names_and_paths_are_literal(override, expected):
    settings, _ = Composer().compose_settings([*TABLE_OVERRIDES, override])
    assert getattr(settings.data, override.partition("=")[0].split(".")[1]) == expected


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("data.sheet=2024.10,2024.11", ["2024.10", "2024.11"]),
        ("data.mechanism=exp(a),max(a,b)", ["exp(a)", "max(a,b)"]),
        ("data.features=[T (°C),a],[a]", ["[T (°C),a]", "[a]"]),
        ("data.target=Flow, total (kg/h)", ["Flow, total (kg/h)"]),
        ("data.sheet=range(1,3)", ["1", "2"]),
        ("model=glob(rpcate_*)", ["rpcate_no_attention", "rpcate_no_rp"]),
    ],
)
def test_a_sweep_expands_names_literally(override, values):
    assert [text.partition("=")[2] for text in expand_override(override, is_sweep=True)] == values


def test_a_header_is_text_from_init_to_the_report(cli, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    headers = [r"\${oc.env:SECRET}", "${", "???"]
    make_curved_table(40).set_axis(headers, axis=1).to_csv("odd.csv", index=False)
    assert cli("init", "table=odd.csv", "target=???").code == 0
    train = ["train", "--config", "odd.yaml", "model=gp", "hydra.run.dir=run"]
    assert yaml.safe_load(cli(*train, "--cfg", "job").out)["data"]["features"] == headers[:2]
    assert cli(*train).code == 0
    assert [*read_metrics("run")["features"], read_metrics("run")["target"]] == headers
    assert "hunter2" not in Path("run/report.html").read_text() + Path("run/job.json").read_text()


def test_a_config_files_unused_key_is_rejected_unless_the_command_overrides_the_model():
    file = Path("custom.yaml")
    file.write_text("defaults: [hybridml, {override model: auto}, _self_]\nsteps: 5\n")
    with pytest.raises(InputError, match="steps has no effect"):
        Composer(file=file).compose_settings([])
    assert Composer(file=file).compose_settings(["model=gp"])[0].model.name == "gp"


@pytest.mark.parametrize("override", ["experiment=short", "+experiment=short"])
def test_an_experiment_overrides_a_config_file_but_not_the_command(override):
    Path("my conf/experiment").mkdir(parents=True)
    Path("my conf/experiment/short.yaml").write_text(
        "# @package _global_\ndefaults: [{override /model: mlp}]\nsteps: 7\nlr: 0.5\n"
    )
    Path("my conf/custom.yaml").write_text(
        "defaults: [hybridml, {override model: auto}, _self_]\nsteps: 5\nmembers: 3\n"
    )
    settings, _ = Composer("custom", Path("my conf")).compose_settings([override, "lr=0.25"])
    assert (settings.model.name, settings.members) == ("mlp", 3)
    assert (settings.model.training["steps"], settings.model.training["lr"]) == (7, 0.25)


def test_a_config_file_may_extend_the_search_path(tmp_path):
    Path("more/model").mkdir(parents=True)
    Path("more/model/custom.yaml").write_text(
        "# @package _global_\ndefaults: [gp, _self_]\nmodel: {name: custom}\n"
    )
    file = Path("custom.yaml")
    file.write_text(
        f"defaults: [hybridml, _self_]\nhydra: {{searchpath: ['file://{tmp_path}/more']}}"
    )
    assert Composer(file=file).compose_settings(["model=custom"])[0].model.name == "custom"


def test_the_jobs_of_a_sweep_share_the_timestamp_of_its_directory():
    composer, override = Composer(), "hydra.sweep.dir=at/${now:%S.%f}"
    first, second = (composer.compose_settings([override], is_sweep=True)[0].out for _ in range(2))
    assert first == second and 0 <= float(first.removeprefix("at/")) < 61


@pytest.mark.parametrize(
    ("explicit_model", "expected"), [(None, "learn"), ("auto", "auto"), ("gp", "gp")]
)
def test_an_unknown_term_selects_its_model_unless_one_is_set(explicit_model, expected):
    overrides = {"data.mechanism": "2 * learn(a)"} | (
        {"model": explicit_model} if explicit_model else {}
    )
    settings, _ = Composer().compose_settings(
        [*TABLE_OVERRIDES, *(f"{key}={x}" for key, x in overrides.items())]
    )
    assert (
        settings.model.name
        == make_settings({"data.target": "y", **overrides}).model.name
        == expected
    )


def test_jobs_that_share_a_composition_match_an_uncached_composition():
    composer = Composer()
    for overrides in (
        ["w=9", "lr=1e-3", "model=transformer"],
        ["w=4", "lr=0.5", "model=transformer"],
        ["model=transformer"],
        ["steps=10", "model=dinn", "steps=20", "seed=-3"],
        ["w=9", "++w=4"],
        ["++w=4", "w=9"],
    ):
        actual = composer.compose(overrides)
        expected = composer.loader.load_configuration("_user", overrides, RunMode.RUN)
        assert repr(remove_hydra_section(actual)) == repr(remove_hydra_section(expected))
    with pytest.raises(InputError, match="there is no setting 'ww'"):
        composer.compose(["ww=9"])
    with pytest.raises(InputError, match="must be a string"):
        composer.compose(["model=9"])
