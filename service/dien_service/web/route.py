"""The handling common to all API endpoints: authentication, body validation, errors, request ids and timing."""

import logging
import re
from functools import cached_property
from itertools import count
from operator import sub
from secrets import token_hex
from time import perf_counter
from typing import Any, get_type_hints
from urllib.parse import unquote

import orjson
from fastapi import Request
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.types import Receive, Scope, Send

from dien_core.offload import run_in_thread_if
from dien_service.monitoring import metrics
from dien_service.protocol.chunked_validation import LARGE_BYTES, is_large, validate_in_chunks
from dien_service.protocol.errors import Problem, convert_validation_error, make_overload_error, make_validation_error
from dien_service.protocol.requests import LIMITS
from dien_service.ranker import STAGES
from dien_service.service import Service
from dien_service.web.access import Access, Role
from dien_service.web.errors import Response, render_problem, to_problem

_MAX_BUFFERED_BYTES = 8 * LIMITS["body_bytes"]  # of large bodies per worker, which are many times larger once parsed
_VALID_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_REQUEST_IDS = (b"%s-%x" % (prefix, n) for prefix in [token_hex(6).encode()] for n in count())
_STAGE_BUFFERS = [metrics.get_buffer(metrics.STAGE_SECONDS, stage) for stage in STAGES]
_SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()
_OVERLOADED = render_problem(make_overload_error())
_OVERLOADED_COUNT = metrics.get_buffer(metrics.PROBLEMS, "overloaded")

log = logging.getLogger(__name__)


def _get_request_id(headers: dict[bytes, bytes]) -> bytes:
    given = headers.get(b"x-request-id")
    return given if given and _VALID_REQUEST_ID.fullmatch(given) else next(_REQUEST_IDS)


def reject_ranking(scope: Scope) -> Response:
    """Count and return the 503 of a ranking that admission control has shed."""
    status, headers, body = _OVERLOADED
    _OVERLOADED_COUNT.append(1)
    metrics.get_buffer(metrics.REQUEST_SECONDS, "rank", status).append(perf_counter() - scope["arrival_time"])
    return status, [*headers, (b"x-request-id", _get_request_id(dict(scope["headers"])))], body


class RequestContext(Request):
    """An endpoint's access to the service and to per-request state. It is a `Request` so that FastAPI skips it."""

    large, buffered_bytes = False, 0

    def __init__(self, scope: Scope, receive: Receive, service: Service, access: Access) -> None:
        self.scope, self._receive, self.service, self._access = scope, receive, service, access
        self.stage_timestamps: list[float] = [scope.get("arrival_time") or perf_counter()]
        self.raw_headers: dict[bytes, bytes] = dict(scope["headers"])

    def require_role(self, role: Role) -> None:
        self._access.require_role(role, self.raw_headers)

    async def read_body(self) -> bytes:
        body: bytes | None = self.scope.get("complete_body")
        if body is not None and len(body) <= LARGE_BYTES:
            return body
        declared_size, received_size, parts, has_more = int(self.raw_headers.get(b"content-length", 0)), 0, [], True
        try:
            with self.service.deadlines.timeout_at(self.stage_timestamps[0] + LIMITS["body_seconds"]):
                while has_more and max(declared_size, received_size) <= LIMITS["body_bytes"]:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise Problem(400, "disconnected", "The connection closed before the body ended.")
                    parts.append(message["body"])
                    received_size, has_more = received_size + len(parts[-1]), message["more_body"]
                    if received_size > LARGE_BYTES:
                        self.service.buffered_bytes += received_size - self.buffered_bytes
                        self.buffered_bytes = received_size
                        if self.service.buffered_bytes > _MAX_BUFFERED_BYTES:
                            raise make_overload_error()
        except TimeoutError:
            raise Problem(408, "slow", f"The body did not arrive within {LIMITS['body_seconds']} seconds.") from None
        if has_more or received_size > LIMITS["body_bytes"]:
            raise Problem(413, "large", f"A body may have {LIMITS['body_bytes']} bytes at most. Split the request.")
        return b"".join(parts)


class Route(APIRoute):
    """Validates directly from JSON bytes and serialises directly to them, which FastAPI's handler does not.

    An endpoint takes a `RequestContext`, its path parameters and its `body`. Its tag is the role that may call it.
    """

    @cached_property
    def _role(self) -> Role:
        return Role[str(self.tags[0]).upper()]

    @cached_property
    def _validators(self) -> dict[str, Any]:
        hints = get_type_hints(self.endpoint, include_extras=True)
        return {name: TypeAdapter(hint).validator for name, hint in hints.items() if name not in ("call", "return")}

    async def _parse_arguments(self, call: RequestContext) -> dict[str, Any]:
        arguments = {}
        for name, validator in self._validators.items():
            try:
                if name != "body":
                    unquote(call.scope["raw_path"], errors="strict")  # lenient decoding makes %FF and %FE one id
                    arguments[name] = validator.validate_python(call.path_params[name])
                elif is_large(body := await call.read_body()):
                    call.large = True
                    arguments[name] = await run_in_thread_if(True, validate_in_chunks, validator, body)
                else:
                    arguments[name] = validator.validate_json(body)
            except ValidationError as error:
                raise convert_validation_error(error, name) from None
            except UnicodeDecodeError:
                raise make_validation_error(name, "percent-encode it as UTF-8.") from None
        return arguments

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in (self.methods or ()):
            return await super().handle(scope, receive, send)
        service, access = scope["app"].state["context"]
        call = RequestContext(scope, receive, service, access)
        request_id, timestamps = _get_request_id(call.raw_headers), call.stage_timestamps
        try:
            access.require_role(self._role, call.raw_headers)
            body = orjson.dumps(await self.endpoint(call, **await self._parse_arguments(call)))
            status, headers = 200, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        except Exception as error:
            status, headers, body = render_problem(problem := to_problem(error))
            metrics.PROBLEMS.labels(problem.reason).inc()
            if status == 500:
                log.exception("%s", problem, extra=self._get_log_fields(request_id, status))
        finally:
            service.buffered_bytes -= call.buffered_bytes
        timestamps.append(perf_counter())
        seconds = timestamps[-1] - timestamps[0]
        if service.settings.access_log:
            log.info("Answered in %.3f ms", 1000 * seconds, extra=self._get_log_fields(request_id, status))
        headers.append((b"x-request-id", request_id))
        if status == 200 and self.name == "rank":
            headers.append((b"server-timing", _record_stages(timestamps)))
        metrics.get_buffer(metrics.REQUEST_SECONDS, self.name, status).append(seconds)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    def _get_log_fields(self, request_id: bytes, status: int) -> dict[str, object]:
        """The route's name, not its path, as the log must contain no user id."""
        return {"request_id": request_id.decode(), "route": self.name, "status": status}


def _record_stages(timestamps: list[float]) -> bytes:
    """Record each stage's duration in the metrics, and return the Server-Timing header."""
    durations_ms = []
    for buffer, seconds in zip(_STAGE_BUFFERS, map(sub, timestamps[1:], timestamps), strict=True):
        buffer.append(seconds)
        durations_ms.append(1000 * seconds)
    return _SERVER_TIMING % tuple(durations_ms)
