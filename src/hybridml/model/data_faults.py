"""Finds the predicted rows that a fault of the data affects, which retraining cannot correct."""

import numpy as np
import pandas as pd

from hybridml.data.screening import detect_sentinels
from hybridml.model.hybrid_model import HybridModel
from hybridml.tables.table import Table

MAX_STOP_RATIO = 0.4  # of an input to its median in training
MIN_OPERATING_RATIO = 0.5  # the same ratio, for every training example of a flow-like input
BLANK_INPUTS = "an input is blank"
# The fault that each part of a row's note indicates.
NOTE_FAULTS = {"last reading is used": BLANK_INPUTS, "too far apart": "the table is too coarse"}


def find_data_faults(
    model: HybridModel, table: Table, notes: pd.Series, is_flagged: np.ndarray
) -> dict[str, np.ndarray]:
    """A mask (rows,) for each fault, by its description. `is_flagged` marks rows out of domain."""
    note_faults = dict(NOTE_FAULTS)
    if stage := model.pipeline.frozen_inputs:
        note_faults |= {
            x: f"'{name}' is frozen" for x, name in zip(stage.notes, stage.columns, strict=True)
        }
    codes, distinct = pd.factorize(notes)
    faults = {
        fault: np.asarray(distinct.str.contains(text, regex=False))[codes]
        for text, fault in note_faults.items()
    }
    if is_flagged.any():
        for fault, mask in _check_inputs(model, table.take(is_flagged)).items():
            faults[fault] = np.zeros_like(is_flagged)
            faults[fault][is_flagged] = mask
    return {fault: mask for fault, mask in faults.items() if mask.any()}


def _check_inputs(model: HybridModel, table: Table) -> dict[str, np.ndarray]:
    """The sentinel codes and the stops, judged against the model's examples of training rows."""
    inputs, timeline, faults = model.pipeline.inputs, model.pipeline.timeline, {}
    is_log = not timeline.continuous if timeline else bool((inputs.table_options or {}).get("time"))
    frame = inputs.read(table)[0]
    for column, examples in zip(inputs.numeric, model.examples.numpy().T, strict=True):
        values, examples = frame[column].to_numpy(), examples[np.isfinite(examples)]
        if not len(examples):
            continue
        reference = np.resize(examples, max(len(values), len(examples)))
        is_code = detect_sentinels(np.r_[reference, np.nan_to_num(values, nan=examples[0])])
        is_code, level = is_code[len(reference) :], np.median(examples)
        faults[f"'{column}' holds a code for no reading (see data.missing_values)"] = is_code
        if is_log and examples.min() > MIN_OPERATING_RATIO * level > 0:
            is_stop = ~is_code & (np.abs(values) < MAX_STOP_RATIO * level)
            faults[f"'{column}' is near zero, as in a stop (see data.where)"] = is_stop
    return faults
