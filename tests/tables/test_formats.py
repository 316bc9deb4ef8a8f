"""One table gives the same predictions in every format and layout."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import BENCHMARKS, fit_model, make_curved_table
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybridml.errors import InputError
from hybridml.tables.headers import split_unit
from hybridml.tables.reading import Source, read_table

UNITS = {"a": "°C", "b": "m3/h", "y": "kW"}
HEADERS = {name: f"{name} ({unit})" for name, unit in UNITS.items()}
CASES = BENCHMARKS.parent / "cases"
LAYOUTS = ["title", "descriptions", "units row", "logger", "blank row", "statistics", "reversed"]
TEXT = st.tuples(
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("|", "."), (" ", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)


def make_plant_table(rows, seed):
    rng = np.random.default_rng(seed)
    frame = make_curved_table(rows, seed).round(4)
    frame.insert(0, "id", [f"S{i}" for i in range(rows)])
    frame["on"], frame["line"] = rng.random(rows) < 0.5, rng.integers(1, 4, rows)
    frame["sign"] = rng.choice(["+ve", "-ve"], rows)
    frame["y"] += frame["on"] + 0.5 * frame["line"] + (frame["sign"] == "+ve")
    return frame


@pytest.fixture(scope="module")
def model():
    return fit_model(
        make_plant_table(80, 0).rename(columns=HEADERS), {"data.categorical": ["line"]}
    ).model


def apply_layout(frame, layout):
    names, rows = list(frame), frame.astype(object).to_numpy().tolist()

    def make_caption(label, words):
        return [label, *(words.get(name, "-") for name in names[1:])]

    top = [names if "units row" in layout else [HEADERS.get(name, name) for name in names]]
    if "descriptions" in layout:
        top.append(
            make_caption("Tag", {"a": "Jacket temperature", "b": "Coolant flow", "y": "Duty"})
        )
    if "units row" in layout:
        top.append(make_caption("-", UNITS))
    if "logger" in layout:
        top.append(make_caption("-", dict.fromkeys(UNITS, "Avg")))
    if "blank row" in layout:
        rows.insert(3, [])
    if "statistics" in layout:
        rows += [
            make_caption(word, dict.fromkeys(UNITS, 2.5)) for word in ("Mean", "Std Dev", "Max")
        ]
    if "reversed" in layout:
        top, rows = ([row[:1] + row[:0:-1] for row in part] for part in (top, rows))
    return [["Rig 4, spring campaign"], []] * ("title" in layout) + top + rows


def save_table(frame, layout, form):
    if form == "parquet":
        frame.rename(columns=HEADERS).set_index("a (°C)").to_parquet("t.parquet")
        return Path("t.parquet")
    if form == "xlsx":
        rows = [dict(enumerate(row)) for row in apply_layout(frame, layout)]
        pd.DataFrame(rows).to_excel("t.xlsx", header=False, index=False)
        return Path("t.xlsx")
    (delimiter, mark), encoding, newline, quoting = form
    with Path("t.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting)
        for row in apply_layout(frame, layout):
            writer.writerow(str(c).replace(".", mark) if isinstance(c, float) else c for c in row)
    return Path("t.csv")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    form=TEXT | TEXT | st.sampled_from(["xlsx", "parquet"]),
    layout=st.sets(st.sampled_from(LAYOUTS)),
    seed=st.integers(1, 99),
    as_floats=st.booleans(),
)
def test_predictions_are_equal(model, form, layout, seed, as_floats):
    frame = make_plant_table(12, seed)
    expected = model.predict(frame.rename(columns=HEADERS))["prediction"]
    if as_floats:
        frame["line"] = frame["line"].astype(float)
    table = read_table(Source(save_table(frame, layout, form)), model.pipeline.inputs.columns)
    outputs = model.compute_outputs(table)
    assert [table.get_unit(table.find_header(name, "")) for name in UNITS] == list(UNITS.values())
    assert expected.notna().all() and outputs["prediction"].tolist() == expected.tolist()


@pytest.mark.skipif(not CASES.is_dir(), reason="there are no sample files beside the benchmarks")
def test_sample_files_read_as_their_clean_forms():
    cases = json.loads((CASES / "cases.json").read_text())
    with pytest.raises(InputError, match="row 12 has a quote"):
        read_table(Source(CASES / cases.pop("stray_quote")["file"]))
    for name, case in cases.items():
        if case["clean"]:
            table, clean = (read_table(Source(CASES / case[key])) for key in ("file", "clean"))
            assert len(table.cells) == 60, name
            for header in filter(clean.is_numeric, clean.headers):
                read = table.read_numbers(table.find_header(split_unit(header)[0], name))
                # Two files lack readings that their clean forms have.
                rows = np.isfinite(read) & (read != -200)
                assert rows.sum() >= 52 and (read == clean.read_numbers(header))[rows].all(), name
