"""The endpoints under /v1."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from heapq import nsmallest
from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import AfterValidator

from dien_core.ids import GUEST_PLACEHOLDERS, Name, split_ids
from dien_core.offload import run_in_thread_if
from dien_core.timestamps import get_now_ms
from dien_model.counts import decay
from dien_model.features.text import ACTION, pack_features, to_json_values, unpack_features
from dien_service import ingestion
from dien_service.catalogue.candidates import check_vectors
from dien_service.protocol.impressions import normalize_impressions
from dien_service.protocol.replies import Canary, Deleted, ModelInfo, Ranking, Stored, StoredItem, User
from dien_service.protocol.requests import LIMITS, Event, Events, Impressions, Items, Profile, RankRequest
from dien_service.web.access import Role
from dien_service.web.errors import DOCUMENTED_ERRORS
from dien_service.web.route import RequestContext, Route
from dien_store import impression_history, keys

_HALF_LIFE_INDEX = 4
_COUNT_KINDS = {
    "events": decay.EVENT,
    "impressions": decay.IMPRESSION,
    "clicks": decay.CLICK,
    "conversions": decay.CONVERSION,
}


def _reject_guest_id(user_id: str) -> str:
    if user_id in GUEST_PLACEHOLDERS:
        raise ValueError("this is a placeholder for a guest, and guests have no stored data")
    return user_id


def _build_write_response(count: int, sent_names: Iterable[Iterable[str]], model_fields: Iterable[str]) -> Stored:
    """List the `sent_names` that are not in `model_fields` as `unread`, to expose misspellings."""
    unread = {name for names in sent_names for name in names}.difference(model_fields)
    return {"stored": count, "unread": nsmallest(LIMITS["features"], unread)} if unread else {"stored": count}


def _iterate_event_fields(events: list[Event], item_fields: Collection[str]) -> Iterator[Iterable[str]]:
    for event in events:
        if names := event.get("features"):  # without `item_id`, the item fields identify the item
            yield names if event.get("item_id") else names.keys() - item_fields
        if event.get("action"):
            yield [ACTION]


def _make_path_example(value: str) -> Any:
    return Path(openapi_examples={value: {"value": value}})  # Swagger UI ignores a parameter's `examples`


_KnownUserId = Annotated[Name, AfterValidator(_reject_guest_id)]
UserId = Annotated[_KnownUserId, _make_path_example("shopper-1")]

router = APIRouter(prefix="/v1", route_class=Route, responses=DOCUMENTED_ERRORS)


@router.post("/rank", tags=["rank"])
async def rank(call: RequestContext, body: RankRequest) -> Ranking:
    """Score candidate ads for a user, best first."""
    if body.explain or body.effects:
        call.require_role(Role.ADMIN)
    now = get_now_ms() if body.timestamp is None else body.timestamp
    return await call.service.ranker.rank(body, now, call.stage_timestamps, call.large)


@router.post("/events", tags=["admin"])
async def add_events(call: RequestContext, body: Events) -> Stored:
    """Add behaviours to histories. Responds once Redis has acknowledged all of them."""
    stored, live = await ingestion.add_events(call.service.store, body.events, call.large), call.service.models.live
    return await run_in_thread_if(
        call.large,
        _build_write_response,
        stored,
        _iterate_event_fields(body.events, live.ad_fields),
        live.config.event_fields,
    )


@router.post("/impressions", tags=["admin"])
async def add_impressions(call: RequestContext, body: Impressions) -> Stored:
    """Report impressions, clicks and conversions. Idempotent and order-independent."""
    models = call.service.models
    await run_in_thread_if(call.large, normalize_impressions, body.impressions)
    write = partial(ingestion.add_impressions, call.service.store, large=True)
    [stored] = await (write if call.large else call.service.impression_writer.submit)(body.impressions)
    model_fields = [*models.live.context_fields, *models.live.ad_fields]
    names = (row[name] or () for name in ("context", "features") for row in body.impressions if name in row)
    return await run_in_thread_if(call.large, _build_write_response, stored, names, model_fields)


@router.post("/items", tags=["admin"])
async def put_items(call: RequestContext, body: Items) -> Stored:
    """Add items to the catalogue, or replace them."""

    model_fields = call.service.models.live.ad_fields

    def pack_items() -> dict[str, str]:
        for n, item in enumerate(body.items):
            check_vectors(item.features, model_fields, f"items[{n}].features")
        return {item.item_id: pack_features(item.features) for item in body.items}

    if packed := await run_in_thread_if(call.large, pack_items):
        await call.service.store.put_items(packed)
        call.service.models.invalidate_items(list(packed))
    return await run_in_thread_if(
        call.large, _build_write_response, len(packed), (item.features for item in body.items), model_fields
    )


@router.get("/items/{item_id:path}", tags=["admin"])
async def get_item(call: RequestContext, item_id: Annotated[Name, _make_path_example("classic tent")]) -> StoredItem:
    """An item's features in the catalogue, and its exponentially decayed counts."""
    store, cutoff = call.service.store, decay.get_cutoff_minute(get_now_ms())
    [packed] = await store.catalogue.read([item_id])
    sums_K = decay.sum_records(*await store.counts.read_records([item_id]), cutoff)[-1, :, _HALF_LIFE_INDEX]
    counts = {name: max(float(sums_K[kind]), 0) for name, kind in _COUNT_KINDS.items()}
    counts["half_life_days"] = float(decay.HALF_LIVES[_HALF_LIFE_INDEX]) / 1440
    return {"features": to_json_values(unpack_features(packed or "")), "counts": counts}


@router.delete("/items/{item_id:path}", tags=["admin"])
async def delete_item(call: RequestContext, item_id: Annotated[Name, _make_path_example("camping chair")]) -> Deleted:
    """Remove an item from the catalogue. Histories keep it, and its features revert to those of training."""
    await call.service.store.delete_item(item_id)
    call.service.models.invalidate_items([item_id])
    return {"deleted": True}


@router.put("/users/{user_id:path}", tags=["admin"])
async def put_user(call: RequestContext, user_id: UserId, body: Profile) -> Stored:
    """Replace a user's profile."""
    check_vectors(body.features, call.service.models.live.profile_fields, "features")
    await call.service.store.users.put_profiles({user_id: pack_features(body.features)})
    return _build_write_response(1, [body.features], call.service.models.live.profile_fields)


@router.get("/users/{user_id:path}", tags=["admin"])
async def get_user(call: RequestContext, user_id: UserId) -> User:
    """All that is stored about a user. Rows are oldest first, in Unix milliseconds."""
    stored = await call.service.store.get_user(user_id)
    user: User = {
        "features": to_json_values(unpack_features(stored.profile)),
        "events": list(map(keys.describe, stored.events)),
    }
    for name, text in (("impressions", stored.shown), ("conversions", stored.converted)):
        ids, times_I, clicked_I, _ = impression_history.parse_recent_impressions(text)
        if rows := list(zip(split_ids(ids), times_I.tolist(), clicked_I.tolist(), strict=True)):
            user[name] = [{"item_id": item, "timestamp": time, "clicked": clicked} for item, time, clicked in rows]  # type: ignore[literal-required]
    return user


@router.delete("/users/{user_id:path}", tags=["admin"])
async def delete_user(
    call: RequestContext, user_id: Annotated[_KnownUserId, _make_path_example("departed-shopper")]
) -> Deleted:
    """Remove all that is stored about a user. Their earlier rows are never stored again."""
    await call.service.store.users.delete(user_id)
    return {"deleted": True}


@router.get("/model", tags=["rank"], name="model")
async def get_model(call: RequestContext) -> ModelInfo:
    """The live version, and the service's limits."""
    models = call.service.models
    live, manifest = models.live, models.live.engine.version.manifest
    return {
        "version": live.name,
        "created": manifest.created.isoformat(),
        "kind": manifest.config.model,
        "calibrated": live.calibrated,
        "conversions": live.schema.has_conversions,
        "live_counts": live.counts is not None,
        "device": live.engine.device,
        "features": live.schema.describe(),
        "validation": manifest.summary.validation,
        "limits": LIMITS | {"history": live.schema.max_history, "stored_history": call.service.store.contents.cap},
        "canary": Canary(version=models.canary.name, share=models.canary_share) if models.canary else None,
    }
