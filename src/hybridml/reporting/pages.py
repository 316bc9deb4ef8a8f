"""Writes report.html for a run or a sweep, from the files in its directory."""

from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import yaml

from hybridml.files import read_json, write_text
from hybridml.reporting import plots, term_plots, time_plots
from hybridml.reporting.calculator import build_page_script
from hybridml.reporting.constants import format_estimate, format_spread
from hybridml.reporting.ranking import build_sweep_table, format_sweep_rows, list_sweep_remarks
from hybridml.reporting.recommendation import build_recommendation
from hybridml.reporting.redaction import remove_directories
from hybridml.reporting.terminal import (
    format_limit_lines,
    format_number,
    has_baseline,
    list_remarks,
    list_score_rows,
)
from hybridml.tables.captions import append_unit
from hybridml.tables.writing import write_table

MAX_HEAT_MAPS = 6


def write_run_page(directory: Path, record: dict[str, Any]) -> None:
    record = remove_directories(record)
    metrics = read_json(directory / "metrics.json")
    findings = read_json(directory / "findings.json")
    formula_notes = [note for note in metrics["notes"] if "\n" in note]  # a heading and a formula
    sentences = [note for note in metrics["notes"] if note not in formula_notes]
    page = load_template("run.html").render(
        record=record,
        settings=yaml.safe_dump(record["settings"], sort_keys=False, allow_unicode=True),
        metrics=metrics,
        format_estimate=format_estimate,
        format_spread=format_spread,
        recommendation=build_recommendation(metrics, findings["comparison"]),
        script=findings["calculator"] and build_page_script(findings["calculator"]),
        formula_notes=[[line.strip() for line in block.split("\n")] for block in formula_notes],
        scores=list_score_rows(metrics),
        remarks=list_remarks(metrics | {"notes": sentences}, with_limits=False),
        is_compared=has_baseline(metrics),
        format_limit_lines=format_limit_lines,
        **findings,
    )
    write_text(directory / "report.html", page)


def write_sweep_files(directory: Path) -> None:
    """Write results.csv and report.html."""
    table = build_sweep_table(directory)
    write_table([table], directory / "results.csv")
    page = load_template("sweep.html").render(
        rows=format_sweep_rows(table),
        job_directories=table["folder"].where(table["status"] == "finished", None).tolist(),
        remarks=list_sweep_remarks(table),
        grids=_build_heat_map_grids(table),
    )
    write_text(directory / "report.html", page)


def _build_heat_map_grids(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The best validation MAE for each pair of swept keys."""
    scored = table[table["validation_mae"].notna()].astype({"validation_mae": float})
    keys = table.attrs["swept"]
    grids = []
    for pair in list(combinations(keys, 2))[:MAX_HEAT_MAPS] or [("", key) for key in keys]:
        labels = [
            (scored[k].map(format_number) if k else scored["status"].str[:0]).rename(k)
            for k in pair
        ]
        grid = scored.groupby(labels)["validation_mae"].min().unstack()
        grids.append(
            grid.sort_index(key=_to_numeric_index).sort_index(axis=1, key=_to_numeric_index)
        )
    return [grid for grid in grids if grid.size]


def _to_numeric_index(labels: pd.Index) -> pd.Index:
    return pd.Index(pd.to_numeric(labels, errors="coerce"))


@cache
def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hybridml.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": format_number, "with_unit": append_unit}
    modules = {"plots": plots, "term_plots": term_plots, "time_plots": time_plots}
    return environment.get_template(name, globals=modules)
