"""The connection to Redis, standalone or Cluster, and its error handling."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import hiredis
from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE

from dien_core.errors import Parameter, UserError
from dien_store import keys, metrics

Command = Sequence[Any]

CONNECTIONS = 16
PAUSE_SECONDS = 0.2  # after a lost connection, so that callers fail fast and do not all reconnect

_URL = Parameter("redis_url")
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

log = logging.getLogger(__name__)


class Binary(tuple[Any, ...]):
    """A command whose reply stays bytes."""


class RedisStoreError(UserError):
    """Redis could not be reached, or rejected a command."""


def _get_options(command: Command) -> dict[str, bool]:
    return {NEVER_DECODE: True} if type(command) is Binary else {}


class Connection:
    def __init__(self, client: Redis | RedisCluster, address: str, timeout: float, is_sharded: bool = False) -> None:
        self.client, self.address, self._timeout = client, address, timeout
        self.is_sharded = is_sharded  # whether the keys of one command must share a slot
        self._idle = list[Any]()  # the connections of a standalone server
        self._semaphore = asyncio.Semaphore(CONNECTIONS)
        self._paused_until = self._last_logged = 0.0
        self._last_error, self._has_info = "", True

    async def run(self, *commands: Command) -> list[Any]:
        """One round trip. Every command here is safe to repeat."""
        async with self._semaphore:
            return await self.read(*commands, raw=False) if commands else []

    async def read(self, *commands: Command, raw: bool = True) -> list[Any]:
        """`run` without waiting for a free connection, for one caller at a time. Its replies need no parsing."""
        if monotonic() < self._paused_until:
            raise RedisStoreError(self._last_error)
        try:
            if isinstance(self.client, Redis):
                return await self._run_standalone(self.client, commands, raw)
            pipeline = self.client.pipeline()
            for command in commands:
                pipeline.execute_command(*command, **_get_options(command))
            return list(await pipeline.execute())
        except _FAILURES as error:
            raise self._convert_error(error) from error

    async def count_evictions(self) -> dict[str, int]:
        """Return each primary's evicted key count, or nothing if INFO is denied."""
        client = self.client
        try:
            if isinstance(client, Redis):
                stats = {self.address: await client.info("stats")} if self._has_info else {}
            else:
                nodes = client.get_primaries() if self._has_info else []
                stats = {node.name: await client.info("stats", target_nodes=node) for node in nodes}
        except exceptions.ResponseError as error:
            self._has_info = not (isinstance(error, exceptions.NoPermissionError) or "unknown command" in str(error))
            return {}
        except _FAILURES as error:
            raise self._convert_error(error) from error
        return {node: values.get("evicted_keys", 0) for node, values in stats.items()}

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def _run_standalone(self, client: Redis, commands: Sequence[Command], raw: bool) -> list[Any]:
        """redis-py's own pool, packer and timeout per reply cost several times as much."""
        pool, packed = client.connection_pool, b"".join([hiredis.pack_command(tuple(each)) for each in commands])
        options: dict[str, Any] = pool.connection_kwargs
        connection: Any = self._idle.pop() if self._idle else pool.connection_class(**options)
        connection.socket_timeout = None

        async def send_and_receive() -> list[Any]:
            try:
                await connection.send_packed_command(packed)
                if raw:
                    return [await connection.read_response(disable_decoding=type(each) is Binary) for each in commands]
                return [await client.parse_response(connection, each[0], **_get_options(each)) for each in commands]
            except BaseException:
                await connection.disconnect(nowait=True)  # or the next caller would get the unread replies
                raise

        try:
            async with asyncio.timeout(self._timeout):
                try:
                    return await send_and_receive()
                except (exceptions.ConnectionError, exceptions.ResponseError) as error:
                    if isinstance(error, exceptions.ResponseError) and "read only replica" not in str(error):
                        raise
                # The server closed the connection, or has become a replica while its address leads to the primary.
                await self.aclose()
                return await send_and_receive()
        finally:
            self._idle.append(connection)

    def _convert_error(self, error: Exception) -> RedisStoreError:
        metrics.REDIS_ERRORS.inc()
        if "not allowed when used memory" in str(error):  # within a script, Redis 6.2 gives it no error code
            message = "Redis is full, and rejects writes. Raise its maxmemory."
        elif isinstance(error, exceptions.ResponseError):
            # The library's own message quotes the command, and so a user's id.
            message = f"Redis rejected a command: {str(error).rpartition('caused error: ')[2]}"
        else:
            message = f"Redis cannot be reached ({type(error).__name__})."
            self._paused_until = monotonic() + PAUSE_SECONDS
        if message != self._last_error or monotonic() > self._last_logged + 10:
            self._last_logged = monotonic()
            log.error("%s: %s", self.address, message)
        self._last_error = message
        return RedisStoreError(message)


def _reject_eviction_policy(memory: dict[str, Any], address: str) -> None:
    if memory.get("maxmemory") and memory.get("maxmemory_policy", "noeviction") != "noeviction":
        raise UserError(
            f"Redis at {address} evicts keys when it is full ({memory['maxmemory_policy']}), and an evicted user "
            "would be scored as a new one. Set its maxmemory-policy to noeviction."
        )


async def _read_mode(client: Redis | RedisCluster, address: str) -> str:
    try:
        hello = await client.execute_command("HELLO")
    except TypeError as error:
        raise UserError(_URL, f" has an unknown option ({error}). For TLS, write rediss://HOST:PORT.") from None
    except (exceptions.AuthenticationError, exceptions.ResponseError) as error:
        if "wrong number of arguments" in str(error) or "unknown command" in str(error):
            raise UserError(f"Redis at {address} is older than 6.2, the oldest supported version.") from None
        raise UserError(
            f"Redis at {address} refused the connection: {str(error).rstrip('.')}. "
            "Check the user, password and database in ",
            _URL,
            ".",
        ) from None
    mode: str = hello["mode"] if isinstance(hello, dict) else hello[hello.index("mode") + 1]
    if mode == "sentinel":
        raise UserError(f"{address} is a Sentinel. Give ", _URL, " an address that always leads to the primary.")
    return mode


async def _probe_sharding(client: Redis | RedisCluster) -> bool:
    """A proxy in front of shards reports a standalone server, but rejects a script with keys in several slots."""
    if isinstance(client, RedisCluster):
        return True
    try:
        await client.execute_command("EVAL", "return 1", 32, *(keys.WITNESS + tag for tag in keys.find_hash_tags(32)))
    except exceptions.ResponseError:
        return True
    return False


@asynccontextmanager
async def connect(url: str, timeout: float) -> AsyncIterator[Connection]:
    """Connect, and detect whether the server is part of a cluster."""
    options: dict[str, Any] = {
        "decode_responses": True,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        # Once, for a connection that the server closed while it was idle.
        "retry": Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),
    }
    try:
        address = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # without the password
        client: Redis | RedisCluster = Redis.from_url(url, **options)
    except ValueError:
        raise UserError(_URL, " is not a Redis URL. Write redis://HOST:PORT, or rediss:// for TLS.") from None
    try:
        try:
            mode = await _read_mode(client, address)
            with suppress(exceptions.ResponseError):  # an ACL may deny it
                _reject_eviction_policy(await client.info("memory"), address)
            if mode == "cluster":
                await client.aclose()
                client = RedisCluster.from_url(url, require_full_coverage=False, **options)
                await client.initialize()
            is_sharded = await _probe_sharding(client)
        except _FAILURES as error:
            raise RedisStoreError(
                f"Cannot reach Redis at {address}: {str(error).rstrip('.')}. Start it, or correct ", _URL, "."
            ) from error
        async with aclosing(Connection(client, address, timeout, is_sharded)) as connection:
            yield connection
    finally:
        await client.aclose()
