"""A cache of encoded items, so that a warm request reads only the user from Redis."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from dien_core.arrays import Codes
from dien_core.ids import JoinedIds, join_ids, split_ids
from dien_model.features.encoder import Encoder
from dien_service.catalogue.id_table import IdTable
from dien_store.store import Store

INCOMPLETE, UNKNOWN = 1, 2  # an item lacks a field; or neither the model nor the catalogue knows it


class ItemCache:
    """A row is an item's codes, and then 0, INCOMPLETE or UNKNOWN."""

    def __init__(self, encoder: Encoder, store: Store, capacity: int) -> None:
        self._encoder, self._store = encoder, store
        self._table = IdTable(encoder.catalogue["codes"].shape[1] + 1, capacity)
        self._table.put(b"", self._table.get(b"")[0])  # compiles the kernels before the first request
        self._generation = 0
        # Each slot's code for a missing value. The id and action slots get a sentinel that never matches.
        slots = [field for field in encoder.schema.item_fields for _ in range(field.width)]
        ad_fields = encoder.schema.get_fields("item")[1:]
        self.slot_names = [field.name for field in slots]
        self.missing_codes_S = np.array([field.unknown if field in ad_fields else -(2**31) for field in slots])
        self.recent_ids = deque[str](maxlen=min(capacity, 20_000))  # used to warm the next version's cache

    async def fetch(self, joined_ids: JoinedIds, use_redis: bool = True) -> Codes:
        rows_NS, missing_count = self._table.get(joined_ids)
        if not missing_count:
            return rows_NS
        ids, missing_indices_N = split_ids(joined_ids), np.flatnonzero(rows_NS[:, 0] == 0)
        distinct: dict[str, int] = {}
        inverse_indices = [distinct.setdefault(ids[n], len(distinct)) for n in missing_indices_N.tolist()]
        pending_ids, parts = list(distinct), []
        while pending_ids:
            parts.append(await self._load_rows(pending_ids, use_redis))
            pending_ids = pending_ids[len(parts[-1]) :]
        rows_NS[missing_indices_N] = np.concatenate(parts)[inverse_indices]
        return rows_NS

    def invalidate_items(self, ids: Sequence[str] | None) -> None:
        """Invalidate `ids`, or every item for None."""
        self._generation += 1
        if ids is None:
            self._table.clear()
        else:
            self._table.drop(join_ids(ids))

    async def _load_rows(self, ids: list[str], use_redis: bool) -> Codes:
        """Return the rows of a prefix of `ids`: as many as one Redis read allows."""
        generation = self._generation
        packed_features = await self._store.catalogue.read(ids) if use_redis else [None] * len(ids)
        ids = ids[: len(packed_features)]
        codes_NS = self._encoder.overlay(self._encoder.items(ids), [packed or "" for packed in packed_features])
        unknown_N = (codes_NS[:, 0] < 0) & [packed is None for packed in packed_features]  # an id with a row is known
        unknown_N[unknown_N] = ~self._encoder.knows([ids[n] for n in np.flatnonzero(unknown_N).tolist()])
        state_N = np.maximum(UNKNOWN * unknown_N, INCOMPLETE * (codes_NS == self.missing_codes_S).any(axis=1))
        rows_NS = np.column_stack([codes_NS, state_N]).astype(np.int32)
        # An invalidation during the read may be newer than its result, which must then not be cached.
        if use_redis and generation == self._generation:
            self._table.put(join_ids(ids), rows_NS)
            self.recent_ids += ids
        return rows_NS
