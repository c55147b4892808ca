"""The HTTP API's calls, without I/O. Rows are timestamped before the first attempt, so retries are idempotent."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from itertools import count
from random import uniform
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx
import orjson

from dien_ctr.errors import Error, ServiceError

Id = str | int
Json = dict[str, Any]
Row = Mapping[str, Any]
Timestamp = int | float | str | datetime


# A call yields requests to send and backoff delays in seconds, and receives each request's response or error.
type Call[T] = Generator[httpx.Request | float, httpx.Response | httpx.TransportError | None, T]

_BATCH_ROWS = 1000
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)


def _get_now_ms() -> int:
    return time.time_ns() // 10**6


@dataclass(frozen=True)
class Score:
    ad_id: str
    ctr: float
    attention: list[float] | None = None
    effects: list[float] | None = None
    counts_effect: float | None = None
    cvr: float | None = None
    value: float | None = None


@dataclass(frozen=True)
class Ranking:
    """The response of /v1/rank, with the request's user and context, and the id that its impressions share."""

    scores: list[Score]
    model_version: str
    timestamp: int
    calibrated: bool
    live_counts: bool
    history_length: int
    degraded: bool
    unknown_ads: list[str]
    history: list[Json] | None = None
    user_id: Id | None = None
    context: Row | None = None
    unknown_context: list[str] = field(default_factory=list)
    impression_id: str = field(default_factory=lambda: uuid4().hex, compare=False)
    _candidates: list[Json] = field(default_factory=list, repr=False, compare=False)  # those sent as objects
    _positions: dict[str, int] = field(default_factory=dict, repr=False, compare=False)  # as `shown` reported them
    _received_ms: int = field(default_factory=_get_now_ms, repr=False, compare=False)


def _select_fields(response_type: type[Score | Ranking], values: Json) -> Json:
    """Drop the keys of `values` that are not fields of `response_type`, for forward compatibility."""
    return {each.name: values[each.name] for each in fields(response_type) if each.name in values}


def _build_impressions(ranking: Ranking, ad_ids: Iterable[Id]) -> list[Json]:
    scores = {score.ad_id: score for score in reversed(ranking.scores)}
    candidates = {str(candidate["ad_id"]).strip(): candidate for candidate in reversed(ranking._candidates)}
    shared = {
        name: getattr(ranking, name) for name in ("impression_id", "user_id", "timestamp", "context", "model_version")
    }
    rows = []
    for ad_id in ad_ids:
        if not (score := scores.get(str(ad_id).strip())):
            raise Error(f"The ranking has no ad {ad_id!r}. Give the `ad_id` of one of its scores.")
        row = {"item_id": score.ad_id, "ctr": score.ctr, "cvr": score.cvr}
        row |= {name: candidates.get(score.ad_id, {}).get(name) for name in ("features", "bid", "cpa_bid")}
        row["position"] = ranking._positions.get(score.ad_id)
        rows.append({name: value for name, value in (shared | row).items() if value is not None})
    return rows


def build_resource_path(collection: str, resource_id: Id) -> str:
    # Dots are escaped too, or ".." would be normalised to the parent path.
    return f"/v1/{collection}/" + quote(str(resource_id), safe="").replace(".", "%2E")


def _serialize_unsupported(value: object) -> object:
    """orjson's `default` hook, for types such as a pandas Timestamp."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


class BaseClient[Http: (httpx.Client, httpx.AsyncClient)]:
    """The sans-I/O logic of `Client` and `AsyncClient`."""

    _http: Http
    _retries: int
    _last_event_ms = 0  # the latest timestamp assigned to an event

    def _request(self, method: str, path: str, body: Json | None = None) -> Call[Json]:
        try:
            content = body and orjson.dumps(body, _serialize_unsupported, orjson.OPT_SERIALIZE_NUMPY)
        except TypeError as error:
            raise Error(f"The request cannot be serialised as JSON: {error}.") from None
        for attempt in range(self._retries + 1):
            if attempt:
                yield uniform(0.5, 1) * min(0.2 * 2**attempt, 5)
            response = yield self._http.build_request(method, path, content=content or None)
            if isinstance(response, httpx.Response) and response.status_code not in _RETRYABLE_STATUSES:
                break
        if not isinstance(response, httpx.Response):
            address = self._http.base_url.netloc.decode()
            raise ServiceError(
                f"No response from {address} ({type(response).__name__}). Check that the service is running there."
            )
        status = response.status_code
        if "json" not in response.headers.get("content-type", ""):
            raise ServiceError(f"The response (status {status}) is not JSON. Check the service's `url`.", status)
        result: Json = orjson.loads(response.content)
        if not response.is_success:
            raise ServiceError(str(result.get("detail", response.reason_phrase)), status, result.get("field"))
        return result

    def _rank(
        self, user_id: Id | None, candidates: Iterable[Id | Row], context: Row | None, options: Json
    ) -> Call[Ranking]:
        request: Json = {"user_id": user_id, "context": context and dict(context)}
        candidates = list(candidates)
        response = yield from self._request("POST", "/v1/rank", request | {"candidates": candidates} | options)
        scores = [Score(**_select_fields(Score, score)) for score in response["scores"]]
        # Copies, so that the impressions carry what was scored even if the caller reuses its dictionaries.
        objects = [
            {**candidate, "features": dict(candidate.get("features") or {}) or None}
            for candidate in candidates
            if isinstance(candidate, Mapping)
        ]
        return Ranking(**_select_fields(Ranking, response | request | {"scores": scores, "_candidates": objects}))

    def _post_rows(self, collection: str, rows: Iterable[Row]) -> Call[int]:
        rows, stored_count, now_ms = list(rows), 0, _get_now_ms()
        if collection == "events":
            rows = self._assign_event_timestamps(rows, now_ms)
        elif collection == "impressions":
            rows = [{**row, "timestamp": now_ms} if row.get("timestamp") is None else row for row in rows]
        for start in range(0, len(rows), _BATCH_ROWS):
            stored_count += yield from self._post_batch(collection, rows[start : start + _BATCH_ROWS])
        return stored_count

    def _post_batch(self, collection: str, rows: list[Row]) -> Call[int]:
        """Bisect `rows` after a 413, as vectors can exceed the body limit."""
        try:
            response = yield from self._request("POST", f"/v1/{collection}", {collection: rows})
            return int(response.get("stored", len(rows)))
        except ServiceError as error:
            if error.status != 413 or len(rows) == 1:
                raise
        middle = len(rows) // 2
        stored_count = yield from self._post_batch(collection, rows[:middle])
        return stored_count + (yield from self._post_batch(collection, rows[middle:]))

    def _assign_event_timestamps(self, events: list[Row], now_ms: int) -> list[Row]:
        """Space a user's events without `timestamp` 1 ms apart, as Redis sorts equal timestamps by item id."""
        user_ids = [str(event.get("user_id")) for event in events if event.get("timestamp") is None]
        if not user_ids:
            return events
        max_count = max(Counter(user_ids).values())
        start_ms = max(now_ms - max_count + 1, self._last_event_ms + 1)
        self._last_event_ms, clocks = start_ms + max_count - 1, {user_id: count(start_ms) for user_id in user_ids}
        times = (next(clocks[user_id]) for user_id in user_ids)
        return [{**event, "timestamp": next(times)} if event.get("timestamp") is None else event for event in events]

    def _report_impressions(self, ranking: Ranking, ad_ids: Sequence[Id] | None) -> Call[int]:
        if isinstance(ad_ids, str):
            raise Error(f"`ad_ids` must be a list: [{ad_ids!r}].")
        rows = _build_impressions(ranking, [score.ad_id for score in ranking.scores] if ad_ids is None else ad_ids)
        for row in rows:
            row["position"] = ranking._positions.setdefault(row["item_id"], len(ranking._positions) + 1)
        return self._post_rows("impressions", rows)

    def _report_outcome(self, ranking: Ranking, ad_id: Id, timestamp: Timestamp | None, converted: bool) -> Call[int]:
        if timestamp is None:  # by elapsed time, so that clock skew and an explicit ranking time add no delay
            timestamp = ranking.timestamp + max(_get_now_ms() - ranking._received_ms, 0)
        outcome = (
            {"converted": True, "conversion_timestamp": timestamp} if converted else {"click_timestamp": timestamp}
        )
        [row] = _build_impressions(ranking, [ad_id])
        return self._post_rows("impressions", [row | {"clicked": True} | outcome])
