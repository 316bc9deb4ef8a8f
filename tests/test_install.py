import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT


def test_a_read_only_wheel_runs_a_sweep_from_another_directory():
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        Path("dist").resolve(),
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = Path("dist").iterdir()
    shutil.unpack_archive(wheel, "site", "zip")
    for package in Path("site/hybridml/kernels").rglob("__init__.py"):
        package.with_name("__pycache__").touch()  # unwritable as a directory, even for root
    script = "import hybridml.config.settings as s, hybridml.__main__ as m; print(s.CONF); m.main()"
    process = subprocess.run(
        [sys.executable, "-c", script, "train", "-m", "steps=5", "N=1,2", "hydra/launcher=basic"],
        env=os.environ
        | {
            "PYTHONPATH": str(Path("site").resolve()),
            "XDG_CACHE_HOME": str(Path("cache").resolve()),
        },
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout.startswith(str(Path("site/hybridml/conf").resolve()))
    assert process.stdout.count("finished") == 2
    assert sys.platform != "linux" or list(Path("cache/numba").rglob("*.nbc"))
