"""Sorting and JSON serialisation of a response's scores, without a Python object per ad."""

from collections.abc import Mapping
from functools import cache
from typing import cast

import numpy as np
import orjson
from numba import njit, types
from numpy.typing import NDArray

from dien_core.arrays import Floats, Ints
from dien_core.ids import ID_END, JoinedIds, split_ids
from dien_model.kernels.simd import REGISTER_LANES, load, store
from dien_service.protocol.replies import Score

_ID_END, _COMMA = ord(ID_END), ord(",")
_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_PADDING = bytes(4 * REGISTER_LANES)  # one register, by which a copy may overrun its source and its target
_BYTES, _INDICES = types.Bytes(types.uint8, 1, "C", readonly=True), types.int64[::1]


# With explicit signatures, these kernels compile at import and not during a request.
@njit((types.float32[:], _INDICES), cache=True)
def _pack_sort_keys(values_C: Floats, keys_C: Ints) -> None:
    for c in range(len(values_C)):  # non-negative floats are ordered as their bits are
        keys_C[c] = c - (np.int64(np.float32(values_C[c]).view(np.int32)) << 32)


def sort_descending(values_C: Floats) -> Ints:
    """A stable argsort of non-negative float32 values. numpy sorts integers with SIMD, but has no such stable sort."""
    _pack_sort_keys(values_C, keys_C := np.empty(len(values_C), np.int64))
    keys_C.sort()
    keys_C &= 0xFFFFFFFF
    return keys_C


def serialize_scores(
    ids: JoinedIds, names: tuple[str, ...], values_CK: Floats, order_N: Ints, explanations: Mapping[str, Floats]
) -> list[Score]:
    """Serialise the ads `order_N`, with `names` for the columns of `values_CK`. `explanations` follow `order_N`."""
    values_NK = values_CK.take(order_N, axis=0)
    if explanations:
        keys, ordered_ids = ("ad_id", *names, *explanations), map(split_ids(ids).__getitem__, order_N.tolist())
        rows = zip(ordered_ids, *values_NK.T, *map(np.ascontiguousarray, explanations.values()), strict=True)
        text = orjson.dumps([dict(zip(keys, row, strict=True)) for row in rows], option=_NUMPY)
    else:
        escaped_ids = ids.replace(b"\\", b"\\\\").replace(b'"', b'\\"')  # an id has no control characters
        numbers, (labels, label_ends_K) = orjson.dumps(values_NK.ravel(), option=_NUMPY), _format_labels(names)
        source = b"".join((labels, escaped_ids, numbers, _PADDING))
        output = np.empty(len(source) + len(order_N) * len(labels), np.uint8)
        text = output[: _write_objects(source, label_ends_K, len(escaped_ids), order_N, output)].tobytes()
    return cast(list[Score], orjson.Fragment(text))


@cache
def _format_labels(names: tuple[str, ...]) -> tuple[bytes, Ints]:
    """Return the constant text around an object's id and values, and the offsets between its parts."""
    parts = '{"ad_id":"', f'","{names[0]}":', *(f',"{name}":' for name in names[1:]), "},"
    return "".join(parts).encode(), np.cumsum([0, *map(len, parts)])


@njit(inline="always")
def _find_delimiters(text: bytes, start: int, end: int, delimiter: int) -> Ints:
    """Return `start - 1`, the offsets of `delimiter` from `start` to `end`, and `end`."""
    offsets_N, count = np.empty(end - start + 2, np.int32), 1
    offsets_N[0] = start - 1
    for offset in range(start, end + 1):
        offsets_N[np.uintp(count)] = offset
        count += text[np.uintp(offset)] == delimiter
    return offsets_N


@njit(inline="always")
def _append_bytes(output: NDArray[np.uint8], size: int, source: NDArray[np.uint8], start: int, end: int) -> int:
    for n in range(0, end - start, len(_PADDING)):
        store(output, (size + n,), load(source, (start + n,), REGISTER_LANES))
    return size + end - start


@njit((_BYTES, _INDICES, types.int64, _INDICES, types.uint8[::1]), cache=True)
def _write_objects(text: bytes, labels_K: Ints, ids_size: int, order_N: Ints, output: NDArray[np.uint8]) -> int:
    """Write the JSON array of objects, and return its size. `text` is labels, ids, a JSON array and `_PADDING`."""
    source, ids_end, size, v = np.frombuffer(text, np.uint8), labels_K[-1] + ids_size, 1, 0
    ids_C = _find_delimiters(text, labels_K[-1], ids_end, _ID_END)
    numbers_V = _find_delimiters(text, ids_end + 1, len(text) - len(_PADDING) - 1, _COMMA)
    for c in order_N:
        size = _append_bytes(output, size, source, labels_K[0], labels_K[1])
        size = _append_bytes(output, size, source, ids_C[c] + 1, ids_C[c + 1])
        for k in range(1, len(labels_K) - 2):
            size = _append_bytes(output, size, source, labels_K[k], labels_K[k + 1])
            size, v = _append_bytes(output, size, source, numbers_V[v] + 1, numbers_V[v + 1]), v + 1
        size = _append_bytes(output, size, source, labels_K[-2], labels_K[-1])
    output[0], output[size - 1] = ord("["), ord("]")
    return size
