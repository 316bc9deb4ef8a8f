"""Gives each `learn(...)` of a mechanism the lags of the columns that its arguments read."""

from collections.abc import Sequence
from dataclasses import replace

from hybridml.config.unknowns import LEARN
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import WindowSymbol, find_dependencies
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.base import Mechanism
from hybridml.physics.mechanisms.formula import Formula


def list_learn_columns(mechanism: Mechanism) -> list[str]:
    return list(dict.fromkeys(c for columns in _list_columns_by_call(mechanism) for c in columns))


def add_learn_arguments(mechanism: Mechanism, lags: Sequence[tuple[str, int, int]]) -> Mechanism:
    """`lags` holds the column, lag and width of each window, which is bound to its own name."""
    assert isinstance(mechanism, Formula | Balances)
    windows = [WindowSymbol.from_column(*lag) for lag in lags]
    prefixes = (
        "".join(f"{to_text(window)}, " for window in windows if window.column in columns)
        for columns in _list_columns_by_call(mechanism)
    )
    text = LEARN.sub(lambda call: call[0] + next(prefixes), mechanism.text)
    bindings = mechanism.bindings | {window.name: window.name for window in windows}
    return replace(mechanism, text=text, bindings=bindings)


def _list_columns_by_call(mechanism: Mechanism) -> list[list[str]]:
    if not isinstance(mechanism, Formula | Balances):
        return []
    equations = mechanism.system if isinstance(mechanism, Balances) else mechanism.expression
    return [
        [
            mechanism.bindings[n]
            for n in find_dependencies(call.arguments, equations.terms)
            if n in mechanism.bindings
        ]
        for call in equations.learned
    ]
