"""Encodes the rows of the items and the users tables."""

from collections.abc import Sequence

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.arrays import Codes, Ints
from dien_core.errors import UserError
from dien_core.vectors import to_bfloat16
from dien_model.features.encoder import encode_fields
from dien_model.features.fields import Field, get_slot_ranges
from dien_model.features.text import unpack_features
from dien_tables import Table

_VECTOR_BATCH_SIZE = 4096


def fetch_strings(db: DuckDBPyConnection, query: str) -> list[str]:
    return [text for (text,) in db.execute(query).fetchall()]


def fetch_columns(db: DuckDBPyConnection, query: str) -> list[Ints]:
    return [np.asarray(column) for column in db.execute(query).fetchnumpy().values()]


def encode_packed(fields: Sequence[Field], packed: list[str]) -> Codes:
    codes = {text: encode_fields(fields, unpack_features(text)) for text in set(packed)}
    return np.array([codes[text] for text in packed], np.int32)


def build_join_sql(rows: str, table: Table, key: str, columns: str) -> str:
    """Return SQL for the `columns` of `table` at each row of the table `rows`."""
    return f"SELECT {columns} FROM {rows} LEFT JOIN {table.name} USING ({key}) ORDER BY {rows}.rowid"


def add_vectors(db: DuckDBPyConnection, table: Table, fields: Sequence[Field], rowids: str, codes_NS: Codes) -> None:
    """Write vector codes into `codes_NS`, in batches. The query `rowids` gives each row's rowid in `table`, or NULL."""
    for slots, field in zip(get_slot_ranges(fields), fields, strict=True):
        if not (field.codebook and (column := table.vectors.get(field.name))):
            continue
        [row_N] = fetch_columns(db, f"SELECT coalesce(#1, -1) FROM ({rowids})")
        codes_RL = np.full((row_N.max(initial=0) + 2, field.width), -1, np.int32)  # the last row is for a NULL rowid
        for first in np.unique(row_N[row_N >= 0] // _VECTOR_BATCH_SIZE).astype(np.int64) * _VECTOR_BATCH_SIZE:
            end = min(first + _VECTOR_BATCH_SIZE, len(codes_RL) - 1)
            in_batch = f"rowid >= {first} AND rowid < {end} AND len({column}) = {field.codebook.length}"
            row_R, vectors = fetch_columns(db, f"SELECT rowid, {column} FROM {table.name} WHERE {in_batch}")
            if len(row_R):
                codes_RL[row_R] = field.codebook.quantize(to_bfloat16(np.stack(list(vectors))))
        has_vector_N = codes_RL[row_N, 0] >= 0
        codes_NS[has_vector_N, slots] = field.unknown + 1 + codes_RL[row_N[has_vector_N]]


def check_lengths(db: DuckDBPyConnection, table: Table, fields: Sequence[Field]) -> None:
    for field in fields:
        if field.codebook and (column := table.vectors.get(field.name)):
            is_other_length = f"len({column}) NOT IN (0, {field.codebook.length})"
            for (length,) in db.execute(
                f"SELECT len({column}) FROM {table.name} WHERE {is_other_length} LIMIT 1"
            ).fetchall():
                raise UserError(
                    f"{table.source}: column {field.name!r} has vectors of {length:,} numbers, but the model was "
                    f"trained on {field.codebook.length:,}. Use the same embedding model, or train again."
                )
