"""The text representation of features, which files, requests and Redis share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dien_core.limits import CONTROL_CHARACTERS, MAX_VALUE_LENGTH, VALUE_SEPARATOR
from dien_core.vectors import MARK, MAX_LENGTH, MIN_LENGTH, decode_vector, encode_vector, to_float32

Scalar = str | int | float | bool
Features = Mapping[str, str]

# Both sort below every character that an id may hold, so packed events order by item id first.
BEFORE_NAME = "\x1f"
BEFORE_VALUE = "\x1e"

# The one event field that says what the user did, where the others describe the item.
ACTION = "action"

_CONTROL_PATTERN = re.compile(f"[{CONTROL_CHARACTERS}\xa0]")


def to_text(value: Scalar | Sequence[Scalar]) -> str:
    """Format a JSON value as the table reader does."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Scalar):
        text = _CONTROL_PATTERN.sub(" ", str(value)).strip()
        return text.lower() if text.lower() in ("true", "false") else text
    return VALUE_SEPARATOR.join(map(to_text, value))


def to_features(values: Mapping[str, Any], *, vectors: bool) -> dict[str, str]:
    """Convert a JSON object. Only items and users may have `vectors`."""
    return {name.lower(): _encode_feature(value, vectors) for name, value in values.items() if value is not None}


def _encode_feature(value: Any, vectors: bool) -> str:
    numbers = vectors and isinstance(value, list) and len(value) >= MIN_LENGTH and {*map(type, value)} <= {int, float}
    if not (numbers and any(number % 1 for number in value)) and len(text := to_text(value)) <= MAX_VALUE_LENGTH:
        return text
    if not numbers:
        raise ValueError(f"a feature's values may take {MAX_VALUE_LENGTH} characters at most")
    if len(value) > MAX_LENGTH:
        raise ValueError(f"a vector may have {MAX_LENGTH} numbers at most")
    try:
        return encode_vector(value)
    except OverflowError:
        raise ValueError("a number of a vector is too large") from None


def to_json_values(features: Features) -> dict[str, str | list[float]]:
    """Convert `features` for a response, decoding vectors to lists."""
    values: dict[str, str | list[float]] = dict(features)
    for name, text in features.items():
        if text.startswith(MARK) and (vector := decode_vector(text)) is not None:
            values[name] = to_float32(vector).tolist()
    return values


def pack_features(features: Features) -> str:
    """Serialise `features` canonically, omitting empty values."""
    return "".join(f"{BEFORE_NAME}{name}{BEFORE_VALUE}{text}" for name, text in sorted(features.items()) if text)


def unpack_features(packed: str) -> dict[str, str]:
    return dict(pair.split(BEFORE_VALUE) for pair in packed.split(BEFORE_NAME)[1:])
