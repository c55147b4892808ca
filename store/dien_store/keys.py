"""The keys and values in Redis. docs/redis.md describes them for users."""

from bisect import bisect_left
from functools import cache
from itertools import count
from typing import Literal, NamedTuple, NotRequired, Self

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from typing_extensions import TypedDict

from dien_core.timestamps import get_now_ms
from dien_model.counts.decay import MINUTE_MS
from dien_model.features.text import ACTION, BEFORE_NAME, unpack_features

UserKey = Literal["events", "profile", "shown", "clicked", "converted", "deleted"]

PREFIX = "dien:v1"
CAP = f"{PREFIX}:history-cap"
EVENT_FIELDS = f"{PREFIX}:event-fields"
LOADED = f"{PREFIX}:{{{CAP}}}:loaded"  # in the cap's slot of a cluster
WITNESS = f"{PREFIX}:witness:"

COLLECT_CLAIM = f"{PREFIX}:collect-claim"
AGGREGATORS = f"{PREFIX}:aggregators"
CATALOGUE = f"{PREFIX}:{{catalogue}}"
ITEMS = f"{CATALOGUE}:items"
ITEM_CHANGES = f"{CATALOGUE}:changes"

PARTITION_COUNT = 16
DEFAULT_CAP = 100
SKEW_MS = 60_000  # a row that is further ahead is in the future
FUTURE_KEPT = 1000  # of a user's events, in addition to the cap
IDLE_SECONDS = 400 * 86_400
CHANGES_KEPT = 200

# A ranking has counts only this many minutes back from the latest row, or from now if that is earlier.
# Compaction leaves two more minutes intact, for clock skew.
EXACT_MINUTES = 10
UNCOMPACTED_MINUTES = EXACT_MINUTES + 2

# An event is its time, its item id and its packed features. Events have equal scores in a sorted set,
# so they order as text: by time, then as training orders ties.
TIME_DIGITS = 13


def encode_event(time_ms: int, item: str = "") -> str:
    return str(time_ms).zfill(TIME_DIGITS) + item


@cache
def find_hash_tags(tag_count: int) -> list[str]:
    """Return one hash tag in each of `tag_count` equal ranges of a cluster's slots."""
    tags: dict[int, str] = {}
    candidates = (f"{{{number}}}" for number in count())
    while len(tags) < tag_count:
        tags.setdefault(key_slot((tag := next(candidates)).encode()) * tag_count // REDIS_CLUSTER_HASH_SLOTS, tag)
    return [tags[index] for index in range(tag_count)]


def get_partition_prefixes() -> list[str]:
    return [f"{PREFIX}:partition:{tag}" for tag in find_hash_tags(PARTITION_COUNT)]


def get_user_key(user_id: str, name: UserKey) -> str:
    """`u:` keeps the hash tag from being empty, whatever the id."""
    return f"{PREFIX}:{{u:{user_id}}}:{name}"


class Deletion(NamedTuple):
    time_ms: int
    future_times: set[int]  # of the deleted rows that were dated after the deletion

    @classmethod
    def parse(cls, text: str) -> Self:
        time_ms, *future_times = map(int, text.split())
        return cls(time_ms, set(future_times))

    def covers(self, time_ms: int) -> bool:
        return time_ms < self.time_ms or time_ms in self.future_times


def get_future_cutoff_ms() -> int:
    return get_now_ms() + SKEW_MS


def get_horizon_minute(latest_minute: int, minutes: int = UNCOMPACTED_MINUTES) -> int:
    """It follows the rows' own times, so that an old log keeps its last minutes, but a future row does not move it."""
    return min(latest_minute, get_now_ms() // MINUTE_MS) - minutes


def select_history(events: list[str], now: int, longest: int, max_age_ms: int | None) -> tuple[list[str], bool]:
    """The history at a time, and whether an event was too old for it."""
    floor = 0 if max_age_ms is None else bisect_left(events, encode_event(max(now - max_age_ms, 0)))
    end = bisect_left(events, encode_event(now))
    return events[max(floor, end - longest) : end], floor > 0


def parse_timestamps(events: list[str]) -> list[int]:
    return [int(event[:TIME_DIGITS]) for event in events]


def item_ids(events: list[str]) -> list[str]:
    return [event[TIME_DIGITS:].partition(BEFORE_NAME)[0] for event in events]


class StoredEvent(TypedDict):
    item_id: str
    timestamp: int
    action: NotRequired[str]
    features: NotRequired[dict[str, str]]


def describe(event: str) -> StoredEvent:
    """An event as the API shows it."""
    described = StoredEvent(item_id=item_ids([event])[0], timestamp=parse_timestamps([event])[0])
    fields = unpack_features(event)
    if ACTION in fields:
        described["action"] = fields.pop(ACTION)
    if fields:
        described["features"] = fields
    return described
