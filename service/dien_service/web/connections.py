"""An HTTP/1.1 protocol for uvicorn, on httptools. Unlike uvicorn's, it limits request heads and applies admission
control before a request costs a task, and it writes each response with one system call.
"""

import asyncio
import logging
from collections import deque
from functools import cache, lru_cache
from http import HTTPStatus
from time import perf_counter
from typing import Any, cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp, Message, Scope
from uvicorn.server import ServerState

from dien_service.protocol.errors import Problem
from dien_service.protocol.requests import LIMITS
from dien_service.scheduling.admission import Admission
from dien_service.web.errors import Response, render_problem
from dien_service.web.route import reject_ranking

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's, so that it closes idle connections first
_READ_BUFFER_BYTES = 64 << 10  # of a body that its handler has not read yet, above which reading pauses
_MAX_HEAD_BYTES = LIMITS["head_bytes"]
_HEAD_TOO_LARGE = Problem(431, "large", f"The URL and headers may have {_MAX_HEAD_BYTES} bytes at most.")
_MALFORMED = Problem(400, "invalid", "The request is not valid HTTP/1.1.")

log = logging.getLogger(__name__)


@cache
def _format_status_line(status: int) -> bytes:
    return b"HTTP/1.1 %d %b" % (status, HTTPStatus(status).phrase.encode())


@lru_cache(16)
def _parse_target(method: bytes, target: bytes) -> Scope:
    url = httptools.parse_url(target)
    path, query = unquote(url.path.decode("ascii")), url.query or b""
    return {"method": method.decode(), "path": path, "raw_path": url.path, "query_string": query}


class _Exchange:
    """One request and its response. `receive` and `send` are the ASGI callables."""

    is_started = is_complete = has_response = is_finished = False
    body = response_body = b""
    _waiter: asyncio.Future[None] | None = None

    def __init__(self, connection: "HttpProtocol", scope: Scope, keep_alive: bool) -> None:
        self._connection, self.scope, self.keep_alive = connection, scope, keep_alive

    def wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> Message:
        if not (self.body or self.is_complete or self.is_finished):
            if not self._waiter and dict(self.scope["headers"]).get(b"expect", b"").lower() == b"100-continue":
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._waiter = self._connection.loop.create_future()
            self._connection.update_reading()
            await self._waiter
        if self.is_finished:
            return {"type": "http.disconnect"}
        body, self.body = self.body, b""
        return {"type": "http.request", "body": body, "more_body": not self.is_complete}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start_message = message
            return
        self.response_body += message.get("body", b"")
        if not message.get("more_body"):
            # Deferred, so that a batch's responses are serialised back to back, while that code is in the CPU cache.
            response = self._start_message["status"], self._start_message["headers"], self.response_body
            self._connection.loop.call_soon(self._connection.finish, self, response)
            self.has_response = True

    def start(self) -> None:
        if not self.is_finished:
            if self.is_complete:
                self.scope["complete_body"] = self.body  # a shortcut around `receive`
            asyncio.Task(self._run_app(), loop=self._connection.loop, eager_start=True)

    def reject(self) -> None:
        self._connection.finish(self, reject_ranking(self.scope))

    async def _run_app(self) -> None:
        tasks, task = self._connection.state.tasks, cast("asyncio.Task[None]", asyncio.current_task())
        tasks.add(task)
        try:
            await self._connection.app(self.scope, self.receive, self.send)
        except Exception:
            log.exception("Unhandled error in the application.")
        finally:
            tasks.remove(task)
            if not self.has_response:
                self._connection.transport.close()


class HttpProtocol(asyncio.Protocol):
    """One connection. Pipelined requests run one at a time, and every response must have a Content-Length."""

    transport: asyncio.Transport

    def __init__(self, app: ASGIApp, scope: Scope, admission: Admission, server_state: ServerState, **_: Any) -> None:
        self.app, self.state, self.loop = app, server_state, asyncio.get_running_loop()
        self._base_scope, self._admission = scope, admission
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # which is then ignored
        self._exchanges: deque[_Exchange] = deque()
        self._parsing: _Exchange | None = None  # the exchange whose body is being parsed
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._is_between_requests = self._is_reading_paused = self._is_writing_paused = False
        self._keep_alive, self._idle_seconds = not server_state.lame_duck, 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.state.connections.add(cast(Any, self))
        self._timer = self.loop.call_later(LIMITS["head_seconds"], self._check_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self.state.connections.discard(cast(Any, self))
        self._timer.cancel()
        del self._parser  # breaks a reference cycle
        while self._exchanges:
            exchange = self._exchanges.pop()
            exchange.is_finished = True
            exchange.wake_reader()

    def data_received(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _MAX_HEAD_BYTES):
                chunk = data[start : start + _MAX_HEAD_BYTES]
                self._head_bytes += len(chunk)  # until a callback shows that the head has ended
                self._parser.feed_data(chunk)
                if self._head_bytes >= _MAX_HEAD_BYTES:
                    return self._close_with(_HEAD_TOO_LARGE)
        except httptools.HttpParserUpgrade:
            pass  # the request is answered without upgrading, and the connection is then closed
        except httptools.HttpParserError:
            return self._close_with(_MALFORMED)
        return self._start_next()

    def on_message_begin(self) -> None:
        self._url, self._headers, self._host_count = b"", [], 0
        self._idle_seconds, self._is_between_requests = 0, False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._parsing:  # trailers are ignored
            self._headers.append((name := name.lower(), value.rstrip()))
            self._host_count += name == b"host"

    def on_headers_complete(self) -> None:
        parser, is_http_11 = self._parser, self._parser.get_http_version() == "1.1"
        if self._host_count > 1 or (is_http_11 and not self._host_count):
            raise httptools.HttpParserError("RFC 9112 requires one Host header")
        scope = {**self._base_scope, **_parse_target(parser.get_method(), self._url)}
        scope["headers"], scope["arrival_time"] = self._headers, perf_counter()
        keep_alive = is_http_11 and parser.should_keep_alive() and not parser.should_upgrade()
        self._parsing, self._head_bytes = _Exchange(self, scope, keep_alive), 0
        self._exchanges.append(self._parsing)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if (exchange := self._parsing) and not exchange.is_finished:
            exchange.body += body
            exchange.wake_reader()

    def on_message_complete(self) -> None:
        assert self._parsing
        self._parsing.is_complete = self._is_between_requests = True
        self._parsing.wake_reader()
        self._parsing, self._head_bytes = None, 0

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._start_next()

    def retire(self, within: float = 0) -> None:
        """uvicorn calls this on SIGTERM. The next response closes the connection."""
        self._keep_alive = False

    def shutdown(self) -> None:
        self.retire()
        if not self._exchanges:
            self.transport.close()

    def finish(self, exchange: _Exchange, response: Response) -> None:
        if exchange.is_finished or self.transport.is_closing():
            return
        status, headers, body = response
        keep_alive = self._keep_alive and exchange.keep_alive and status != 408
        self._write_response(status, headers, b"" if exchange.scope["method"] == "HEAD" else body, keep_alive)
        exchange.is_finished, self._idle_seconds = True, 0
        self._exchanges.popleft()
        if self._exchanges or self._is_reading_paused:
            self.loop.call_soon(self._start_next)

    def update_reading(self) -> None:
        """Stop reading from the socket while a request is pipelined or a body is unread."""
        exchanges = self._exchanges
        should_pause = len(exchanges) > 1 or (bool(exchanges) and len(exchanges[0].body) > _READ_BUFFER_BYTES)
        if should_pause != self._is_reading_paused and not self.transport.is_closing():
            self._is_reading_paused = should_pause
            (self.transport.pause_reading if should_pause else self.transport.resume_reading)()

    def _start_next(self) -> None:
        if self._exchanges and not ((exchange := self._exchanges[0]).is_started or self._is_writing_paused):
            exchange.is_started = True
            if exchange.scope["path"] == "/v1/rank":
                self._admission.submit(exchange)
            else:
                exchange.start()
        self.update_reading()

    def _write_response(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes, keep_alive: bool) -> None:
        lines = _format_status_line(status), *map(b": ".join, self.state.default_headers + headers)
        self.transport.write(b"\r\n".join((*lines, b"" if keep_alive else b"connection: close\r\n", body)))
        if not keep_alive:
            self.transport.close()

    def _close_with(self, problem: Problem) -> None:
        if not self.transport.is_closing():
            self._write_response(*render_problem(problem), keep_alive=False)

    def _check_idle(self) -> None:
        """Close the connection if its client stalls within a request, or sends none for `KEEP_ALIVE_SECONDS`."""
        if not (self._exchanges and self._exchanges[0].is_started):
            if self._idle_seconds >= (KEEP_ALIVE_SECONDS if self._is_between_requests else LIMITS["head_seconds"]):
                self.transport.abort()
            self._idle_seconds += LIMITS["head_seconds"]
        self._timer = self.loop.call_later(LIMITS["head_seconds"], self._check_idle)
