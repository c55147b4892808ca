"""Array types, and the legend for the suffixes that give an array's shape.

U users (one target time each)   T steps of history    C candidate ads     S slots of an item's row
W shared training windows        P slots of profile and context            E width of an item's embedding
H width of a state               F item fields         N anything flat
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int32]
Floats = NDArray[np.floating[Any]]
Hashes = NDArray[np.uint64]
Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]

SLICE = 1 << 21  # rows of a log that are handled at once, to bound memory
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def hash_columns(*columns: NDArray[Any]) -> Hashes:
    """Return a 64-bit hash of each row of the integer `columns`. Stored samples and keys depend on its values."""
    hash_N = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hash_N = (hash_N ^ column.astype(np.uint64)) * HASH_FACTOR
        hash_N ^= hash_N >> 32
    return hash_N
