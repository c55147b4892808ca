"""A worker thread for large requests, so that they do not block the event loop."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_SWITCH_SECONDS = 0.0005  # the event loop waits this long for the GIL after each system call

_thread = ThreadPoolExecutor(1, "offload", initializer=sys.setswitchinterval, initargs=(_SWITCH_SECONDS,))


async def run_in_thread_if[*Ts, T](large: bool, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    return await asyncio.wrap_future(_thread.submit(function, *arguments)) if large else function(*arguments)
