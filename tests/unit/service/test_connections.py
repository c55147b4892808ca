"""The HTTP/1.1 protocol over loopback sockets, in front of an echo application."""

import asyncio
import re
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from uvicorn.server import ServerState

from dien_service.protocol.requests import LIMITS
from dien_service.scheduling.admission import Admission
from dien_service.web import connections
from dien_service.web.connections import HttpProtocol

GET = b"GET /a%2Fb?c HTTP/1.1\r\nHost: x\r\n"


async def echo_request(scope, receive, send):
    """Respond with the path and the body. /early responds without reading the body, and /crash raises."""
    body, has_more = scope["path"].encode(), scope["path"] != "/early"
    if scope["path"] == "/crash":
        raise RuntimeError
    while has_more:
        message = await receive()
        body, has_more = body + message.get("body", b""), message.get("more_body")
    await asyncio.sleep(0)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body[:1], "more_body": True})
    await send({"type": "http.response.body", "body": body[1:]})


def build_post(body, path=b"/", headers=b""):
    return b"POST %b HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n%b" % (path, headers, len(body), body)


@asynccontextmanager
async def open_connection(has_capacity):
    state, admission = ServerState(), Admission(lambda: has_capacity, max_wait=0)
    factory = partial(HttpProtocol, echo_request, {}, admission, state)
    async with asyncio.timeout(60), await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())

        async def read_response():
            head = await reader.readuntil(b"\r\n\r\n")
            return int(head[9:12]), await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))

        try:
            yield SimpleNamespace(state=state, reader=reader, write=writer.write, read_response=read_response)
        finally:
            writer.close()


def run_scenario(scenario, has_capacity=True):
    async def run_test():
        async with open_connection(has_capacity) as client:
            await scenario(client)

    uvloop.run(run_test())


@given(st.lists(st.sampled_from([0, 1, 70_000, 300_000]), min_size=1, max_size=4), st.sampled_from([7001, 10**7]))
def test_pipelined_requests_are_answered_in_order_for_any_segmentation(sizes, segment_size):
    async def run_steps(client):
        bodies = [b"%d" % index * size for index, size in enumerate(sizes)]
        stream = b"".join(build_post(body) + build_post(body, b"/early") for body in bodies)
        for start in range(0, len(stream), segment_size):
            client.write(stream[start : start + segment_size])
            await asyncio.sleep(0)
        for body in bodies:
            assert [await client.read_response() for _ in range(2)] == [(200, b"/" + body), (200, b"/early")]

    run_scenario(run_steps)


def test_chunked_body_expect_continue_and_head_share_one_connection():
    async def run_steps(client):
        client.write(b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-Continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert await client.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.write(b"2\r\nab\r\n1\r\nc\r\n0\r\nTrailer: t\r\n\r\n" + GET.replace(b"GET", b"HEAD") + b"\r\n")
        assert await client.read_response() == (200, b"/abc")
        assert b"content-length: 4" in await client.reader.readuntil(b"\r\n\r\n")
        client.write(GET + b"\r\n")
        assert await client.read_response() == (200, b"/a/b")

    run_scenario(run_steps)


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (GET + b"Connection: close\r\n\r\n" + GET + b"\r\n", 200),
        (b"GET / HTTP/1.0\r\n\r\n", 200),
        (GET + b"Connection: upgrade\r\nUpgrade: h2c\r\n\r\n", 200),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (GET + b"Host: y\r\n\r\n", 400),
        (build_post(b"a", headers=b"Transfer-Encoding: chunked\r\n"), 400),
        (b"nonsense\r\n\r\n", 400),
        (GET + b"x: " + b"x" * (LIMITS["head_bytes"] - len(GET) - 3), 431),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_connection_closes_after_one_response(request_bytes, status):
    async def run_steps(client):
        client.write(request_bytes)
        assert (await client.read_response())[0] == status and await client.reader.read() == b""

    run_scenario(run_steps)


@pytest.mark.parametrize("request_bytes", [b"", GET, b"GET /crash HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_stalled_request_or_application_error_closes_the_connection(monkeypatch, request_bytes):
    async def run_steps(client):
        client.write(request_bytes)
        assert await client.reader.read() == b""

    monkeypatch.setitem(LIMITS, "head_seconds", 0.02)
    run_scenario(run_steps)


def test_idle_connection_outlives_the_head_timeout_until_the_keep_alive_timeout(monkeypatch):
    async def run_steps(client):
        client.write(GET + b"\r\n")
        await client.read_response()
        [protocol] = client.state.connections
        for _ in range(5):
            protocol._check_idle()
        client.write(GET + b"\r\n")
        assert await client.read_response() == (200, b"/a/b")
        for _ in range(2 + connections.KEEP_ALIVE_SECONDS // LIMITS["head_seconds"]):
            protocol._check_idle()
        assert await client.reader.read() == b""

    run_scenario(run_steps)


def test_overload_rejects_rankings_but_not_other_requests():
    async def run_steps(client):
        client.write(build_post(b"x" * 200_000, b"/v1/rank", b"X-Request-Id: r1\r\n") + GET + b"\r\n")
        head = await client.reader.readuntil(b"}")
        assert all(part in head for part in (b"HTTP/1.1 503", b"retry-after: 1", b"x-request-id: r1", b"overloaded"))
        assert await client.read_response() == (200, b"/a/b")

    run_scenario(run_steps, has_capacity=False)
