"""What Redis was loaded with. Redis itself records it, so that every worker can tell a new user from a lost one."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain
from secrets import token_hex

from dien_core import errors
from dien_core.errors import Parameter, UserError
from dien_core.limits import DAY_MS
from dien_core.timestamps import get_now_ms
from dien_model.features.text import BEFORE_NAME
from dien_store import keys
from dien_store.connection import Connection, RedisStoreError

# The record's fields. `users` holds the profiles' columns, and `kept` the lowest cap since events were loaded.
_ID, IS_LOADED, _USERS, _SENTINELS_UNTIL, _KEPT = "id", "events", "users", "witnessed", "kept"
# Prefixes of its other fields: a profile column or an item field's counts that a served model reads, a table that was
# loaded, with the period of its rows, and a table that was loaded before Redis lost its keys.
_READS, _COUNTS, _TABLE, _LOST = "reads:", "counts:", "table:", "lost:"
_ANY, _WEIGHTED = "*", "weighted"
_SENTINEL_SLOTS, _SENTINELS_PER_SLOT = 32, 8
_TO_OVERRIDE = "give ", Parameter("change_fields", True), " to change them on purpose."

# A cap with no record is from a release that kept none, so that Redis counts as loaded.
_BEGIN = f"""
if redis.call('HSETNX', KEYS[1], '{_ID}', ARGV[1]) == 1 and redis.call('EXISTS', KEYS[2]) == 1 then
    redis.call('HSET', KEYS[1], '{IS_LOADED}', '1', '{_USERS}', '{_ANY}')
end
redis.call('SET', KEYS[2], ARGV[2], 'NX')
local kept = redis.call('HGET', KEYS[1], '{_KEPT}') or math.huge
redis.call('HSET', KEYS[1], '{_KEPT}', math.min(kept, redis.call('GET', KEYS[2])))
"""
_FINISH = f"return redis.call('HGET', KEYS[1], '{_ID}') == ARGV[1] and redis.call('HSET', KEYS[1], unpack(ARGV, 2))"


def _get_sentinel_keys() -> list[list[str]]:
    """Return unused keys, which eviction takes early, in groups that are spread over a cluster's slots."""
    tags = keys.find_hash_tags(_SENTINEL_SLOTS)
    return [[f"{keys.WITNESS}{tag}:{n}" for n in range(_SENTINELS_PER_SLOT)] for tag in tags]


def _split_names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


class LoadState:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._record: dict[str, str] = {}
        self._evictions: dict[str, int] = {}
        self._known_tables = set[str]()  # every table that this process has seen loaded
        self.cap = keys.DEFAULT_CAP
        self.event_fields: frozenset[str] | None = None  # what a load stores of each event
        self.counted_fields = list[str]()
        self.loaded = self.lost = False

    @property
    def id(self) -> str:
        """It changes when Redis comes back empty."""
        return self._record[_ID]

    @property
    def kept(self) -> int:
        """A history of this many events may have lost older ones."""
        return int(self._record.get(_KEPT, self.cap))

    @property
    def weighted_until(self) -> int:
        """The time of the last loaded impression with a weight over 1."""
        return int(self._record.get(_WEIGHTED, 0))

    async def record_weighted_rows(self, last_time: int) -> None:
        await self._connection.run(("HSET", keys.LOADED, _WEIGHTED, max(last_time, self.weighted_until)))

    def get_period(self, table: str) -> list[int]:
        """Return the first and last time of the table's loaded rows, or nothing."""
        return list(map(int, self._record.get(_TABLE + table, "").split()))

    def _list_names(self, prefix: str) -> list[str]:
        return [field.removeprefix(prefix) for field in self._record if field.startswith(prefix)]

    def mark_lost(self) -> RedisStoreError:
        self.loaded, self.lost = False, True
        return RedisStoreError("Redis has lost what it was loaded with. Run `dien load` again, with all the tables.")

    async def fetch_event_fields(self) -> list[str]:
        """Unlike `read`, this writes nothing to an empty Redis."""
        [text] = await self._connection.run(("GET", keys.EVENT_FIELDS))
        return _split_names(text or "")

    async def read(self, cap: int = 0) -> None:
        """The first caller sets the cap, so that every writer trims alike."""
        commands = ("HGETALL", keys.LOADED), ("GET", keys.CAP), ("GET", keys.EVENT_FIELDS)
        while not all((replies := await self._connection.run(*commands))[:2]):
            await self._connection.run(("EVAL", _BEGIN, 2, keys.LOADED, keys.CAP, token_hex(8), cap or self.cap))
        self._record, self.cap = replies[0], int(replies[1])
        self.event_fields = None if replies[2] is None else frozenset(_split_names(replies[2]))
        self.lost = (self.loaded or self.lost) and IS_LOADED not in self._record
        self.loaded, self.counted_fields = IS_LOADED in self._record, self._list_names(_COUNTS)
        self._known_tables.update(self._list_names(_TABLE))

    async def check(self, cap: int = 0) -> None:
        """`read`, and withdraw the record if keys were evicted or a cluster's node has lost its own."""
        await self.read(cap)
        previous, self._evictions = self._evictions, await self._connection.count_evictions() or self._evictions
        is_intact = all(evicted <= previous.get(node, evicted) for node, evicted in self._evictions.items())
        needs_sentinels = self._connection.is_sharded or not self._evictions
        if needs_sentinels and self._has_sentinels():
            found = await self._connection.run(*(("EXISTS", *group) for group in _get_sentinel_keys()))
            is_intact &= min(found) == _SENTINELS_PER_SLOT
        if not is_intact:
            tables = (_TABLE + name for name in self._known_tables)
            await self._connection.run(("HDEL", keys.LOADED, IS_LOADED, _USERS, _SENTINELS_UNTIL, *tables))
            await self.read()
        if needs_sentinels and not self._has_sentinels():
            with suppress(RedisStoreError):  # a full Redis still serves
                await self._write_sentinels()

    def _has_sentinels(self) -> bool:
        return int(self._record.get(_SENTINELS_UNTIL, 0)) > get_now_ms()

    async def _write_sentinels(self) -> None:
        """They expire as users do, or some policies would spare them, and so are renewed a day before."""
        sentinels, until = chain.from_iterable(_get_sentinel_keys()), get_now_ms() + 1000 * keys.IDLE_SECONDS - DAY_MS
        await self._connection.run(*(("SET", key, 1, "EX", keys.IDLE_SECONDS) for key in sentinels))
        await self._connection.run(("HSET", keys.LOADED, _SENTINELS_UNTIL, until))

    async def require(self, history: int, event_fields: Collection[str]) -> None:
        """Reject a model that would get less of a history here than it had in training."""
        await self.check(max(self.cap, history))
        if message := self._find_missing_events(history, event_fields):
            raise UserError(message)

    async def declare(self, event_fields: Collection[str], profile_fields: Collection[str]) -> None:
        """Record what the served models read, so that no load leaves it out, and the tables that Redis has lost."""
        if self.event_fields is None:
            await self._register_event_fields(event_fields)
        await self._add_names(_READS, profile_fields)
        await self._add_names(_LOST, self._known_tables.difference(self._list_names(_TABLE)))

    async def declare_counted_fields(self, names: Collection[str]) -> None:
        await self._add_names(_COUNTS, names)

    async def _add_names(self, prefix: str, names: Collection[str]) -> None:
        if new_fields := [prefix + name for name in names if prefix + name not in self._record]:
            await self._connection.run(*(("HSET", keys.LOADED, field, 1) for field in new_fields))
            await self.read()

    def find_missing_data(
        self, history: int, event_fields: Collection[str], profile_fields: Collection[str], log_table: str = "events"
    ) -> str:
        """Return why a model's scores would not be those of `dien score`, or ''. `log_table` gives its histories."""
        tables = set(self._list_names(_TABLE))
        missing = self._known_tables.union(self._list_names(_LOST)) - tables
        # A record that lists no table is from an earlier release.
        if not self.loaded or (log_table not in tables and (tables or log_table != "events")):
            missing.add(log_table)
        if missing:
            state = "has lost" if self._known_tables - tables else "was not loaded with"
            command = errors.Command("load", **dict.fromkeys(sorted(missing), "FILE")).format_for_cli()
            return (
                f"Redis {state} the {', '.join(sorted(missing))}. Run {command}, with any other tables that the model "
                "was trained on, or `dien load` alone if Redis is meant to be as it is."
            )
        columns = self._record.get(_USERS, "")
        if columns != _ANY and (missing := set(profile_fields) - set(columns.split(BEFORE_NAME))):
            return (
                f"Redis was not loaded with the users' {', '.join(sorted(missing))}. Run `dien load --users FILE`, "
                "or `dien load` alone if profiles come through the API."
            )
        return self._find_missing_events(history, event_fields)

    async def begin_load(
        self, cap: int | None, event_fields: Collection[str] | None, columns: Collection[str] | None, change: bool
    ) -> bool:
        """Return whether the events' fields change. A table that is not being loaded has None."""
        await self.check(cap or 0)
        if cap and self.cap > cap:
            raise UserError(
                f"Redis keeps {self.cap} events a user, and a running model may need them all. Leave out ",
                Parameter("history_cap"),
                f", or stop the service and delete the key {keys.CAP} first.",
            )
        if columns is not None and (missing := sorted(set(self._list_names(_READS)) - set(columns))):
            if not change:
                raise UserError(
                    f"A served model reads the users' {', '.join(missing)}. Give those columns, or ", *_TO_OVERRIDE
                )
            await self._connection.run(("HDEL", keys.LOADED, *(_READS + name for name in missing)))
        stored = frozenset() if event_fields is None else await self._register_event_fields(event_fields)
        if (changes := stored != frozenset(event_fields or ())) and not change:
            option = Parameter("event_fields", ",".join(sorted(stored or ())))
            advice = ", and a served model may read them. Give the same ones, or "
            raise UserError("Redis keeps events with ", option, advice, *_TO_OVERRIDE)
        if cap:
            await self._connection.run(("HSETNX", keys.LOADED, _KEPT, self.cap), ("SET", keys.CAP, cap))
            await self.read()
        return changes

    async def finish_load(
        self,
        start_id: str,
        periods: Mapping[str, Collection[int]],
        event_fields: Collection[str] | None,
        kept: int | None,
        columns: Collection[str] | None,
    ) -> None:
        """`periods` has each loaded table. If events were loaded, histories are complete up to `kept` events."""
        await self.read()
        entries: list[object] = [_ID, start_id, *([_KEPT, kept] if kept else [])]
        if self.loaded and not self._list_names(_TABLE):  # by an earlier release
            periods = {"events": (), **periods}
        for table, period in periods.items():
            times = [*period, *self.get_period(table)]
            entries += _TABLE + table, f"{min(times)} {max(times)}" if times else ""
        if {"events", "impressions"} & periods.keys():
            entries += IS_LOADED, 1
        if columns is not None:
            entries += _USERS, BEFORE_NAME.join(columns)
        if event_fields is not None:
            await self._connection.run(("SET", keys.EVENT_FIELDS, ",".join(sorted(set(event_fields)))))
        if await self._connection.run(("EVAL", _FINISH, 1, keys.LOADED, start_id, *entries)) == [None]:
            raise RedisStoreError("Redis lost its keys during the load. Run it again.")
        await self.check()

    async def accept(self, event_fields: Collection[str] | None, kept: int) -> None:
        """Declare that whatever Redis holds is intended, even nothing."""
        periods = dict.fromkeys(("events", "impressions", "items", "users"), ())
        await self.finish_load(self.id, periods, event_fields, kept, [_ANY])

    async def _register_event_fields(self, event_fields: Collection[str]) -> frozenset[str] | None:
        await self._connection.run(("SET", keys.EVENT_FIELDS, ",".join(sorted(set(event_fields))), "NX"))
        await self.read()
        return self.event_fields

    def _find_missing_events(self, history: int, event_fields: Collection[str]) -> str:
        if self.event_fields is not None and not self.event_fields >= set(event_fields):
            names = ",".join(sorted(self.event_fields.union(event_fields)))
            return (
                "The model reads fields of events that were not loaded into Redis. "
                f"Run `dien load --event-fields {names} --change-fields` with the events."
            )
        if self.cap < history:
            return (
                f"The model reads {history} events a user, but Redis keeps only {self.cap}. "
                f"Run `dien load --history-cap {history}` with the events, or train with --max-history {self.cap}."
            )
        return ""
