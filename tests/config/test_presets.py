import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hybridml.config.presets import make_settings
from hybridml.errors import InputError

PIECES = st.sampled_from(["\\", "$", "{", "}", "${", "oc.env:HOME", "w", "???", "'", '"', " ", "ω"])


@given(st.lists(PIECES, min_size=1, max_size=6).map("".join))
@example("???")
@example(r"\${oc.env:HOME}")
def test_strings_are_never_interpolated(text):
    data = make_settings(
        {"data.target": [text], "data.group": text, "data.units": {text: text}}
    ).data
    assert (data.target, data.group, data.units) == ([text], text, {text: text})


@pytest.mark.parametrize("unused", [{"steps": 5}, {"split.side": "bottom"}])
def test_an_unused_key_is_rejected_without_allow_unused(unused):
    overrides = {"data.target": "y", "model": "auto", **unused}
    with pytest.raises(InputError, match=f"{next(iter(unused))} has no effect"):
        make_settings(overrides)
    assert make_settings(overrides, allow_unused=True).model.name == "auto"


def test_make_settings_in_threads_preserves_the_callers_hydra_state(tmp_path):
    (tmp_path / "app.yaml").write_text("model: custom\n")
    (tmp_path / "app.py").write_text("""
from concurrent.futures import ThreadPoolExecutor
import hydra
from hydra.core.hydra_config import HydraConfig
from hybridml.config.presets import make_settings

@hydra.main(".", "app", version_base="1.2")
def main(config):
    overrides = [{"data.target": "y", "model": name} for name in ("gp", "mlp", "trees") * 2]
    with ThreadPoolExecutor(6) as pool:
        print(*(settings.model.name for settings in pool.map(make_settings, overrides)))
    print(hydra.compose("app").model, HydraConfig.get().job.name, hydra.version.getbase())

main()
""")
    process = subprocess.run([sys.executable, "app.py"], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("gp mlp trees gp mlp trees\ncustom app 1.2\n", "")
