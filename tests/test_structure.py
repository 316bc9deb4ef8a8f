"""Rules for the package's layout that import-linter cannot express."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import hybridml

KIND_QUERIES = {"has_states", "has_balances", "has_unknowns", "has_implicit_equations"}
KIND_CLASSES = {
    *("Formula", "Balances", "Column", "Function", "Correlation", "TextMechanism"),
    *("AlgebraicPhysics", "DynamicPhysics", "AlgebraicProblem", "DynamicProblem"),
}
ASSEMBLING_MODULES = (
    *("data/definition.py", "data/loading.py"),
    *("estimation/fit.py", "estimation/head.py", "estimation/physics.py"),
)
EXEMPT_MODULES = (
    *("physics/", "model/stages/physics.py", "exporters/"),
    # These read or edit a mechanism's text, or handle a table before any mechanism is bound.
    *("estimation/equations/", "estimation/term_search/", "estimation/wrong_term.py"),
    *("learners/equation/", "config/", "tables/", "estimation/estimator.py"),
    *("cli/table_layout.py", "data/indicators.py"),
)


@pytest.fixture(scope="module")
def nodes_by_path():
    package_directory = Path(hybridml.__file__).parent
    return {
        path.relative_to(package_directory).as_posix(): [
            node
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.ClassDef | ast.Attribute | ast.Call)
        ]
        for path in sorted(package_directory.rglob("*.py"))
    }


def is_kind_query(node):
    if isinstance(node, ast.Attribute):
        return node.attr in KIND_QUERIES
    function = isinstance(node, ast.Call) and getattr(node.func, "id", None)
    if function == "isinstance":
        return any(getattr(x, "id", None) in KIND_CLASSES for x in ast.walk(node.args[1]))
    return function in KIND_QUERIES


def test_no_class_name_is_defined_twice(nodes_by_path):
    paths_by_name = defaultdict(list)
    for path, nodes in nodes_by_path.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name].append(path)
    assert "HybridRegressor" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_only_the_assembling_modules_ask_for_the_kind_of_model(nodes_by_path):
    paths = {path for path, nodes in nodes_by_path.items() if any(map(is_kind_query, nodes))}
    assert {x for x in paths if not x.startswith(EXEMPT_MODULES)} == set(ASSEMBLING_MODULES)
