"""Trains trees with LightGBM or scikit-learn, and converts them to the tensors of a Forest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge

from hybridml.learners.lightgbm_adapter import get_canonical_names
from hybridml.model.predictors import Forest
from hybridml.stats.sampling import subsample_evenly

MAX_LEAVES = 4_096  # of an extra tree: it bounds the saved model on a large table
ROWS_PER_TREE = 16_384
STOPPING_ROWS = 4_096
COMPARED_ROWS = 64
UNSUPPORTED_OPTIONS = {
    "num_iterations": "set model.trees",
    "early_stopping_round": "a fold stops at the round that was best on the other folds",
    "metric": "the number of rounds is always chosen by MAE",
    "categorical_feature": "a column of labels is encoded before LightGBM sees it",
    "zero_as_missing": "the trees see centred inputs, in which zero is the mean",
    "linear_tree": "a saved tree has constant leaves; try model.linear_base=true",
}


class Tree(NamedTuple):
    """Arrays over nodes, the root first. A leaf's branches point at itself."""

    feature: np.ndarray
    threshold: np.ndarray
    branches: np.ndarray  # (nodes, 2)
    value: np.ndarray
    depth: int


@dataclass(frozen=True)
class TreeTrainingTask:
    """The data and settings that all trainers of one fit share."""

    x: np.ndarray  # (rows, n) float32
    y: np.ndarray
    directions: np.ndarray  # (n,): 1 or −1 for a column that the trees must rise or fall with
    linear: np.ndarray  # (n,): a mask of the columns of the linear model under the trees
    options: dict[str, Any]
    seed: int
    check_time: Callable[[], None]


class TreeTrainer(ABC):
    """Fits trees, on `rows`, to the residual of a linear model or of a constant."""

    def __init__(self, tree_task: TreeTrainingTask, rows: np.ndarray) -> None:
        self.tree_task, self.x, self.rows = tree_task, tree_task.x, rows
        self.slopes = np.zeros(tree_task.x.shape[1])
        self.intercept = float(np.median(tree_task.y[rows]))
        if tree_task.linear.any():
            ridge = Ridge(1.0).fit(
                tree_task.x[rows][:, tree_task.linear].astype(float), tree_task.y[rows]
            )
            self.slopes[tree_task.linear], self.intercept = ridge.coef_, float(ridge.intercept_)
        self.y = tree_task.y - tree_task.x @ self.slopes - self.intercept

    @abstractmethod
    def train_trees(
        self, tree_count: int, validation_rows: np.ndarray | None = None
    ) -> list[float]:
        """Train `tree_count` trees. Boosting returns the MAE on `validation_rows` after each."""

    @abstractmethod
    def extract_trees(self, tree_count: int) -> list[Tree]:
        """The first `tree_count` trees, with values that add up to the prediction."""

    @abstractmethod
    def predict(self, x: np.ndarray, tree_count: int) -> np.ndarray:
        """The library's prediction from the first `tree_count` trees."""

    def train_forest(self, tree_count: int) -> Forest:
        self.train_trees(tree_count)
        return self.create_forest(tree_count)

    def create_forest(self, tree_count: int) -> Forest:
        """The first `tree_count` trees as tensors, checked against the library on some rows."""
        forest = self._concatenate_trees(self.extract_trees(tree_count))
        x = self.x[subsample_evenly(self.rows, COMPARED_ROWS)]
        expected = self.predict(x, tree_count) + x @ self.slopes + self.intercept
        if not np.allclose(forest(torch.tensor(x).double())[0], expected, rtol=1e-4, atol=1e-4):
            raise ValueError("the library's prediction is not the plain sum of its trees' leaves")
        return forest

    def _concatenate_trees(self, trees: list[Tree]) -> Forest:
        roots = np.cumsum([0, *(len(tree.value) for tree in trees[:-1])])
        exact = np.concatenate([tree.threshold for tree in trees])
        # Rounding down keeps `x > threshold` the same for every float32 x.
        threshold = exact.astype(np.float32)
        threshold = np.where(threshold > exact, np.nextafter(threshold, -np.inf), threshold)
        branches = [tree.branches + root for tree, root in zip(trees, roots, strict=True)]
        return Forest(
            slopes=torch.tensor(self.slopes),
            intercept=torch.tensor(self.intercept, dtype=torch.float64),
            roots=torch.from_numpy(roots).int(),
            feature=torch.from_numpy(np.concatenate([tree.feature for tree in trees])).int(),
            threshold=torch.from_numpy(threshold),
            branches=torch.from_numpy(np.concatenate(branches)).int(),
            value=torch.from_numpy(np.concatenate([tree.value for tree in trees])).float(),
            depth=max(tree.depth for tree in trees),
        )


class ExtraTreesTrainer(TreeTrainer):
    """scikit-learn's extremely randomised trees."""

    def train_trees(
        self, tree_count: int, validation_rows: np.ndarray | None = None
    ) -> list[float]:
        rows, tree_task = len(self.rows), self.tree_task
        options: dict[str, Any] = {
            "min_samples_split": max(2, 2 * min(rows, ROWS_PER_TREE) // MAX_LEAVES),
            "random_state": tree_task.seed,
        }
        if rows > ROWS_PER_TREE:
            options |= {"bootstrap": True, "max_samples": ROWS_PER_TREE}
        options |= tree_task.options
        if tree_task.directions.any():
            options["monotonic_cst"] = tree_task.directions
        self.estimator = ExtraTreesRegressor(tree_count, warm_start=True, **options)
        x, y = self.x[self.rows], self.y[self.rows]
        # Warm starts give the same trees, and allow a deadline check between stages.
        for count in np.linspace(0, tree_count, min(tree_count, 1 + rows // 1_000) + 1)[1:]:
            tree_task.check_time()
            self.estimator.set_params(n_estimators=int(count)).fit(x, y)
        return []

    def extract_trees(self, tree_count: int) -> list[Tree]:
        trees = []
        for estimator in self.estimator.estimators_:
            tree = estimator.tree_
            branches = np.stack([tree.children_left, tree.children_right], 1)
            branches = np.where(branches < 0, np.arange(len(branches))[:, None], branches)
            value = tree.value.ravel() / tree_count
            trees.append(
                Tree(tree.feature.clip(0), tree.threshold, branches, value, tree.max_depth)
            )
        return trees

    def predict(self, x: np.ndarray, tree_count: int) -> np.ndarray:
        return self.estimator.predict(x)


class BoostedTreesTrainer(TreeTrainer):
    """LightGBM's gradient-boosted trees."""

    def train_trees(
        self, tree_count: int, validation_rows: np.ndarray | None = None
    ) -> list[float]:
        rows = len(self.rows)
        options = {
            "num_leaves": int(np.clip(rows**0.5 / 2, 6, 64)),
            "min_data_in_leaf": int(np.clip(rows / 200, 2, 20)),
            "learning_rate": 0.06,
            "bagging_fraction": 0.8,
            "bagging_freq": int(rows >= 10),
            "feature_fraction_bynode": 0.5,
            "min_data_in_bin": 1,
            "metric": "l1",
            "seed": self.tree_task.seed,
            "num_threads": 1,
            "deterministic": True,
            "force_col_wise": True,
            "feature_pre_filter": False,
            "verbosity": -1,
        } | _canonicalize_options(self.tree_task.options)
        if self.tree_task.directions.any():
            options["monotone_constraints"] = self.tree_task.directions.tolist()
        training = lightgbm.Dataset(self.x[self.rows], self.y[self.rows])
        validation_sets = []
        if validation_rows is not None:
            validation_rows = subsample_evenly(validation_rows, STOPPING_ROWS)
            validation_sets = [
                training.create_valid(self.x[validation_rows], self.y[validation_rows])
            ]
        record: dict[str, Any] = {}
        callbacks = [lightgbm.record_evaluation(record), lambda _: self.tree_task.check_time()]
        self.estimator = lightgbm.train(
            options, training, tree_count, validation_sets, callbacks=callbacks
        )
        return record["valid_0"]["l1"] if validation_sets else []

    def extract_trees(self, tree_count: int) -> list[Tree]:
        dump = self.estimator.dump_model(num_iteration=int(tree_count))
        return [_flatten_tree(tree["tree_structure"]) for tree in dump["tree_info"]]

    def predict(self, x: np.ndarray, tree_count: int) -> np.ndarray:
        return np.asarray(self.estimator.predict(x, num_iteration=int(tree_count), num_threads=1))


def _canonicalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options`. LightGBM ignores an unknown name, and an alias of a name that is set."""
    canonical_names = get_canonical_names()
    for key, value in options.items():
        if key not in canonical_names:
            hint = "".join(
                f"; did you mean {x}?" for x in get_close_matches(key, canonical_names, 1)
            )
            raise ValueError(f"LightGBM has no option '{key}'{hint}")
        if value is not False and (reason := UNSUPPORTED_OPTIONS.get(canonical_names[key])):
            raise ValueError(f"{key} cannot be set: {reason}")
    return {canonical_names[key]: value for key, value in options.items()}


def _flatten_tree(root: dict[str, Any]) -> Tree:
    nodes, depths, branches = [root], [0], []
    for index, node in enumerate(nodes):  # breadth-first: the loop appends to `nodes`
        if "left_child" in node:
            branches.append((len(nodes), len(nodes) + 1))
            nodes += [node["left_child"], node["right_child"]]
            depths += [depths[index] + 1] * 2
        else:
            branches.append((index, index))
    feature, threshold, value = (
        np.array([node.get(key, 0) for node in nodes])
        for key in ("split_feature", "threshold", "leaf_value")
    )
    return Tree(
        feature, threshold.astype(float), np.array(branches), value.astype(float), depths[-1]
    )
