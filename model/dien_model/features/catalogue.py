"""The training catalogue, as one array that workers can memory-map and share."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import Codes, Ints

Catalogue = NDArray[Any]  # records of an id's `key` and its `codes`, sorted by key


def _hash_ids(ids: Sequence[str]) -> NDArray[np.uint64]:
    """Return 64-bit hashes. With a million items, a new id collides with probability 10⁻¹³."""
    return np.frombuffer(b"".join([blake2b(each.encode(), digest_size=8).digest() for each in ids]), "<u8")


def build_catalogue(ids: Sequence[str], codes_NS: Codes) -> Catalogue:
    keys_N = _hash_ids(ids)
    order_N = keys_N.argsort()
    catalogue = np.zeros(len(ids), np.dtype([("key", "<u8"), ("codes", "<i4", codes_NS.shape[1:])], align=True))
    catalogue["key"], catalogue["codes"] = keys_N[order_N], codes_NS[order_N]
    return catalogue


def find_rows(catalogue: Catalogue, ids: Sequence[str]) -> Ints:
    """Return each id's row index, or -1 if it is absent."""
    if not len(catalogue):
        return np.full(len(ids), -1)
    keys_N = _hash_ids(ids)
    rows_N = catalogue["key"].searchsorted(keys_N).clip(max=len(catalogue) - 1)
    return np.where(catalogue["key"][rows_N] == keys_N, rows_N, -1)
