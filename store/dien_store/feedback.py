"""Batches of events or impressions as columns, and the rows that they add to the counts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import HASH_FACTOR, Ints
from dien_model.counts.decay import CLICK, CONVERSION, EVENT, IMPRESSION
from dien_model.counts.incremental import Rows, build_rows, hash_strings

# Kind -> the flag that selects its rows, and the column that fills each field of a row.
_KINDS = {
    IMPRESSION: ("", {"position": "position", "prediction": "ctr", "has_outcome": "clicked"}),
    CLICK: ("clicked", {"prediction": "cvr", "revenue": "bid", "has_outcome": "converted"}),
    CONVERSION: ("converted", {"revenue": "cpa_bid"}),
}


def hash_version(name: str) -> int:
    return crc32(name.encode())


class Feedback(NamedTuple):
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    time_N: Ints
    # An impression's id, or the packed features of an event without an item. The time identifies a row with neither.
    identities: Sequence[str] | None
    # Any of the columns of `_KINDS`, `version`, `weight`, `conversion_timestamp`, and `ordinal`, which tells apart
    # a file's rows with one identity. Events have no column `clicked`.
    columns: Mapping[str, NDArray[Any]]

    def build_rows(self) -> Iterator[tuple[int, Ints, Rows]]:
        """Yield each kind, the indices of the rows that have it, and the rows to count."""
        columns, user_N, item_N = self.columns, hash_strings(self.user_ids), hash_strings(self.item_ids)
        identity_N = self.time_N.astype(np.uint64)
        if self.identities is not None:
            id_N = hash_strings(self.identities)
            identity_N = id_N + identity_N * ((id_N == 0) | (item_N == 0))
        if "ordinal" in columns:
            identity_N += columns["ordinal"].astype(np.uint64) * HASH_FACTOR
        converted_at = columns.get("conversion_timestamp", 0)
        for kind, (flag, sources) in _KINDS.items() if "clicked" in columns else [(EVENT, ("", {}))]:
            index_M = np.flatnonzero(columns.get(flag, ())) if flag else np.arange(len(user_N))
            time_N = np.maximum(self.time_N, converted_at).astype(np.int64) if kind == CONVERSION else self.time_N
            if len(index_M):
                rows = build_rows(kind, user_N[index_M], item_N[index_M], identity_N[index_M], time_N[index_M])
                for name, source in (sources | {"version": "version", "weight": "weight"}).items():
                    if source in columns:
                        rows[name] = columns[source][index_M] + (name == "position")
                yield kind, index_M, rows
