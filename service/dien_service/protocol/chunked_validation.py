"""Validate a large body in chunks, as pydantic holds the GIL throughout and is slow on invalid values."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator, from_json, to_json

from dien_service.protocol.errors import Problem, convert_validation_error, make_validation_error
from dien_service.protocol.requests import LIMITS

LARGE_BYTES = 128 << 10

_CHUNK_VALUES = 5_000
_ROW_FIELDS = {"RankRequest": "candidates", "Events": "events", "Impressions": "impressions", "Items": "items"}


def is_large(body: bytes) -> bool:
    return len(body) > 2 * _CHUNK_VALUES and (len(body) > LARGE_BYTES or body.count(b",") > _CHUNK_VALUES)


def validate_in_chunks(validator: SchemaValidator, body: bytes) -> Any:
    if sum(map(body.count, b",[{")) > LIMITS["body_values"]:
        raise Problem(413, "large", f"A body may have {LIMITS['body_values']} values at most. Split the request.")
    try:
        document = from_json(body, cache_strings=False)
    except ValueError as error:
        raise make_validation_error("body", f"Invalid JSON: {error}.") from None
    name, rows = _ROW_FIELDS.get(validator.title, ""), []
    if name and isinstance(document, dict) and isinstance(document.get(name), list):
        rows = document.pop(name)
        if len(rows) > LIMITS[name]:
            raise make_validation_error(name, f"List should have at most {LIMITS[name]} items, not {len(rows)}.")
        chunks = _split_rows(name, rows, 0, len(rows), 1 + len(rows) * _CHUNK_VALUES // (2 * body.count(b",") + 1))
        _check_value_count(to_json(document), "body")
        _check_value_count(to_json(rows[:1]), f"{name}[0]")
        result = validator.validate_json(to_json(document | {name: rows[:1]}))
        getattr(result, name).clear()
        for offset, chunk in chunks:
            try:
                getattr(result, name).extend(getattr(validator.validate_json(chunk), name))
            except ValidationError as error:
                raise convert_validation_error(error, "body", offset) from None
        return result
    return validator.validate_json(_check_value_count(body, "body"))


def _check_value_count(text: bytes, field_path: str) -> bytes:
    if text.count(b",") > LIMITS["row_values"]:
        raise make_validation_error(
            field_path, f"a row, or the body outside its rows, may have {LIMITS['row_values']} values at most."
        )
    return text


def _split_rows(name: str, rows: list[Any], start: int, end: int, step: int) -> Iterator[tuple[int, bytes]]:
    for offset in range(start, end, step):
        chunk = to_json({name: rows[offset : min(offset + step, end)]})
        if step > 1 and chunk.count(b",") > _CHUNK_VALUES:
            yield from _split_rows(name, rows, offset, min(offset + step, end), step // 4 or 1)
        else:
            yield offset, _check_value_count(chunk, f"{name}[{offset}]")
