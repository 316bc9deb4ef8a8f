"""Selects the features: `data.features`, or else every column that no other setting names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hybridml.config import limits
from hybridml.config.data import Data
from hybridml.data.inputs import drop_duplicates
from hybridml.data.roles import describe_mixed_values, infer_column_roles
from hybridml.errors import InputError
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.mechanisms.base import Mechanism
from hybridml.physics.mechanisms.formula import Formula
from hybridml.tables.headers import match_column
from hybridml.tables.table import Table


def select_columns(names: Iterable[str]) -> dict[str, Formula]:
    """A feature for each of these columns, as it is."""
    return {name: Formula(quote_name(name), {name: name}, {}) for name in names}


@dataclass(frozen=True)
class Selection:
    formulas: dict[str, Formula]  # the numeric features, by name
    categorical: list[str]
    unused: dict[str, str]  # why each of the other columns is no feature
    order: Sequence[str] = ()  # of the features' columns, numeric and categorical together

    @property
    def numeric_columns(self) -> list[str]:
        return drop_duplicates(
            column for formula in self.formulas.values() for column in formula.columns
        )

    def drop_features(self, reasons: Mapping[str, str]) -> "Selection":
        formulas = {name: f for name, f in self.formulas.items() if name not in reasons}
        order = [column for column in self.order if column not in reasons]
        return Selection(formulas, self.categorical, {**reasons, **self.unused}, order)

    def add_formulas(self, formulas: Mapping[str, Formula]) -> Self:
        return replace(self, formulas={**self.formulas, **formulas})

    def add_categories(self, headers: list[str]) -> Self:
        return replace(self, categorical=drop_duplicates(self.categorical + headers))

    @classmethod
    def from_mechanism(
        cls,
        mechanism: Mechanism,
        learn_arguments: Mapping[str, Formula],
        indicators: Mapping[str, list[str]],
        free_columns: list[str],
    ) -> Self:
        """The features without a residual learner, which only define the domain.

        They are the arguments of `learn`, or else the formula's columns. Balances check their own.
        """
        formulas = learn_arguments or select_columns(mechanism.row_columns)
        categorical = drop_duplicates(header for header, _ in indicators.values())
        unused = dict.fromkeys(free_columns, "the equations do not read it")
        return cls({n: f for n, f in formulas.items() if n not in indicators}, categorical, unused)

    @classmethod
    def from_settings(
        cls,
        table: Table,
        data: Data,
        free: list[str],
        measured: np.ndarray,
        trust_columns: bool = False,
    ) -> Self:
        """`free` lists the columns that no other setting names; `measured` masks the rows to judge.

        With `trust_columns`, a column is a default feature whatever it looks like.
        """
        forced = [table.find_header(name, "data.categorical") for name in data.categorical]
        names, unused = data.features or free, dict.fromkeys(free, "it is not in data.features")
        if not data.features and not trust_columns:
            roles = infer_column_roles(table, data.missing_values, rows=measured)
            names = drop_duplicates(
                [header for header in free if roles[header].is_feature] + forced
            )
            unused = {header: roles[header].reason for header in free}
        limits.check_feature_count(len(names))

        formulas, categorical, order = {}, [], []
        for name in names:
            header = match_column(name, table.headers)
            if header and (header in forced or not table.is_numeric(header, data.missing_values)):
                if header not in forced and (complaint := describe_mixed_values(table, header)):
                    raise InputError(complaint)
                categorical.append(header)
                order.append(header)
            else:
                formulas[header or name] = Formula.from_table(table, name, "data.features")
                if not formulas[header or name].columns:
                    raise InputError(f"data.features: '{name}' reads no column")
                order += formulas[header or name].columns
        if ignored := [header for header in forced if header not in categorical]:
            raise InputError(
                f"data.categorical names '{ignored[0]}', which is not in data.features"
            )
        unused = {header: reason for header, reason in unused.items() if header not in order}
        return cls(formulas, drop_duplicates(categorical), unused, drop_duplicates(order))
