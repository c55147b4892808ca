"""A temporary Redis for the demo, which alone may fall back to fakeredis."""

import asyncio
import shutil
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from dien_core.errors import UserError
from dien_core.progress import console
from dien_store.connection import Connection, connect


def create_fake_connection() -> Connection:
    from fakeredis import FakeAsyncRedis

    return Connection(FakeAsyncRedis(decode_responses=True), "fakeredis", timeout=5)


@asynccontextmanager
async def start_private_redis(directory: Path) -> AsyncIterator[Connection]:
    if not (program := shutil.which("redis-server")):
        console.print("No redis-server is on PATH, so the demo uses fakeredis, in process")
        yield create_fake_connection()
        return

    console.print("Starting a private redis-server")
    socket = directory / "redis.sock"
    arguments = [program, "--port", "0", "--unixsocket", str(socket), "--save", ""]
    # A new session, so that Ctrl-C stops the service first.
    with subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        try:
            while not socket.exists():
                if server.poll() is not None:
                    raise UserError(f"{program} did not start. Remove it from PATH to use fakeredis.")
                await asyncio.sleep(0.02)
            async with connect(f"unix://{socket}", timeout=5) as connection:
                yield connection
        finally:
            server.terminate()
