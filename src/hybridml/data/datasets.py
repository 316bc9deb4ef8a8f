"""The built-in data sets. Importing this is cheap: each loader imports what it needs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hybridml.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

HOST = "https://raw.githubusercontent.com/"


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    def fetch(self) -> Path:
        """The file in $HYBRIDML_DATA or the user's cache, downloaded if it is not there yet."""
        import pooch

        directory = Path(os.environ.get("HYBRIDML_DATA") or pooch.os_cache("hybridml"))
        path = directory / self.url.rpartition("/")[2]
        if path.is_file():
            if pooch.file_hash(str(path)) != self.sha256:
                raise InputError(f"{path} is not the published file (its SHA-256 differs)")
            return path
        pooch.get_logger().setLevel("ERROR")
        try:
            return Path(pooch.retrieve(self.url, self.sha256, path.name, directory))
        except (OSError, ValueError) as error:
            raise InputError(
                f"could not download {self.url} ({type(error).__name__}); save it as {path}, "
                f"or set HYBRIDML_DATA to a directory that holds {path.name}"
            ) from None


DOWNLOADS = {
    "paper": Download(
        f"{HOST}SpriteAndMango/RP-CATE/c4ef1a77cc108b2fec213c3c2227d0bbbc50be29/RP_CATE/Dataset.txt",
        "720b33023ca1d85c6a3085e51b6bd8ecab32948e24b27816eee4afe663e52d1b",
    ),
    "energy": Download(
        f"{HOST}pythonandmore/EnergyEfficiency/66d736a53eb477a2a93dfaa2eb9aff69ffa04e85/"
        "ENB2012_data.xlsx",
        "0089fcffc1415e41e2ff63730cca5280efe54fc43d722dfde1b0aaa808e35dc4",
    ),
    "turbine": Download(
        f"{HOST}MarkLee7925/Gas-Turbine-Emissions/cb411da49edabfe1cbf8cb43650e612b1c88695c/"
        "data/gt_2011.csv",
        "d87ceef9aa59533cc7d924d10de241b1b06ecd11f9b26bab59191ea0f8a76b9a",
    ),
}
ENERGY_COLUMNS = [
    *("relative_compactness", "surface_area", "wall_area", "roof_area", "overall_height"),
    *("orientation", "glazing_area", "glazing_distribution", "heating", "cooling"),
]


def load_fluids() -> "pd.DataFrame":
    """The reference fluids of Huber, Lemmon, Bell and McLinden (2022), in SI units."""
    import pandas as pd

    frame = pd.read_csv(Path(__file__).with_name("fluids.csv"))
    frame.insert(5, "Tbr", frame["Tb"] / frame["Tc"])
    return frame


def load_paper() -> "pd.DataFrame":
    """The RP-CATE authors' 200 petroleum fractions, with their test rows marked in `split`."""
    import numpy as np
    import pandas as pd

    names = ["Tbr", "Kw", "Tc", "Pc", "omega_lk", "omega"]
    frame = pd.read_csv(DOWNLOADS["paper"].fetch(), sep="\t", header=0, names=names)
    positions = np.random.RandomState(0).choice(len(frame), 60, replace=False)
    test = frame["Tbr"].to_numpy().argsort(kind="stable")[positions]
    return frame.assign(split=np.where(frame.index.isin(test), "test", "train"))


def load_energy() -> "pd.DataFrame":
    """768 simulated buildings (Tsanas and Xifara 2012; UCI 242)."""
    import pandas as pd

    frame = pd.read_excel(DOWNLOADS["energy"].fetch(), engine="calamine")
    return frame.iloc[:, : len(ENERGY_COLUMNS)].dropna().set_axis(ENERGY_COLUMNS, axis=1)


def load_turbine() -> "pd.DataFrame":
    """A gas turbine's hours of 2011, in order (Kaya, Tüfekci and Uzun 2019; UCI 551)."""
    import pandas as pd

    return pd.read_csv(DOWNLOADS["turbine"].fetch()).rename_axis("hour").reset_index()


def load_plant() -> "pd.DataFrame":
    """A month of a simulated distillation column, as a historian would export it."""
    from hybridml.data.plant.example import simulate_plant

    return simulate_plant()


def load_reactor() -> "pd.DataFrame":
    """Fifteen simulated runs of a fed-batch reactor."""
    from hybridml.data.balances.reactor import fed_batch_runs

    return fed_batch_runs()


DATASETS = {
    "fluids": load_fluids,
    "paper": load_paper,
    "energy": load_energy,
    "turbine": load_turbine,
    "plant": load_plant,
    "reactor": load_reactor,
}
