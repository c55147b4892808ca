"""Fits a residual quantisation codebook to a vector column."""

import numpy as np
from duckdb import DuckDBPyConnection
from scipy.cluster.vq import kmeans, vq
from scipy.linalg import eigh

from dien_core.arrays import Floats
from dien_core.errors import Parameter, UserError
from dien_core.vectors import encode_vector, to_bfloat16, to_float32
from dien_model.features.fields import MAX_VALUES
from dien_model.features.vectors import Codebook
from dien_tables import Table

_SAMPLE_ROWS = 10_000
_MAX_COMPONENTS = 32
_MAX_CENTROIDS = 64
_MIN_RESIDUAL_VARIANCE = 0.05  # as a fraction. Further levels would only identify items, as their ids do


def fit_codebook(db: DuckDBPyConnection, table: Table, name: str, earlier: Codebook | None) -> Codebook | None:
    """Return None for constant vectors. An `earlier` codebook is kept, as the inherited weights depend on it."""
    column, rows = table.vectors[name], table.dated or table.name
    sample = f"SELECT rowid FROM {rows} WHERE len({column}) > 0 ORDER BY hash(rowid) LIMIT {_SAMPLE_ROWS}"
    vectors = db.execute(f"SELECT {column} FROM {rows} WHERE rowid IN ({sample}) ORDER BY rowid").fetchnumpy()[column]
    if earlier and len(vectors) and len(vectors[0]) != earlier.length:
        raise UserError(
            f"{table.source}: {name!r} has {len(vectors[0]):,} numbers, but the earlier version's has "
            f"{earlier.length:,}. Train without ",
            Parameter("start"),
        )
    if earlier or not len(vectors):
        return earlier
    vectors_ND = to_float32(to_bfloat16(np.stack(list(vectors)))).astype(np.float64)
    length, mean_D = vectors_ND.shape[1], vectors_ND.mean(0)
    vectors_ND -= mean_D
    variances_A, axes_DA = eigh(
        vectors_ND.T @ vectors_ND, subset_by_index=(max(length - _MAX_COMPONENTS, 0), length - 1)
    )
    if not variances_A.sum() > 0:
        return None
    axes_DA = _round_to_bfloat16(axes_DA / np.sqrt(variances_A.sum() / len(vectors)))  # scale to a total variance of 1
    residual_NA, rng = vectors_ND @ axes_DA, np.random.default_rng(0)
    # Few enough centroids that each has many training vectors.
    centroids = int(np.clip(len(vectors) ** 0.5 / 2, 2, _MAX_CENTROIDS))
    levels: list[str] = []
    while len(levels) < MAX_VALUES and residual_NA.var(0).sum() > _MIN_RESIDUAL_VARIANCE:
        initial_KA = rng.permutation(np.unique(residual_NA, axis=0))[:centroids]
        centroids_KA = _round_to_bfloat16(kmeans(residual_NA, initial_KA, thresh=1e-4)[0])
        residual_NA -= centroids_KA[vq(residual_NA, centroids_KA)[0]]
        levels.append(encode_vector(centroids_KA))
    return Codebook(length=length, axes=encode_vector(axes_DA.T), mean=(mean_D @ axes_DA).tolist(), levels=levels)


def _round_to_bfloat16(matrix: Floats) -> Floats:
    return to_float32(to_bfloat16(matrix)).astype(np.float64)
