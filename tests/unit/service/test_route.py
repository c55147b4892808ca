"""Reading a request's body."""

import asyncio
from types import SimpleNamespace

import pytest

from dien_service.protocol.errors import Problem
from dien_service.protocol.requests import LIMITS
from dien_service.scheduling.deadlines import Deadlines
from dien_service.web.route import RequestContext


def test_incomplete_body_times_out_with_408(monkeypatch):
    async def read_incomplete_body():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
        call = RequestContext({"headers": []}, messages.get, SimpleNamespace(deadlines=Deadlines()), None)
        await asyncio.wait_for(call.read_body(), 60)

    monkeypatch.setitem(LIMITS, "body_seconds", 0.01)
    with pytest.raises(Problem) as raised:
        asyncio.run(read_incomplete_body())
    assert raised.value.status == 408
