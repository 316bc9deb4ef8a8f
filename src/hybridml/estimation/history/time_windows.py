"""Configures a sequence network to read each row's past instead of its sorted neighbours."""

from dataclasses import replace

from hybridml.config import limits
from hybridml.config.settings import Model
from hybridml.data.windows import LagWindow
from hybridml.errors import InputError
from hybridml.physics.mechanisms.formula import Formula

RPCATE = "hybridml.networks.rpcate.RPCATE"
MIN_BATCH_WINDOWS = 32  # in a batch


def get_window_length(model: Model) -> int:
    """How many rows the model reads at once, or 0 if it is no sequence network."""
    section = model.model_dump()
    network = section.get("network") or {}
    if network.get("_target_") == RPCATE:
        return int(network.get("w") or 25)  # the ablation without attention has no window
    return int(section.get("window") or 0)


def as_time_windows(
    formulas: dict[str, Formula], windows: dict[str, LagWindow], model: Model, window_length: int
) -> tuple[dict[str, Formula], dict[str, LagWindow], Model]:
    """Each feature at `window_length` rows, oldest first, with its columns and its model."""
    if window_length * len(formulas) > limits.MAX_FEATURES:
        raise InputError(
            f"{len(formulas)} features over {window_length} rows exceed the limit of "
            f"{limits.MAX_FEATURES} features; lower w or data.lags"
        )
    unfolded, columns = {}, dict(windows)
    for lag in range(window_length - 1, 0, -1):
        for name, formula in formulas.items():
            lagged_windows = {
                symbol: windows[column]._replace(lag=windows[column].lag + lag)
                for symbol, column in formula.bindings.items()
            }
            columns |= {window.name: window for window in lagged_windows.values()}
            bindings = {symbol: window.name for symbol, window in lagged_windows.items()}
            unfolded[LagWindow(name, lag).name] = replace(formula, bindings=bindings)
    if len(unfolded | formulas) < window_length * len(formulas):
        raise InputError(f"model={model.name} already reads lags; remove those in data.features")

    section = model.model_dump()
    network = section["network"] | {"time_window": [window_length, len(formulas)]}
    if network.get("w"):
        network["w"] = window_length
    if section["window"] is None:  # RP-CATE's batch size is in rows
        windows_in_batch = max(
            section["training"]["batch_rows"] // window_length, MIN_BATCH_WINDOWS
        )
        section["training"] = section["training"] | {"batch_rows": windows_in_batch}
    return unfolded | formulas, columns, Model.parse(section | {"network": network, "window": None})
