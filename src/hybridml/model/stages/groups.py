"""The values of the `per_group` constants in each group."""

from collections.abc import Mapping
from dataclasses import field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values, evaluate_node
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Name, Node, make_call, rewrite_tree
from hybridml.tables.headers import match_column
from hybridml.tables.labels import find_label_indices
from hybridml.tables.table import Table

GROUP_INDEX = "(group index)"  # in a batch's values: an index into `labels`, or −1 for a new group


class GroupEffects(Part, tag="group_effects"):
    """A group's value is common + effect, or common · exp(effect) if the lower bound is 0.

    The tensors' first axis is the equations without `learn`, and then each member. The last group
    stands for a new one: its effects are zero, and their covariance is that between groups.
    """

    column: str
    labels: list[str]
    names: list[str]  # of the constants
    bounds: list[list[float | None]]  # low and high for each constant, which clip its values
    effects: Tensor = field(default_factory=torch.Tensor)  # (1 + members, groups + 1, names)
    covariances: Tensor = field(default_factory=torch.Tensor)  # likewise, × names

    @property
    def is_logarithmic(self) -> list[bool]:
        return [low == 0 for low, _ in self.bounds]

    @property
    def symbols(self) -> list[str]:
        """The names under which `extend_system` reads the effects."""
        return [f"({name}: group effect)" for name in self.names]

    @property
    def spreads(self) -> Tensor:
        """(1 + members, names): the standard deviations of the effects between groups."""
        return self.covariances[:, -1].diagonal(0, 1, 2).sqrt()

    def encode_labels(self, labels: pd.Series) -> dict[str, Tensor]:
        return {GROUP_INDEX: torch.from_numpy(find_label_indices(labels, self.labels))}

    def read_indices(self, table: Table) -> dict[str, Tensor]:
        """A table without the group's column is of a new group."""
        header = match_column(self.column, table.headers)
        return self.encode_labels(table.read_labels(header)) if header else {}

    def get_indices(self, values: Values, rows: np.ndarray) -> np.ndarray:
        """The group index of some rows of a batch's `values`."""
        return (
            values[GROUP_INDEX].numpy()[rows] if GROUP_INDEX in values else np.full(len(rows), -1)
        )

    def add_effect(self, name: str, common: Tensor, effect: Tensor) -> Tensor:
        index = self.names.index(name)
        return evaluate_node(self._build_value(index), {name: common, self.symbols[index]: effect})

    def bind_constants(
        self, common: Mapping[str, Tensor], values: Values, members: int | slice
    ) -> dict[str, Tensor]:
        """`common`, with each row's own values for an index or a slice of the first axis."""
        if GROUP_INDEX not in values:
            return dict(common)
        effects = self.effects[members][..., values[GROUP_INDEX], :].unbind(-1)
        pairs = zip(self.names, effects, strict=True)
        return {**common, **{name: self.add_effect(name, common[name], x) for name, x in pairs}}

    def extend_system(self, system: System) -> System:
        """The system with each constant replaced by a term of its common value and its effect."""
        names = {Name(name): f"({name}: group value)" for name in self.names}

        def substitute(node: Node) -> Node:
            return Name(names[node]) if isinstance(node, Name) and node in names else node

        added = {name: self._build_value(index) for index, name in enumerate(names.values())}
        terms = {name: rewrite_tree(term, substitute) for name, term in system.terms.items()}
        return replace(system, terms=added | terms)

    def _build_value(self, index: int) -> Node:
        common, effect = Name(self.names[index]), Name(self.symbols[index])
        low, high = self.bounds[index]
        if self.is_logarithmic[index]:
            value = make_call("*", common, make_call("exp", effect))
        else:
            value = make_call("+", common, effect)
            value = value if low is None else make_call("max", value, low)
        return value if high is None else make_call("min", value, high)
