"""Lets `learn(...)` read a category, as one indicator column for each of its levels."""

import re

import pandas as pd

from hybridml.config.data import Data
from hybridml.config.unknowns import NAME, has_unknowns
from hybridml.data.features import Categories
from hybridml.data.splits import SplitPlan
from hybridml.physics.expressions.parsing import parse_statements
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.expressions.tree import Name, collect_learn_calls
from hybridml.tables.headers import match_column
from hybridml.tables.table import Table


def expand_categories(
    table: Table, text: str | None, data: Data, plan: SplitPlan
) -> tuple[str | None, dict[str, list[str]], pd.DataFrame]:
    """Replace each categorical argument of a `learn` by its indicators.

    Returns the new text, the column and level of each indicator by its name, and the indicators'
    values, indexed by position in the table.
    """
    indicators: dict[str, list[str]] = {}
    values = pd.DataFrame(index=range(len(table.cells)))
    if text is None or not has_unknowns(text):
        return text, indicators, values
    statements = parse_statements(text)
    defined = {*data.constants, *(line.state or line.name for line in statements)}
    declared = [table.find_header(name, "data.categorical") for name in data.categorical]
    calls = collect_learn_calls(line.value for line in statements)
    symbols = [node.name for call in calls for node in call.arguments if isinstance(node, Name)]
    replacements: dict[str, str] = {}
    for symbol in symbols:
        if symbol in defined or not table.has_column(symbol):
            continue
        header = table.find_header(symbol, "data.mechanism")
        if header == match_column(str(data.time), table.headers):
            continue
        if header in declared or not table.is_numeric(header, data.missing_values):
            labels = table.read_labels(header, data.missing_values)
            categories = Categories.fit(labels[plan.training_rows & (labels != "").to_numpy()])
            names = [f"{header}={level}" for level in categories.levels]
            values[names] = categories.encoding[categories.encode_labels(labels)].numpy()
            values.loc[(labels == "").to_numpy(), names] = float("nan")
            indicators |= {n: [header, x] for n, x in zip(names, categories.levels, strict=True)}
            replacements |= dict.fromkeys(
                [symbol, quote_name(symbol)], ", ".join(map(quote_name, names))
            )
    text = re.sub(NAME, lambda token: replacements.get(token[0], token[0]), text)
    return text, indicators, values
