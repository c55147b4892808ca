"""Embedding lookups and matrix products of the CPU kernel, for one vector or a block with one ad per SIMD lane.

They load and store full registers, so their arrays need padding rows and columns, whose results are unused.
"""

import numpy as np

from dien_core.arrays import Codes, Floats, Ints
from dien_model.features.fields import FRACTION_UNIT, PADDING
from dien_model.kernels.jit import jit_no_alloc
from dien_model.kernels.simd import FEATURES, REGISTER_LANES, broadcast, fill, load, prefetch, store, transpose

LANES = 2 * REGISTER_LANES  # ads per block
UNITS = 10 if "+avx512f" in FEATURES else 5  # output rows per register tile in `matmul`
VECTOR_TILE = 7 * REGISTER_LANES  # outputs per register tile in `apply_linear`
TILE = UNITS * LANES
SLOT, WIDTH, UNKNOWN, ROW_COUNT, INTERPOLATED = range(5)  # columns of `fields_F5`


@jit_no_alloc
def embed_fields(table_ND: Floats, fields_F5: Ints, codes_S: Codes, vector_E: Floats) -> None:
    """Equivalent to `FieldEmbedding`. May write up to `REGISTER_LANES` values past the last field of `vector_E`."""
    size = table_ND.shape[1]
    for f in range(len(fields_F5)):
        first_slot, field_D, count = fields_F5[f, SLOT], vector_E[f * size :], 0
        for slot in range(first_slot, first_slot + fields_F5[f, WIDTH]):
            if codes_S[slot] == PADDING:
                continue
            count += 1
            row, fraction = max(codes_S[slot], fields_F5[f, UNKNOWN]), np.float32(1) / np.float32(count)  # running mean
            if fields_F5[f, INTERPOLATED] and count > 1:
                row = max(codes_S[first_slot], fields_F5[f, UNKNOWN]) + 1
                fraction = np.float32(-codes_S[slot] / FRACTION_UNIT)
            if row >= len(table_ND):
                raise IndexError("embedding index is out of range for the embedding table")
            vector_size = size if row + REGISTER_LANES < len(table_ND) else 0  # a load may overrun the row
            for d in range(0, vector_size, REGISTER_LANES):
                value = load(table_ND, (row, d), REGISTER_LANES)
                if count > 1:
                    mean = load(field_D, (d,), REGISTER_LANES)
                    value = mean + (value - mean) * fraction
                store(field_D, (d,), value)
            for d in range(vector_size, size):
                field_D[d] = table_ND[row, d] if count == 1 else field_D[d] + (table_ND[row, d] - field_D[d]) * fraction


@jit_no_alloc
def prefetch_embeddings(table_ND: Floats, codes_NS: Codes) -> None:
    """Start loading the rows of the items' ids, which are the ones that miss the cache."""
    for n in range(len(codes_NS)):
        for d in range(0, table_ND.shape[1], 16):
            prefetch(table_ND, (max(codes_NS[n, 0], 0), d))


@jit_no_alloc
def apply_linear(inputs_K: Floats, weight_KN: Floats, outputs_N: Floats) -> None:
    """Store `inputs_K @ weight_KN[:-1] + weight_KN[-1]` in `outputs_N`."""
    bias_row = len(weight_KN) - 1
    for n in range(0, weight_KN.shape[1], VECTOR_TILE):
        total = load(weight_KN, (bias_row, n), VECTOR_TILE)
        for k in range(bias_row):
            total += load(weight_KN, (k, n), VECTOR_TILE) * inputs_K[k]
        store(outputs_N, (n,), total)


@jit_no_alloc
def gather_transposed(source_NK: Floats, rows_C: Ints, column_count: int, target_KC: Floats) -> None:
    """Store `source_NK[rows_C, :column_count].T` in `target_KC`."""
    for k in range(0, column_count, REGISTER_LANES):
        for c in range(0, LANES, REGISTER_LANES):
            transpose(source_NK, rows_C, target_KC, (k, c))


@jit_no_alloc
def matmul(weight_NK: Floats, inputs_KC: Floats, outputs_NC: Floats) -> None:
    weight_KN = weight_NK.T
    for n in range(0, len(outputs_NC), UNITS):
        total = fill(0, TILE)
        for k in range(len(inputs_KC)):
            total += broadcast(weight_KN, (k, n), UNITS, LANES) * load(inputs_KC, (k, 0), LANES)
        store(outputs_NC, (n, 0), total)
