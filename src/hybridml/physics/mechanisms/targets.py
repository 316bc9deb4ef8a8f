"""Decides whether one fit of a mechanism predicts several targets."""

from hybridml.config.data import Data
from hybridml.config.unknowns import has_balances
from hybridml.physics.expressions.parsing import parse_statements
from hybridml.tables.headers import split_unit


def shares_targets(data: Data, spec: object) -> bool:
    """Whether one fit of the mechanism `spec` predicts all of `data.target`."""
    return has_balances(spec) or bool(find_target_terms(data))


def find_target_terms(data: Data) -> list[str]:
    """`match_target_terms`, if one fit predicts them all. Lags and feedback need a fit for each."""
    return [] if data.lags or data.delay else match_target_terms(data)


def match_target_terms(data: Data) -> list[str]:
    """The term of each target, if a formula with constants names all of several; or else none."""
    targets, text = list(dict.fromkeys(data.target or [])), data.mechanism
    if len(targets) < 2 or not isinstance(text, str) or not data.constants or has_balances(text):
        return []
    names = [statement.name for statement in parse_statements(text)]
    terms = [next((n for n in (x, split_unit(x)[0]) if n in names), "") for x in targets]
    return terms if all(terms) else []
