"""Concurrent requests share their round trips to Redis."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any


class Coalescer:
    """One call of `send` is in flight at a time, and the items that arrive meanwhile form the next.

    A caller that times out cancels only its own future. Cancelling the call would close the connection,
    and cause a reconnect storm against a slow server.
    """

    def __init__(self, send: Callable[..., Awaitable[list[Any]]]) -> None:
        self._send = send  # returns one result per item
        self._pending: list[tuple[tuple[Any, ...], asyncio.Future[list[Any]]]] = []
        self._sender: asyncio.Task[None] | None = None

    def submit(self, *items: Any) -> asyncio.Future[list[Any]]:
        results = asyncio.get_running_loop().create_future()
        self._pending.append((items, results))
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_pending())
        return results

    async def _send_pending(self) -> None:
        while calls := [call for call in self._pending if not call[1].done()]:
            self._pending = []
            try:
                results = iter(await self._send(*(item for items, _ in calls for item in items)))
            except Exception as error:
                for _, future in calls:
                    if not future.done():
                        future.set_exception(copy(error))
                continue
            for items, future in calls:
                result = [next(results) for _ in items]
                if not future.done():
                    future.set_result(result)
        self._pending = []
