"""The path of one ranking: read from Redis, encode, score in a batch, and sort."""

from functools import cache
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dien_core.arrays import Codes, Floats, Ints
from dien_core.limits import GUEST
from dien_core.offload import run_in_thread_if
from dien_model.counts.decay import get_cutoff_minute
from dien_model.counts.user import UserImpressions
from dien_model.features.encoder import Query, encode_fields
from dien_model.features.fields import Field
from dien_model.features.text import Features, unpack_features
from dien_service import explanations
from dien_service.catalogue.candidates import Candidates, check_features
from dien_service.catalogue.item_cache import UNKNOWN
from dien_service.history import RecentImpressions, parse_events
from dien_service.models import LoadedModel, ModelManager
from dien_service.monitoring import metrics
from dien_service.protocol.errors import make_timeout_error, make_validation_error
from dien_service.protocol.replies import Ranking
from dien_service.protocol.requests import LIMITS, RankRequest
from dien_service.protocol.scores import serialize_scores, sort_descending
from dien_service.scheduling.batcher import Batcher
from dien_service.scheduling.deadlines import Deadlines
from dien_service.settings import Settings
from dien_store import keys
from dien_store.connection import RedisStoreError

STAGES = ("validate", "redis", "encode", "queue", "inference", "reply")
_MAX_INLINE_EXPLANATIONS = 500  # ads, above which the response is serialised on a thread
_get_missing_counter = cache(metrics.MISSING_FEATURES.labels)


class RankingFeatures(NamedTuple):
    events: list[str]
    times_T: Ints
    profile: str
    codes_NS: Codes  # of the events' items, then of the ads
    states_C: Ints  # the item cache's state of each ad
    degraded: bool
    now: int
    counts: tuple[Codes, UserImpressions] | None = None  # the ads' count features, and the user's impressions
    extended_history: tuple[Codes, Ints] | None = None  # for effects: a full window and the event before it


class Ranker:
    def __init__(self, settings: Settings, models: ModelManager, batcher: Batcher, deadlines: Deadlines) -> None:
        self._settings, self._models, self._batcher, self._deadlines = settings, models, batcher, deadlines

    async def rank(self, request: RankRequest, now: int, stage_timestamps: list[float], large: bool) -> Ranking:
        """`stage_timestamps` starts with the arrival time. The end of each stage but the last is appended."""
        model = self._models.select_for_user(request.user_id or GUEST)
        reader = model.create_reader() if large else model.reader  # a reader is not thread-safe
        ads = await run_in_thread_if(large, reader.read, request.candidates)
        context = request.context or {}
        check_features(context, model.context_fields, "context")
        stage_timestamps.append(perf_counter())
        timeout = (request.timeout_ms or self._settings.timeout_ms) / 1000
        deadline = stage_timestamps[0] + timeout - min(timeout / 20, 0.01)  # early, so that a 504 is within the timeout
        read = self._read_or_degrade if self._settings.serve_without_redis else self._read_features
        try:
            with self._deadlines.timeout_at(deadline):
                with self._batcher:
                    features = await read(request, model, ads, now, large, deadline)
                stage_timestamps.append(perf_counter())
                query, unknown_ads, unknown_context = _encode_query(model, features, ads, context)
                _check_size(query, request)
                stage_timestamps.append(perf_counter())
                job = self._batcher.submit(model.engine.score, query, deadline, model.engine.budget)
                parts = await job.done
                rates_CK = (np.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(len(ads.ids), -1)
                names, values_CK = ads.append_values(rates_CK)
                order_N = sort_descending(values_CK[:, 0 if ads.bids_C is None else -1])[: request.top_k]
                explained, details = request.explain or request.effects, {}
                if explained:
                    details = await self._explain_scores(request, model, features, query, rates_CK, order_N, deadline)
                stage_timestamps += job.started, perf_counter()
        except TimeoutError:
            raise make_timeout_error() from None

        model.rankings["degraded" if features.degraded else "whole" if features.events else "empty"].append(1)
        if model.counts and not features.counts:
            model.without_counts.inc()
        model.candidates.append(len(rates_CK))
        model.scores.append(rates_CK.item(0))
        offload = explained and len(order_N) > _MAX_INLINE_EXPLANATIONS
        response: Ranking = {
            "model_version": model.name,
            "timestamp": features.now,
            "calibrated": model.calibrated,
            "live_counts": features.counts is not None,
            "history_length": len(features.events),
            "degraded": features.degraded,
            "unknown_ads": unknown_ads,
            "scores": await run_in_thread_if(
                offload, serialize_scores, ads.joined_ids, names, values_CK, order_N, details
            ),
        }
        if unknown_context:
            response["unknown_context"] = unknown_context
        if explained:
            response["history"] = [keys.describe(event) for event in features.events]
        return response

    async def _explain_scores(
        self,
        request: RankRequest,
        model: LoadedModel,
        features: RankingFeatures,
        query: Query,
        rates_CK: Floats,
        order_N: Ints,
        deadline: float,
    ) -> dict[str, Floats]:
        query, details = query._replace(ads_CS=query.ads_CS[order_N]), {}
        if request.explain and model.engine.backend.attends:
            job = self._batcher.submit(model.engine.compute_attention, query, deadline, model.engine.budget)
            details["attention"] = np.concatenate(await job.done)
        if request.effects:
            history = features.extended_history or (query.history_TS, features.times_T)
            counts = (features.counts[0][order_N], features.counts[1]) if features.counts else None
            ctr_N = rates_CK[order_N, 0]
            details |= await explanations.compute_effects(self._batcher, model, query, ctr_N, history, counts, deadline)
        return details

    async def _read_or_degrade(
        self, request: RankRequest, model: LoadedModel, ads: Candidates, now: int, large: bool, deadline: float
    ) -> RankingFeatures:
        try:
            # Half of the remaining time, which leaves enough to score without a history.
            with self._deadlines.timeout_at((perf_counter() + deadline) / 2):
                return await self._read_features(request, model, ads, now, large, deadline)
        except (RedisStoreError, TimeoutError):
            rows_CS = await model.items.fetch(ads.joined_ids, use_redis=False)
            codes_CS = await run_in_thread_if(large, _overlay_features, model, rows_CS, None, ads)
            return RankingFeatures([], np.zeros(0, np.int64), "", codes_CS, rows_CS[:, -1], True, now)

    async def _read_features(
        self, request: RankRequest, model: LoadedModel, ads: Candidates, now: int, large: bool, _deadline: float
    ) -> RankingFeatures:
        max_history, is_timed = model.schema.max_history, request.timestamp is not None
        limit = max_history + request.effects
        user, events, now, truncated = await model.histories.read(request.user_id or GUEST, now, is_timed, limit)
        degraded, cutoff = truncated or bool(model.missing_data), get_cutoff_minute(now)
        if what_if := request.what_if:  # one second apart, ending at `now`
            times = range(now - 1000 * len(what_if), now, 1000)
            clicks = [keys.encode_event(max(time, 0), item_id) for time, item_id in zip(times, what_if, strict=True)]
            events = (events + clicks)[-limit:]
        recent, (event_ids, times_T, packed) = RecentImpressions.parse(user, cutoff), parse_events(events)
        rows_NS = await model.items.fetch(event_ids + ads.joined_ids + recent.item_ids)
        steps, end = len(events), len(events) + len(ads.ids)
        codes_NS, counts = await run_in_thread_if(large, _overlay_features, model, rows_NS[:end], packed, ads), None
        if model.counts and recent.is_complete:
            slots_CK, lacks_rows = await model.counts.fetch(ads.joined_ids, codes_NS[steps:], cutoff)
            user_rows = recent.with_codes(rows_NS[end:])
            user_rows = model.counts.features.sample_impressions(user_rows, model.histories.weighted_until)
            counts = None if slots_CK is None else (slots_CK, user_rows)
            degraded |= lacks_rows
        states_C, extended_history = rows_NS[steps:end, -1], None
        if steps > max_history:
            extended_history = codes_NS[:steps], times_T
            events, times_T, codes_NS = events[1:], times_T[1:], codes_NS[1:]
        return RankingFeatures(
            events, times_T, user.profile, codes_NS, states_C, degraded, now, counts, extended_history
        )


def _overlay_features(model: LoadedModel, rows_NS: Codes, event_features: list[str] | None, ads: Candidates) -> Codes:
    """Return the codes of the item cache's `rows_NS`, overridden by the events' and candidates' inline features."""
    codes_NS, steps = rows_NS[:, :-1].copy(), len(rows_NS) - len(ads.ids)
    if event_features:
        codes_NS[:steps] = model.encoder.overlay(codes_NS[:steps], event_features)
    if ads.features:
        codes_NS[steps:] = model.encoder.overlay(codes_NS[steps:], ads.features)
    return codes_NS


def _check_size(query: Query, request: RankRequest) -> None:
    steps, candidate_count = len(query.times_T), len(query.ads_CS)
    if steps * candidate_count > LIMITS["candidate_steps"]:
        max_count = LIMITS["candidate_steps"] // steps
        raise make_validation_error(
            "candidates", f"with a history of {steps}, a request may have {max_count} candidates at most."
        )
    if request.explain or request.effects:
        explanations.check_size(steps, min(candidate_count, request.top_k or candidate_count), request.effects)


def _encode_query(
    model: LoadedModel, features: RankingFeatures, ads: Candidates, context: Features
) -> tuple[Query, list[str], list[str]]:
    """Return the query, the ids of unknown ads, and the context fields with an unknown value."""
    steps, now, unknown_ads, unknown_context = len(features.events), features.now, [], []
    history_TS, ads_CS = features.codes_NS[:steps], features.codes_NS[steps:]
    if ads.features or np.count_nonzero(features.states_C):
        for slot, count in enumerate(np.count_nonzero(ads_CS == model.items.missing_codes_S, axis=0).tolist()):
            if count:
                _get_missing_counter(model.items.slot_names[slot]).inc(count)
        unknown = np.flatnonzero(features.states_C == UNKNOWN).tolist()
        unknown_ads = list(dict.fromkeys(ads.ids[c] for c in unknown if not (ads.features and ads.features[c])))
        model.unknown_ads.inc(len(unknown_ads))

    user_context_P = (
        _encode_user(model.profile_fields, unpack_features(features.profile)) if model.profile_fields else []
    )
    if model.context_fields:
        user_context_P += _encode_user(model.context_fields, context)
        unknown_context = [name for name, text in context.items() if _is_unknown(model.context_fields[name], text)]
        for name in unknown_context:
            metrics.UNKNOWN_CONTEXT.labels(name).inc()
    times_T, clock = features.times_T, model.schema.clock
    if steps and model.config.time_gaps and not clock.covers(now - times_T.item(-1), now - times_T.item(0)):
        model.clamped.append(1)
    if model.counts and features.counts:
        cutoff = get_cutoff_minute(now)
        ads_CS = model.counts.features.append_counts(ads_CS, *features.counts, history_TS, times_T, cutoff)
    return Query(history_TS, times_T, now, user_context_P, ads_CS), unknown_ads, unknown_context


def _encode_user(fields: dict[str, Field], features: Features) -> list[int]:
    for name in fields:
        if not features.get(name):
            _get_missing_counter(name).inc()
    return encode_fields(fields.values(), features)


def _is_unknown(field: Field, text: str) -> bool:
    """Whether a categorical field has a value outside its vocabulary. Those get negative codes."""
    return not field.edges and text not in field.rows and min(field.encode(text)) < 0
