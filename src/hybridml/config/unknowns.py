"""Detects unknown terms and balances in a mechanism's text, which determine how it is fitted."""

import re

NAME = r"(?:[^\W\d]\w*|`(?:[^`]|``)+`)"
RATE = rf"\bd(?:(?P<state>{NAME})|\( *(?P<bracketed>{NAME}) *\)) */ *dt\b"
DEFINED = r"(?= *=(?!=))"
DECLARATION = re.compile(RATE + DEFINED)
GUESS = rf"\b(?i:guess) *\( *(?P<guess>{NAME}) *\){DEFINED}"
EQUATION = rf"(?<![\w.])0(?:\.0*)?{DEFINED}"
LEARN = re.compile(r"(?i)\blearn\s*\(")


def has_balances(text: object) -> bool:
    """Whether a mechanism is a text that declares a state, as in `dX/dt = ...`."""
    return isinstance(text, str) and bool(DECLARATION.search(text))


def has_implicit_equations(text: object) -> bool:
    """Whether a mechanism is a text with a line `0 = ...` or `guess(NAME) = ...`."""
    return isinstance(text, str) and bool(re.search(f"{GUESS}|{EQUATION}", text))


def has_unknowns(text: object) -> bool:
    """Whether a mechanism is a text with a `learn` or a state, which only model=learn fits."""
    return has_balances(text) or (isinstance(text, str) and bool(LEARN.search(text)))
