"""The rule for whether a row with readable cells can be trained on or predicted."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from hybridml.data.messages import RowMessages

NO_FINITE_MECHANISM = "the mechanism gives no finite value"


def is_finite(values: Tensor) -> Tensor:
    return values * 0 == 0  # ONNX has no float64 form of torch.isfinite


def find_invalid_rows(
    features: Mapping[str, Tensor], mechanism: Tensor | None, ratio: bool = False
) -> dict[str, Tensor]:
    """A mask (rows,) for each reason, from the numeric features by name and the mechanism."""
    masks = {f"{name} gives no finite value": ~is_finite(x) for name, x in features.items()}
    if mechanism is not None:
        masks[NO_FINITE_MECHANISM] = ~is_finite(mechanism)
        if ratio:
            masks["a ratio needs a positive mechanism"] = mechanism <= 0
    return masks


def add_invalid_rows(errors: RowMessages, masks: Mapping[str, Tensor]) -> None:
    """Add each reason to the rows of its mask that have no error yet."""
    is_valid = ~errors.mask
    for reason, mask in masks.items():
        errors.add(is_valid & np.asarray(mask), reason)
