"""Point-in-time feature values: a target gets the values valid at its time, and none from later."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.arrays import Codes, Ints, Mask
from dien_model.data.entity_encoding import add_vectors, fetch_columns, fetch_strings
from dien_model.data.index import get_event_time_offset_ms
from dien_model.data.logs import Logs, build_pack_sql, drop_features
from dien_model.data.timeline import Timeline
from dien_model.features.encoder import Encoder
from dien_model.features.fields import Field
from dien_model.features.text import ACTION
from dien_tables import Table

MISSING_CODE = np.iinfo(np.int32).min  # marks a slot without a value; never a valid code


@dataclass(frozen=True)
class FeatureHistory:
    """Feature changes as a `Timeline` whose users are the changing entities, and whose items index `values`."""

    timeline: Timeline
    values: Codes

    @classmethod
    def from_arrays(cls, owner_N: Ints, time_N: Ints, values: Codes, owner_count: int) -> Self:
        """Build from changes sorted by owner and time."""
        starts = owner_N.searchsorted(np.arange(owner_count + 1))
        return cls(Timeline(starts, owner_N, time_N, np.arange(len(owner_N))), values)

    @property
    def arrays(self) -> list[Ints]:
        return [self.timeline.user, self.timeline.time, self.values]

    def apply(self, codes: Codes, owner: Ints, now: Ints) -> Codes:
        """Overwrite `codes` in row_index wherever `owner` has a value valid at `now`."""
        starts = self.timeline.starts
        where = np.nonzero(starts[owner + 1] > starts[owner])
        owner_N = owner[where]
        row_N = self.timeline.seek(owner_N, np.broadcast_to(now, owner.shape)[where] + 1) - 1
        values = self.values[row_N]
        is_valid = (row_N >= starts[owner_N]).reshape(-1, *[1] * (values.ndim - 1)) & (values != MISSING_CODE)
        codes[where] = np.where(is_valid, values, codes[where])
        return codes


def fetch_dated_rows(
    db: DuckDBPyConnection, table: Table, key: str, fields: Sequence[Field], encode: Callable[[list[str]], Codes]
) -> tuple[Ints, Ints, Codes]:
    """Return (index table row, time, codes) for each change. An entity's first values are valid from time 0."""
    dated, index = replace(table, name=str(table.dated)), key.replace("_id", "_index")
    db.execute(f"""
        CREATE OR REPLACE TABLE changes AS
        WITH differing AS (
            FROM (SELECT rowid AS row_index, {key}, timestamp, {build_pack_sql(dated)} AS features,
                         hash({", ".join(["features", *table.vectors.values()])}) AS content FROM {dated.name})
            QUALIFY content IS DISTINCT FROM lag(content) OVER (PARTITION BY {key} ORDER BY timestamp))
        SELECT i.rowid AS owner, if(timestamp = min(timestamp) OVER entity, 0, timestamp) AS time, row_index, d.features
        FROM differing d JOIN {index} i USING ({key})
        WINDOW entity AS (PARTITION BY i.rowid) QUALIFY count(*) OVER entity > 1 ORDER BY owner, timestamp
    """)
    owner_N, time_N = fetch_columns(db, "SELECT owner, time FROM changes")
    width = sum(field.width for field in fields)
    codes_NS = encode(fetch_strings(db, "SELECT features FROM changes")).reshape(len(owner_N), width)
    add_vectors(db, dated, fields, "SELECT row_index FROM changes", codes_NS)
    return owner_N, time_N, codes_NS


def encode_patches(encoder: Encoder, packed: list[str]) -> Codes:
    """Return item codes with `MISSING_CODE` in the slots of the fields that a row of `packed` lacks."""
    return encoder.overlay(np.full((len(packed), encoder.schema.item_slots), MISSING_CODE, np.int32), packed)


def build_item_history(logs: Logs, encoder: Encoder, listed_NS: Codes, overridden_NS: Mask) -> FeatureHistory:
    """`listed_NS` are the latest catalogue codes. Slots in `overridden_NS` keep their event's or impression's value."""
    assert logs.items
    row_N, time_N, codes_NS = fetch_dated_rows(
        logs.db, logs.items, "item_id", encoder.schema.item_fields, lambda rows: encode_patches(encoder, rows)
    )
    set_later_NS = (codes_NS == MISSING_CODE) & (listed_NS[row_N] != MISSING_CODE)
    codes_NS = np.where(overridden_NS[row_N], MISSING_CODE, np.where(set_later_NS, encoder.items([""]), codes_NS))
    return FeatureHistory.from_arrays(row_N, time_N, codes_NS.astype(np.int32), len(listed_NS))


def derive_features_from_events(
    logs: Logs, encoder: Encoder, items_NS: Codes, missing_mask_NS: Mask
) -> tuple[Ints, Ints, Codes]:
    """Fill the slots in `missing_mask_NS` from events. Return (item row indices, valid-from times in ms, codes)."""
    assert logs.ads
    events = drop_features(logs.events, [ACTION])
    logs.db.execute(f"""
        CREATE OR REPLACE TABLE changes AS
        SELECT i.rowid AS owner, time, event_values.features
        FROM (SELECT item_id, {build_pack_sql(events)} AS features,
                     min(timestamp) + {get_event_time_offset_ms(logs) + 1} AS time
              FROM events WHERE item_id <> '' GROUP BY item_id, features) event_values
        JOIN (SELECT DISTINCT item_id, {build_pack_sql(logs.ads)} AS features FROM {logs.ads.name}) ads
            USING (item_id)
        JOIN item_index i ON i.item_id = ads.item_id AND i.features = ads.features
        WHERE event_values.features <> '' ORDER BY ALL
    """)
    row_N, time_N = fetch_columns(logs.db, "SELECT owner, time FROM changes")
    event_codes_NS = encode_patches(encoder, fetch_strings(logs.db, "SELECT features FROM changes"))
    filled_NS = missing_mask_NS[row_N] & (event_codes_NS != MISSING_CODE)
    mask_N = filled_NS.any(1)
    return row_N[mask_N], time_N[mask_N], np.where(filled_NS, event_codes_NS, items_NS[row_N])[mask_N]
