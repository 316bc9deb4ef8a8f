"""A sweep's table, built from the files that its jobs wrote."""

from pathlib import Path
from typing import Any

import pandas as pd

from hybridml.files import read_json
from hybridml.reporting.records import read_manifest, read_record
from hybridml.reporting.terminal import SCORE_LABELS, align_columns, format_number, join_printable

METRIC_SECTIONS = {"validation": "validation", "test": "hybrid", "mechanism": "mechanism"}
COLUMN_LABELS = {
    "validation_mae": "validation MAE",
    **{
        f"test_{key}": f"test {label}" if key == "mae" else label
        for key, label in SCORE_LABELS.items()
    },
}


def select_main_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The effective settings that jobs most often differ in; None where unused."""
    model = settings.get("model", {})
    network, training = model.get("network", {}), model.get("training", {})
    return {
        "model": model.get("name"),
        "w": model.get("window") or network.get("w"),
        "N": network.get("N"),
        **{key: training.get(key) for key in ("lr", "steps", "batch_rows")},
        **{key: settings.get(key) for key in ("members", "seed", "correction")},
    }


def build_sweep_table(directory: Path) -> pd.DataFrame:
    """One row per job, best first. `attrs["swept"]` lists the keys that the sweep varied."""
    manifest = read_manifest(directory)
    table = pd.DataFrame([_read_job_row(entry, directory) for entry in manifest], dtype=object)
    score_columns = [f"{part}_{key}" for part in METRIC_SECTIONS for key in SCORE_LABELS]
    trailing_columns = [
        "status",
        "beats_formula",
        *score_columns,
        "folder",
        "error",
        "comparison_key",
    ]
    table = table.reindex(
        columns=[c for c in table if c not in trailing_columns] + trailing_columns
    )
    comparison_keys = table.pop("comparison_key")
    row_set_indices = pd.Series(pd.factorize(comparison_keys)[0]).replace(-1, len(table))
    ranks = table["validation_mae"].astype(float).groupby(row_set_indices).rank(method="first")
    table.insert(0, "rank", ranks.astype("Int64"))
    table = table.iloc[
        pd.concat([row_set_indices, ranks], axis=1, keys=[0, 1]).sort_values([0, 1]).index
    ]
    has_several_targets = "target" in table and table["target"].nunique() > 1
    table.attrs["swept"] = ["target"] * has_several_targets + list(manifest[0]["swept"])
    table.attrs["row_sets"] = comparison_keys.nunique()
    return table.reset_index(drop=True)


def format_sweep_rows(table: pd.DataFrame) -> list[list[str]]:
    """The header and the rows of `table` as formatted strings."""
    keys = list(dict.fromkeys(["model"] * ("model" in table) + table.attrs["swept"]))
    columns = ["rank", *keys, *COLUMN_LABELS, "status"]
    cells = table[columns].astype(object).where(table[columns].notna(), None)
    return [
        [COLUMN_LABELS.get(c, c) for c in columns],
        *(list(map(format_number, row)) for row in cells.to_numpy()),
    ]


def list_sweep_remarks(table: pd.DataFrame) -> list[str]:
    lines = []
    finished = table[table["status"] == "finished"]
    if finished["rank"].notna().any():
        qualifier = ", among jobs with the same test rows and folds" * (table.attrs["row_sets"] > 1)
        lines.append(f"Ranked by out-of-fold MAE{qualifier}; the test rows decide nothing.")
    if finished["rank"].isna().any():
        lines.append("Jobs without validation are unranked.")
    if len(mechanism_maes := finished["mechanism_mae"].dropna().unique()) == 1:
        lines.append(f"The formula alone has test MAE {format_number(mechanism_maes[0])}.")
    if unproven_count := int(finished["beats_formula"].eq(False).sum()):
        lines.append(
            f"In {unproven_count} of {len(finished)} jobs the correction does not clearly beat the "
            f"formula out of fold."
        )
    for _, job in table[table["status"] != "finished"].iterrows():
        keys = [f"{key}={job[key]}" for key in table.attrs["swept"] if pd.notna(job[key])]
        lines.append(f"Failed: {' '.join(keys) or job['folder']}: {job['error']}")
    return lines


def describe_sweep(table: pd.DataFrame, directory: Path) -> str:
    """The sweep's summary for the terminal."""
    lines = [*align_columns(format_sweep_rows(table)), "", *list_sweep_remarks(table)]
    return join_printable(
        [*lines, f"Files are in {directory}: results.csv, report.html and a directory per job"]
    )


def _read_job_row(entry: dict[str, Any], sweep_directory: Path) -> dict[str, Any]:
    if "error" in entry:
        return {**entry["swept"], "status": "failed", "error": entry["error"]}
    directory = sweep_directory / entry["folder"]
    record = read_record(directory)
    row = select_main_settings(record.get("settings", {}))
    row |= {key: value for key, value in entry["swept"].items() if not record or key not in row}
    row |= {"target": entry.get("target"), "folder": entry["folder"]}
    if record.get("status") != "finished" or not (directory / "metrics.json").exists():
        return row | {"status": "failed", "error": record.get("error", "the job did not finish")}
    metrics = read_json(directory / "metrics.json")
    scores = {
        f"{part}_{key}": metrics[name][key]
        for part, name in METRIC_SECTIONS.items()
        for key in SCORE_LABELS
    }
    row |= {
        "target": metrics["target"],
        "comparison_key": _make_comparison_key(record, metrics["target"]),
    }
    return row | scores | {"status": "finished", "beats_formula": metrics["verdict"]["better"]}


def _make_comparison_key(record: dict[str, Any], target: str) -> str:
    """A key that is equal for jobs with the same test rows and folds, which are ranked together."""
    settings, data = record["settings"], record["settings"]["data"]
    table = [record["data_checksum"], record["rows_checksum"], data["sheet"], target]
    return repr([table, settings["split"], settings["members"], data["group"], data["time"]])
