"""The ids and values that a new encoder inherits from its parent, and their expiry."""

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.arrays import Codes, Mask
from dien_core.limits import DAY_MS
from dien_model.features.encoder import Encoder
from dien_model.features.fields import PADDING, Field, compute_oov_code
from dien_model.features.schema import Schema

_MIN_IDLE_MS = 30 * DAY_MS  # before an id expires
_RETURN_ONE_IN = 1000  # an id expires after twice the idle time that one new row in this many exceeds


def list_earlier_ids(db: DuckDBPyConnection, parent: Encoder | None, min_count: int) -> None:
    """Create the table `earlier_ids`. An id that has an embedding row counts as having `min_count` uses."""
    ids, times = (parent.item_ids, parent.last_used.tolist()) if parent else ([], [])
    db.execute(
        """
        CREATE TABLE earlier_ids AS
        SELECT item_id, if(rank <= ?, ?, 0) AS least_uses, TRY_CAST(time AS BIGINT) AS used_before
        FROM (SELECT unnest(ids) AS item_id, generate_subscripts(ids, 1) AS rank, unnest(times) AS time
              FROM (SELECT string_split(?, chr(10)) AS ids, string_split(?, ' ') AS times))
        """,
        [parent.schema.fields[0].size if parent else 0, min_count, "\n".join(ids), " ".join(map(str, times))],
    )


def get_expiry_cutoff(db: DuckDBPyConnection, rows: str, end: int) -> int:
    """Return the last-use time before which an id expires. It is parent where ids often return after long gaps."""
    [(count, idle_ms)] = db.execute(f"""
        SELECT count(*), quantile_disc(coalesce(timestamp - used_before, 0), {1 - 1 / _RETURN_ONE_IN})
        FROM {rows} LEFT JOIN earlier_ids USING (item_id) WHERE timestamp > (SELECT max(used_before) FROM earlier_ids)
    """).fetchall()
    return end - max(_MIN_IDLE_MS, 2 * int(idle_ms)) if count >= _RETURN_ONE_IN else 0


def get_retained_fields(parent: Encoder, kept_ids: list[str]) -> list[Field]:
    """Return the fields of `parent`, without the values that only expired items had."""
    expired = set(np.setdiff1d(parent.catalogue["codes"], parent.items(kept_ids)).tolist())
    return [
        Field(**field.model_dump() | {"values": [value for value, row in field.rows.items() if row not in expired]})
        for field in parent.schema.fields
    ]


def copy_item_features(parent: Encoder, schema: Schema, item_ids: list[str], absent_N: Mask, codes_NS: Codes) -> None:
    """Fill the missing values in `codes_NS` from `parent`, for the items that are absent from the items table."""
    row_N = np.flatnonzero(absent_N)
    old_NS = parent.items([item_ids[row] for row in row_N])
    parent_fields = {field.name: field for field in parent.schema.get_fields("item")}
    for field in schema.get_fields("item")[1:]:
        if not (old := parent_fields.get(field.name)):
            continue
        old_NW, slot = old_NS[:, parent.schema.item_slot_ranges[old.name]], schema.item_slot_ranges[field.name].start
        if old.values:
            codes = {PADDING: PADDING, old.unknown: field.unknown}
            codes |= {compute_oov_code(value): row for value, row in field.rows.items()}
            codes |= {row: field.rows.get(value) or compute_oov_code(value) for value, row in old.rows.items()}
            distinct, index_NW = np.unique(old_NW, return_inverse=True)
            new_NW = np.array([codes.get(code, code) for code in distinct.tolist()], np.int32)[index_NW]
        else:  # edges and codebooks are inherited unchanged
            new_NW = np.where(old_NW <= PADDING, old_NW, old_NW - old.unknown + field.unknown)
        missing_N = codes_NS[row_N, slot] == field.unknown
        codes_NS[row_N[missing_N], slot : slot + old.width] = new_NW[missing_N]
