"""The text encoding of a vector feature, which files, requests and Redis share."""

from base64 import b64decode, b64encode
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import Floats
from dien_core.limits import VALUE_SEPARATOR

MARK = "\x1d"  # the prefix of an encoded vector. No other value contains a control character
MIN_LENGTH, MAX_LENGTH = 4, 8192
_MAX_MAGNITUDE = 1e30

Rounded = NDArray[np.uint16]


def to_bfloat16(numbers: Floats | Sequence[float]) -> Rounded:
    """Round to bfloat16. Every vector is rounded, so that it has the same codes from a file as from Redis."""
    bits = np.asarray(numbers, np.float64).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(np.float32).view(np.uint32)
    return ((bits + 0x8000) >> 16).astype("<u2")


def to_float32(bits: Rounded) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def encode_vector(numbers: Floats | Sequence[float]) -> str:
    return MARK + b64encode(to_bfloat16(numbers).tobytes()).decode()


def decode_vector(text: str) -> Rounded | None:
    """Decode `encode_vector` output, or numbers joined by `VALUE_SEPARATOR`, the encoding of a list of integers."""
    try:
        if text.startswith(MARK):
            return np.frombuffer(b64decode(text[1:]), "<u2")
        numbers = np.array(text.split(VALUE_SEPARATOR), np.float64)
    except ValueError:
        return None
    return to_bfloat16(numbers) if np.isfinite(numbers).all() else None
