"""A bounded hash table from ids to rows of codes, which looks up a whole request at once.

A `dict` lookup takes four dependent cache misses per id. Here a key lies beside its row, and both are prefetched.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Ints
from dien_core.ids import ID_END, JoinedIds
from dien_core.limits import MAX_ID_LENGTH
from dien_model.kernels.simd import prefetch

_ID_END = ord(ID_END)
_MAX_ID_BYTES = 8 * MAX_ID_LENGTH  # more than any id takes in UTF-8
_MIX_MULTIPLIER = 0x2545F4914F6CDD1D  # sequential ids would otherwise cluster
_RANDOM = np.random.default_rng()
_FACTORS_N2 = _RANDOM.integers(-(2**63), 2**63, (_MAX_ID_BYTES, 2))
_NO_CODES = np.zeros((0, 0), np.int32)
_KEY_WIDTH = 4  # an entry is a 128-bit key and then its row


@njit(cache=True)
def _hash_ids(ids: JoinedIds, codes_NS: Codes, key_slots: Ints, factors_N2: Ints) -> Ints:
    """A 128-bit multilinear hash with random factors. Two ids collide with probability below 2**-110."""
    id_count = 0
    for byte in ids:
        id_count += byte == _ID_END
    keys_N2 = np.empty((id_count, 2), np.int64)
    n = start = first = second = 0
    for offset, byte in enumerate(ids):
        index = np.uintp(offset - start) % np.uintp(_MAX_ID_BYTES)
        first, second = first + (byte + 1) * factors_N2[index, 0], second + (byte + 1) * factors_N2[index, 1]
        if byte == _ID_END:
            for s in key_slots:
                code, row = codes_NS[n, s], _MAX_ID_BYTES - 1 - s % _MAX_ID_BYTES
                first, second = first + code * factors_N2[row, 0], second + code * factors_N2[row, 1]
            keys_N2[n, 0], keys_N2[n, 1] = first, second | 1  # zero denotes a free entry
            n, start, first, second = n + 1, offset + 1, 0, 0
    return keys_N2


@njit(cache=True)
def _find_entries(entries_NK: Codes, keys_N2: Ints, insert: bool) -> Ints:
    """Return the index of each key's entry, or else of the free entry at which its search ended."""
    table_NK, mask = entries_NK.view(np.int64), len(entries_NK) - 1
    indices_N = np.empty(len(keys_N2), np.int64)
    for n in range(len(keys_N2)):
        indices_N[n] = index = ((keys_N2[n, 0] ^ (keys_N2[n, 0] >> 32)) * _MIX_MULTIPLIER >> 32) & mask
        prefetch(table_NK, (index, 0))
    for n, index in enumerate(indices_N):
        first, second = keys_N2[n, 0], keys_N2[n, 1]
        while table_NK[index, 1] and (table_NK[index, 0] != first or table_NK[index, 1] != second):
            index = (index + 1) & mask
        if insert:
            table_NK[index, 0], table_NK[index, 1] = first, second
        indices_N[n] = index
        prefetch(table_NK, (index, table_NK.shape[1] - 1))
    return indices_N


@njit(cache=True)
def _copy_rows(
    ids: JoinedIds, codes_NS: Codes, key_slots: Ints, factors_N2: Ints, entries_NK: Codes, width: int, mark: int
) -> tuple[Codes, int]:
    indices_N, missing_count = _find_entries(entries_NK, _hash_ids(ids, codes_NS, key_slots, factors_N2), False), 0
    rows_NS = np.empty((len(indices_N), width), np.int32)
    for n, index in enumerate(indices_N):
        for s in range(width):
            rows_NS[n, s] = entries_NK[np.uintp(index), np.uintp(_KEY_WIDTH + s)]
        if not rows_NS[n, 0]:
            missing_count += 1
        elif mark and rows_NS[n, 0] != mark:
            entries_NK[index, _KEY_WIDTH] = mark
    return rows_NS, missing_count


class IdTable:
    """No row may start with a zero: an absent id reads as zeros. The codes at `key_slots` are part of the key."""

    def __init__(self, width: int, capacity: int, expected_count: int = 0, key_slots: Sequence[int] = ()) -> None:
        self._width, self._capacity, self._key_slots = width, capacity, np.array(key_slots, np.int64)
        self.clear(expected_count)

    def get(self, ids: JoinedIds, codes_NS: Codes = _NO_CODES, mark: int = 0) -> tuple[Codes, int]:
        """Return the rows, and the number of absent ids. A `mark` then replaces the first value of each stored row."""
        return _copy_rows(ids, codes_NS, self._key_slots, _FACTORS_N2, self._entries_NK, self._width, mark)

    def put(self, ids: JoinedIds, rows_NS: Codes, codes_NS: Codes = _NO_CODES) -> None:
        """A full table first evicts a random quarter of its ids."""
        keys_N2 = _hash_ids(ids, codes_NS, self._key_slots, _FACTORS_N2)[: self._capacity]
        if self._used_count + len(keys_N2) > min(len(self._entries_NK) // 2, self._capacity):
            retained_N = np.flatnonzero(self._entries_NK[:, _KEY_WIDTH])
            if len(retained_N) + len(keys_N2) > (max_retained := self._capacity * 3 // 4):
                retained_N = _RANDOM.permutation(retained_N)[: max(max_retained - len(keys_N2), 0)]
            retained_NK = self._entries_NK[retained_N]
            self.clear(len(retained_N) + len(keys_N2))
            self._insert_rows(retained_NK[:, :_KEY_WIDTH].copy().view(np.int64), retained_NK[:, _KEY_WIDTH:])
        self._insert_rows(keys_N2, rows_NS[: self._capacity])

    def drop(self, ids: JoinedIds, codes_NS: Codes = _NO_CODES) -> None:
        """The keys remain as tombstones until the next rebuild, to keep probe sequences intact."""
        indices_N = _find_entries(self._entries_NK, _hash_ids(ids, codes_NS, self._key_slots, _FACTORS_N2), False)
        self._entries_NK[indices_N, _KEY_WIDTH:] = 0

    def clear(self, expected_count: int = 0) -> None:
        """Allocate for a third more keys than expected, to amortise rebuilds. The load factor never exceeds 0.5."""
        shape = 2 << (expected_count * 4 // 3).bit_length(), _KEY_WIDTH + self._width + self._width % 2
        self._entries_NK, self._used_count = np.zeros(shape, np.int32), 0

    def _insert_rows(self, keys_N2: Ints, rows_NS: Codes) -> None:
        indices_N = _find_entries(self._entries_NK, keys_N2, True)
        self._entries_NK[indices_N, _KEY_WIDTH : _KEY_WIDTH + rows_NS.shape[1]] = rows_NS
        self._used_count += len(keys_N2)
