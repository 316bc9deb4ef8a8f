"""Finds replicates: rows whose inputs are identical, or far closer than other rows' are.

Replicates share their batch's error. If a split separated them, a model that only memorises each
batch would appear to beat the formula.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree

from hybridml.data.roles import infer_column_roles
from hybridml.data.scaling import compute_centre_and_spread, needs_log_transform
from hybridml.errors import InputError
from hybridml.tables.labels import canonicalize_labels
from hybridml.tables.table import MissingValues, Table

MIN_CLUSTERS = 5  # fewer clusters are operating points, and not batches
MIN_REPLICATES = 10
MAX_SEARCH_ROWS = 50_000  # a larger table is searched for identical rows only
MAX_PRINCIPAL_AXES = 6
NEIGHBOUR_COUNT = 8
RADII = 0.5 / 2 ** np.arange(0, 16, 0.5)  # in standard deviations
MAX_SCATTER = 0.15  # of a column within its clusters, in standard deviations
# In a table up to this size, one column may differ among the replicates, such as the room's
# temperature.
SMALL_ROWS, SMALL_COLUMNS = 2_000, 12


def select_input_columns(
    table: Table, ignored: Iterable[str], missing: MissingValues
) -> pd.DataFrame:
    """Every column of measurements or categories, whether or not a model will use it."""
    roles, ignored = infer_column_roles(table, missing), set(ignored)
    columns = {}
    for header in sorted(set(roles) - ignored, key=str.casefold):
        if roles[header].kind == "category":
            columns[header] = canonicalize_labels(table.read_labels(header, missing)).to_numpy()
        elif roles[header].kind == "number":
            with suppress(InputError):  # an ambiguous number matters only to a job that reads it
                columns[header] = table.read_numbers(header, missing)
    return pd.DataFrame(columns, pd.RangeIndex(len(table.cells)), copy=False)


def find_replicates(inputs: pd.DataFrame, truth: np.ndarray) -> np.ndarray:
    """A label for each row, which its replicates share. It does not depend on the rows' order.

    `truth` is used only if the inputs have too few distinct rows, or are all categorical.
    """
    if inputs.select_dtypes(float).shape[1]:
        hashes = pd.util.hash_pandas_object(inputs, index=False).to_numpy()
        distinct, indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if len(distinct) >= MIN_CLUSTERS:
            clusters = _cluster_near_duplicates(inputs.iloc[indices])
            return hashes if clusters is None else clusters[inverse]
    return pd.util.hash_pandas_object(inputs.assign(**{" truth": truth}), index=False).to_numpy()


def _cluster_near_duplicates(inputs: pd.DataFrame) -> np.ndarray | None:
    if not MIN_REPLICATES < len(inputs) <= MAX_SEARCH_ROWS:
        return None
    points = np.stack([_standardise_column(column) for _, column in inputs.items()], 1)
    row_count, column_count = points.shape
    clusters = _find_tight_clusters(points)
    if clusters is None and row_count <= SMALL_ROWS and 3 <= column_count <= SMALL_COLUMNS:
        for column in range(column_count):
            other_columns = np.delete(points, column, 1)
            labels = _find_tight_clusters(other_columns)
            # Without one factor, a factorial design also forms clusters, but on few levels.
            level_counts = np.array([len(np.unique(values)) for values in other_columns.T])
            if labels is not None and (level_counts > labels.max() / 2).sum() >= 2:
                return labels
    return clusters


def _standardise_column(column: pd.Series) -> np.ndarray:
    if column.dtype.kind != "f":
        return pd.factorize(column, sort=True)[0].astype(float)  # two labels are never near
    values = column.fillna(column.median()).fillna(0).to_numpy()
    values = np.log(values) if needs_log_transform(values) else values
    centre, spread = compute_centre_and_spread(values)
    return (values - centre) / spread


def _find_tight_clusters(points: np.ndarray) -> np.ndarray | None:
    """Single-linkage clusters at a radius that can be doubled with few further merges.

    Among scattered points, doubling any radius merges about as many again. Only replicates leave
    such a gap between the distances within clusters and those between them.
    """
    row_count = len(points)
    axes = np.linalg.eigh(points.T @ points)[1][:, -MAX_PRINCIPAL_AXES:]
    reduced = points @ axes
    distances, neighbours = KDTree(reduced).query(reduced, NEIGHBOUR_COUNT, distance_upper_bound=1)
    is_near = np.isfinite(distances)
    links = (is_near.nonzero()[0], neighbours[is_near])
    # The offset keeps zero distances, which a sparse graph would read as no edge.
    graph = coo_array((distances[is_near] + 1e-12, links), (row_count, row_count))
    forest = minimum_spanning_tree(graph)
    for radius in RADII:
        merge_count, doubled_count = ((forest.data <= r).sum() for r in (radius, 2 * radius))
        cluster_count = row_count - merge_count
        is_valid = (
            merge_count >= max(MIN_REPLICATES, row_count / 10) and cluster_count >= MIN_CLUSTERS
        )
        if is_valid and doubled_count - merge_count <= min(merge_count, cluster_count) / 4:
            labels = connected_components(forest - forest * (forest > radius), directed=False)[1]
            centres = pd.DataFrame(points).groupby(labels).transform("mean").to_numpy()
            if (((points - centres) ** 2).sum(0) / merge_count).max() <= MAX_SCATTER**2:
                return labels
    return None
