"""Events and impressions from the API: into users' keys, the partitions' streams and the journal."""

import asyncio
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np

from dien_core.limits import GUEST, MAX_FUTURE_MS
from dien_core.offload import run_in_thread_if
from dien_core.timestamps import get_now_ms
from dien_model.features.text import ACTION, pack_features
from dien_service.monitoring import metrics
from dien_service.protocol.errors import make_validation_error
from dien_service.protocol.impressions import TOO_FAR_AHEAD
from dien_service.protocol.requests import Event, Impression
from dien_store import keys
from dien_store.feedback import Feedback, hash_version
from dien_store.impression_history import encode_by_user
from dien_store.journal import encode_entry
from dien_store.store import Store
from dien_store.user_writes import Deletions, drop_deleted

_MAX_INLINE_ROWS = 2000  # encoded at a time on the event loop
_OUTCOME_TIMES: dict[keys.UserKey, str] = {"clicked": "click_timestamp", "converted": "conversion_timestamp"}
_NUMERIC_FIELDS = {"position", "ctr", "cvr", "bid", "cpa_bid", *_OUTCOME_TIMES, *_OUTCOME_TIMES.values()}


async def add_events(store: Store, events: list[Event], large: bool = False) -> int:
    """Return how many were stored: all but those from before their user's deletion."""
    store.counts.require_capacity()
    latest_assigned = await run_in_thread_if(large, _assign_timestamps, events, store.contents.cap)
    by_user = await run_in_thread_if(large, _encode_events, events)
    events = drop_deleted(events, await store.add_events(by_user))
    await store.append_feedback(*await run_in_thread_if(large, _build_event_feedback, events))
    metrics.EVENTS.inc(len(events))
    # Wait until the assigned times have passed, so that the caller's next events get later ones.
    while 0 <= (ahead_ms := latest_assigned - get_now_ms()) <= store.contents.cap:
        await asyncio.sleep((ahead_ms + 1) / 1000)
    return len(events)


async def add_impressions(store: Store, *batches: list[Impression], large: bool = False) -> list[int]:
    """Write concurrent requests' batches together. Return how many rows of each were stored."""
    store.counts.require_capacity()
    impressions, deletions = list(chain.from_iterable(batches)), Deletions()
    step = len(impressions) + 1 if large else _MAX_INLINE_ROWS
    for first in range(0, len(impressions), step):
        deletions |= await _write_impressions(store, impressions[first : first + step], large)
    return [len(drop_deleted(batch, deletions)) for batch in batches]


async def _write_impressions(store: Store, impressions: list[Impression], large: bool) -> Deletions:
    feedback, by_user, entry = await run_in_thread_if(large, _encode_impressions, impressions)
    if deletions := await store.users.append_rows("shown", by_user):
        feedback, _, entry = await run_in_thread_if(large, _encode_impressions, drop_deleted(impressions, deletions))
    for name, time_field in _OUTCOME_TIMES.items():
        if len(index_M := np.flatnonzero(feedback.columns.get(name, ()))):
            time_N = np.maximum(feedback.time_N, feedback.columns.get(time_field, 0)).astype(np.int64)
            rows = [(feedback.user_ids[n], time_N[n], feedback.item_ids[n], True) for n in index_M.tolist()]
            await store.users.append_rows(name, encode_by_user(*zip(*rows, strict=True)))
    await store.append_feedback(feedback, entry)
    return deletions


def _assign_timestamps(events: list[Event], cap: int) -> int:
    """Give a user's events without a time consecutive milliseconds, in the order sent. Return the latest."""
    arrival, latest = get_now_ms(), 0
    undated: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.get("timestamp") is None:
            undated[event["user_id"]].append(event)
    for user_id, user_events in undated.items():
        # Only those that a history keeps need come after the user's earlier events.
        first = arrival - max(len(user_events) - (1 if user_id == GUEST else cap), 0)
        for time_ms, event in enumerate(user_events, first):
            event["timestamp"] = time_ms
        latest = max(latest, first + len(user_events) - 1)
    return latest


def _pack_event_features(event: Event) -> str:
    features, action = event.get("features") or {}, event.get("action")
    return pack_features(features | ({ACTION: action} if action else {})) if features or action else ""


def _encode_events(events: list[Event]) -> dict[str, list[str]]:
    limit = get_now_ms() + MAX_FUTURE_MS
    by_user: dict[str, list[str]] = defaultdict(list)
    for index, event in enumerate(events):
        item_id, features = event.get("item_id") or "", event.get("features") or {}
        if not (item_id or any(text for name, text in features.items() if name != ACTION)):
            message = "Field required, unless `features` describe the item."
            raise make_validation_error(f"events[{index}].item_id", message)
        if (time_ms := event["timestamp"] or 0) > limit:
            raise make_validation_error(f"events[{index}].timestamp", TOO_FAR_AHEAD)
        text = item_id + _pack_event_features(event)
        by_user[event["user_id"]].append(keys.encode_event(time_ms, text))
    return by_user


def _to_columns(rows: list[Any], *required: str) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in set(required).union(*rows)}


def _build_event_feedback(events: list[Event]) -> tuple[Feedback, bytes]:
    """Return the columns to count, and the journal's entry."""
    values, items = _to_columns(events, "user_id", "timestamp"), [event.get("item_id") or "" for event in events]
    identities = ["" if item_id else _pack_event_features(event) for item_id, event in zip(items, events, strict=True)]
    feedback = Feedback(values["user_id"], items, np.array(values["timestamp"], np.int64), identities, {})
    return feedback, encode_entry("events", values)


def _encode_impressions(rows: list[Impression]) -> tuple[Feedback, dict[str, str], bytes]:
    """Return the columns to count, the rows to append to each user's list, and the journal's entry."""
    values = _to_columns(rows, "user_id", "item_id", "timestamp", "clicked", "model_version")
    columns = {name: np.array(values[name], np.float64) for name in _NUMERIC_FIELDS.intersection(values)}
    for name, column_N in columns.items():
        column_N[np.isnan(column_N)] = -1 if name == "position" else 0
    version_hashes = {name: hash_version(name or "") for name in set(values["model_version"])}
    columns["version"] = np.fromiter(map(version_hashes.get, values["model_version"]), np.uint32, len(rows))
    users, items, times = [each or "" for each in values["user_id"]], values["item_id"], values["timestamp"]
    identities = [each or "" for each in values["impression_id"]] if "impression_id" in values else None
    feedback = Feedback(users, items, np.array(times, np.int64), identities, columns)
    return feedback, encode_by_user(users, times, items, values["clicked"]), encode_entry("impressions", values)
