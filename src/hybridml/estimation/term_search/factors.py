"""Writes a learned factor on one named term or fitted constant into the user's equations."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hybridml.data.dataset import Dataset
from hybridml.data.selection import Selection, select_columns
from hybridml.physics.expressions.parsing import Statement, format_rate_name, parse_statements
from hybridml.physics.expressions.text import format_statement
from hybridml.physics.expressions.tree import (
    Learn,
    Name,
    Node,
    find_dependencies,
    make_call,
    rewrite_tree,
    walk_tree,
)
from hybridml.physics.mechanisms.arguments import extract_learn_arguments
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.formula import Formula

MAX_CANDIDATE_ARGUMENTS = 40


@dataclass(frozen=True)
class LearnedFactor:
    """exp(learn(arguments)) on a term or a constant. `term` is None for a formula's bare result."""

    term: str | None
    arguments: tuple[Name, ...]


class EquationEditor:
    """The equations of a dataset, whose mechanism is a text without `learn`."""

    def __init__(self, dataset: Dataset, constants: Collection[str]) -> None:
        """`constants` are the names of those that are fitted."""
        mechanism = dataset.mechanism
        assert isinstance(mechanism, Formula | Balances)
        self.dataset, self.mechanism, self.constants = dataset, mechanism, constants
        self.statements = parse_statements(mechanism.text)
        # A formula's last statement is its result, and balances have none.
        self.results = self.statements[-1:] if isinstance(mechanism, Formula) else []
        self.terms = {str(s.name): s.value for s in self.statements if s.role != "equation"}
        nodes = (node for s in self.statements for node in walk_tree(s.value))
        self.reads = [node for node in nodes if isinstance(node, Name)]
        self.names = {*self.terms, *(node.name for node in self.reads)}
        unread = set(dataset.inputs.required_numeric) - {*mechanism.columns, *self.names}
        self.other_columns = [c for c in dataset.selection.numeric_columns if c in unread]

    def list_factors(self) -> list[LearnedFactor]:
        """One for each term and constant, with every argument that it may read.

        Of several with the same effect, the earliest is the most specific.
        """
        equations = [s for s in self.statements if s.role == "term"]
        rates = [s.name for s in equations if s.state and s.name == format_rate_name(s.state)]
        terms = [s.name for s in equations if not s.state]
        terms.sort(key=lambda name: len(self._find_dependencies(str(name)) & self.terms.keys()))
        results = [s.name for s in self.results]
        terms = [name for name in terms if name not in results]
        if not terms and not self.constants and not rates:
            return []
        results = [name for name in results if self.statements[-1].role == "term"]
        names = [*terms, *self.constants, *rates, *results]
        return [LearnedFactor(name, self._list_arguments(name)) for name in names]

    def is_derived(self, argument: Name) -> bool:
        """Whether the argument is a named term, and not an input, a state or an unknown."""
        return any(s.name == argument.name and s.role == "term" for s in self.statements)

    def write_statements(self, factor: LearnedFactor) -> list[Statement]:
        """The equations with the factor."""

        def multiply(node: Node) -> Node:
            return make_call("*", node, make_call("exp", Learn(0, factor.arguments)))

        if factor.term not in self.constants:
            return [
                replace(s, value=multiply(s.value)) if s.name == factor.term else s
                for s in self.statements
            ]
        constant, added = Name(str(factor.term)), []
        scaled = multiply(constant)
        if self.reads.count(constant) > 1:  # each `learn` is independent, so they share a term
            name = f"{constant.name}_learned"
            while name in self.names or name in self.dataset.frame:
                name += "_"
            added, scaled = [Statement(name, scaled, 0)], Name(name)
        return added + [
            replace(s, value=rewrite_tree(s.value, lambda x: scaled if x == constant else x))
            for s in self.statements
        ]

    def list_changed_lines(self, factor: LearnedFactor) -> list[str]:
        statements = self.write_statements(factor)
        return [format_statement(s) for s in statements if s not in self.statements]

    def write_mechanism(
        self, factor: LearnedFactor, columns: Collection[str]
    ) -> Formula | Balances:
        """The mechanism with the factor, and with `columns` as further inputs."""
        text = "\n".join(map(format_statement, self.write_statements(factor)))
        bindings = self.mechanism.bindings | {column: column for column in columns}
        return replace(self.mechanism, text=text, bindings=bindings)

    def create_dataset(self, factor: LearnedFactor) -> Dataset:
        """The dataset for the equations with the factor, and no residual learner.

        The user did not choose the term, so a formula's other columns still limit the domain.
        """
        columns = [column for column in self.other_columns if Name(column) in factor.arguments]
        mechanism = self.write_mechanism(factor, columns)
        features = {}
        if isinstance(mechanism, Formula):
            features = extract_learn_arguments(mechanism) | select_columns(mechanism.columns)
        unused = [*self.dataset.selection.order, *self.dataset.selection.unused]
        selection = Selection.from_mechanism(mechanism, features, {}, unused)
        dataset = replace(self.dataset, mechanism=mechanism, physics_selection=selection)
        return dataset.drop_features()

    def _find_dependencies(self, name: str) -> set[str]:
        """The name and all that it reads. An algebraic unknown reads only its guess."""
        return set(find_dependencies([Name(name)], self.terms))

    def _list_arguments(self, term: str | None) -> tuple[Name, ...]:
        mechanism = self.mechanism
        inputs = [
            x for x in self.reads if mechanism.bindings.get(x.name) in mechanism.required_columns
        ]
        variables = [s.state for s in self.statements if s.state]
        variables += [str(s.name) for s in self.statements if s.role == "guess"]
        statements = self.statements[: len(self.statements) - len(self.results)]
        derived = [str(s.name) for s in statements if s.role == "term" and not s.state]
        names = [*variables, *self.other_columns, *derived]
        arguments = dict.fromkeys([*inputs, *map(Name, names)])
        acyclic = (x for x in arguments if term not in self._find_dependencies(x.name))
        return tuple(acyclic)[:MAX_CANDIDATE_ARGUMENTS]
