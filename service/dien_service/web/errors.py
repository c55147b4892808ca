"""Conversion of exceptions to RFC 9457 responses."""

from http import HTTPStatus
from typing import Any

import orjson
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from dien_service.protocol.errors import Problem
from dien_service.protocol.replies import ProblemDetails
from dien_store.connection import RedisStoreError

MEDIA_TYPE = "application/problem+json"

type Response = tuple[int, list[tuple[bytes, bytes]], bytes]  # status, headers and body

_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
_DESCRIPTIONS = {
    400: "The request is not valid HTTP, or its connection closed early.",
    401: "The API key is missing or wrong.",
    403: "The key's role is insufficient, or the request comes from another origin's page.",
    404: "The path has no endpoint.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    422: "A field is invalid. `field` is its path.",
    431: "The URL and headers are too large.",
    500: "The model or the service failed.",
    503: "The service is overloaded, or Redis is unavailable. Retry with backoff.",
    504: "The ranking did not finish within `timeout_ms`.",
}


def _describe_problem(status: int, detail: str) -> ProblemDetails:
    return ProblemDetails(type="about:blank", title=HTTPStatus(status).phrase, status=status, detail=detail)


_SCHEMA = TypeAdapter(ProblemDetails).json_schema()
DOCUMENTED_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": detail,
        "content": {MEDIA_TYPE: {"schema": _SCHEMA, "example": _describe_problem(status, detail)}},
    }
    for status, detail in _DESCRIPTIONS.items()
}


def to_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, RedisStoreError):
        return Problem(503, "redis", str(error))
    if isinstance(error, HTTPException):
        return Problem(error.status_code, "route", f"{error.detail}. /docs lists the endpoints.")
    return Problem(500, "internal", "Internal error. The log has the traceback, under this request's id.")


def render_problem(problem: Problem) -> Response:
    status = problem.status
    details = _describe_problem(status, str(problem))
    if problem.field:
        details["field"] = problem.field
    body = orjson.dumps(details)
    headers = [(b"content-type", MEDIA_TYPE.encode()), (b"content-length", b"%d" % len(body))]
    return status, headers + _HEADERS.get(status, []), body
