"""The model versions being served, synchronised with the registry."""

import asyncio
import logging
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched
from random import random

from dien_core.errors import UserError
from dien_core.ids import join_ids
from dien_core.limits import GUEST
from dien_engine.devices import Opener
from dien_engine.engine import Engine
from dien_engine.registry import DeploymentState, ModelRegistry
from dien_model.calibration import Calibration
from dien_service.catalogue.candidates import CandidateReader
from dien_service.catalogue.count_cache import CountCache
from dien_service.catalogue.item_cache import ItemCache
from dien_service.history import Histories
from dien_service.monitoring import metrics
from dien_service.settings import Settings
from dien_store.connection import RedisStoreError
from dien_store.store import Store

RETRY_SECONDS = 2.0
_WARM_TIMEOUT_SECONDS, _WARM_BATCH_SIZE = 1.0, 500
_HISTORY_STATES = "whole", "empty", "degraded"

log = logging.getLogger(__name__)


class LoadedModel:
    """A version in service: its engine, its encoded items, their counts and its metrics."""

    def __init__(self, engine: Engine, store: Store, capacity: int) -> None:
        self.engine, self.items = engine, ItemCache(engine.encoder, store, capacity)
        self.encoder, self.schema = engine.encoder, engine.encoder.schema
        self.counts = CountCache(self.schema, store.counts, capacity) if self.schema.counting else None
        self.config = engine.version.manifest.config
        self.calibration = engine.version.load_calibration()
        self.histories = Histories(store, self.schema, self.config.event_fields)
        self.log_table = "impressions" if self.schema.clicks_are_events else "events"  # the source of histories
        self.missing_data = ""  # describes the data that this model needs and Redis lacks
        self.name, self.calibrated = engine.version.name, engine.version.manifest.summary.calibrated
        self.ad_fields = {field.name: field for field in self.schema.get_fields("item")[1:]}
        self.create_reader = partial(CandidateReader, self.ad_fields, self.calibrated, self.schema.has_conversions)
        self.reader = self.create_reader()
        self.profile_fields = {field.name: field for field in self.schema.get_fields("profile")}
        self.context_fields = {field.name: field for field in self.schema.get_fields("context")}
        self.rankings = {state: metrics.get_buffer(metrics.RANKINGS, self.name, state) for state in _HISTORY_STATES}
        self.without_counts = metrics.WITHOUT_COUNTS.labels(self.name)
        self.candidates = metrics.get_buffer(metrics.CANDIDATES, self.name)
        self.unknown_ads = metrics.UNKNOWN_ADS.labels(self.name)
        self.clamped = metrics.get_buffer(metrics.CLAMPED, self.name)
        self.scores = metrics.get_buffer(metrics.SCORES, self.name)

    async def warm_caches_from(self, other: "LoadedModel") -> None:
        """Load the items that `other` recently loaded, to avoid a cache stampede after the swap."""
        ids, cutoff = list(dict.fromkeys(other.items.recent_ids)), other.counts and other.counts.latest_cutoff
        for chunk in map(join_ids, batched(ids, _WARM_BATCH_SIZE)):
            rows_NS = await self.items.fetch(chunk)
            if self.counts and cutoff:
                await self.counts.fetch(chunk, rows_NS[:, :-1].copy(), cutoff)


class ModelManager:
    """A request keeps the version that it started with, so a swap fails no request."""

    live: LoadedModel

    def __init__(self, settings: Settings, store: Store, opener: Opener) -> None:
        self._open_engine = partial(Engine, device=settings.device, opener=opener)
        self._settings, self._store, self._registry = settings, store, ModelRegistry(settings.model)
        self.canary: LoadedModel | None = None
        self.canary_share = 0.0
        self.calibrations: dict[str, Calibration] = {}  # of every version served since the start
        self._deployment: DeploymentState | None = None
        self._serving: dict[str, LoadedModel] = {}
        # A single thread, as malloc reuses an old version's memory only within the same thread's arena.
        self._loader = ThreadPoolExecutor(1, "loader")

    def select_for_user(self, user_id: str) -> LoadedModel:
        """Assign users to the canary by a stable hash of `user_id`, and guests at random."""
        if self.canary:
            user_hash = zlib.crc32(f"{self.canary.name}{user_id}".encode()) * 0x9E3779B1 % 2**32
            if (random() if user_id == GUEST else user_hash / 2**32) < self.canary_share:
                return self.canary
        return self.live

    def invalidate_items(self, ids: Sequence[str] | None) -> None:
        for model in self._serving.values():
            model.items.invalidate_items(ids)

    def refresh_counts(self) -> None:
        for model in self._serving.values():
            if model.counts:
                model.counts.refresh()

    async def check_store(self) -> None:
        """Register the fields that the models read, and check that Redis was loaded with them."""
        contents, models = self._store.contents, list(self._serving.values())
        self._update_missing_data(models)
        event_fields = {name for model in models for name in model.config.event_fields}
        counted_fields = {name for model in models if model.counts for name in model.counts.features.field_names}
        profile_fields = {name for model in models for name in model.profile_fields}
        await contents.declare(event_fields, profile_fields)
        await contents.declare_counted_fields(counted_fields)

    def _update_missing_data(self, models: Iterable[LoadedModel]) -> None:
        for model in models:
            config, previous = model.config, model.missing_data
            model.missing_data = self._store.contents.find_missing_data(
                config.max_history, config.event_fields, model.profile_fields, model.log_table
            )
            if model.missing_data and model.missing_data != previous:
                log.error("Model %s cannot score as it was trained to. %s", model.name, model.missing_data)

    async def update(self) -> None:
        """Switch to the versions in `live.json`, or raise and keep the current ones."""
        deployment = await asyncio.to_thread(self._registry.require_deployment)
        if deployment == self._deployment:
            return
        names = filter(None, dict.fromkeys([deployment.live, deployment.canary]))
        serving = {name: self._serving.get(name) or await self._load_version(name) for name in names}
        self._update_missing_data(serving.values())
        self._set_model_gauge(0)
        self._deployment, self._serving, self.canary_share = deployment, serving, deployment.canary_share
        self.live, self.canary = serving[deployment.live], serving.get(deployment.canary or "")
        self.calibrations |= {name: model.calibration for name, model in serving.items()}
        self._set_model_gauge(1)
        metrics.MODEL_CREATED.set(self.live.engine.version.manifest.created.timestamp())
        metrics.MODEL_LOADS.labels("loaded").inc()

    async def poll_registry(self) -> None:
        """Poll until cancelled. A rejected version is retried, as its upload may be incomplete."""
        last_error = ""
        while True:
            await asyncio.sleep(RETRY_SECONDS if last_error else self._registry.poll_seconds)
            try:
                await self.update()
                last_error = ""
            except Exception as error:
                if str(error) != last_error:
                    metrics.MODEL_LOADS.labels("rejected").inc()
                    log.error(
                        "Still serving model %s. %s",
                        self.live.name,
                        error,
                        exc_info=not isinstance(error, UserError),
                    )
                last_error = str(error)

    async def _load_version(self, name: str) -> LoadedModel:
        version = await asyncio.to_thread(self._registry.open_version, name)
        config = version.manifest.config
        # A rollback to a model that needs no more data works even while Redis is down.
        if not self._serving or config.max_history > self._store.contents.cap or config.event_fields:
            await self._store.contents.require(config.max_history, config.event_fields)
        model = await asyncio.get_running_loop().run_in_executor(
            self._loader, lambda: LoadedModel(self._open_engine(version), self._store, self._settings.cached_items)
        )
        with suppress(RedisStoreError):  # the aggregators then do it, once Redis accepts writes
            await self._store.contents.declare_counted_fields(model.counts.features.field_names if model.counts else ())
            await self._store.counts.prepare()
        if self._serving:
            self._serving[name] = model  # so that it receives invalidations while warming
            with suppress(RedisStoreError, TimeoutError):
                await asyncio.wait_for(model.warm_caches_from(self.live), _WARM_TIMEOUT_SECONDS)
        return model

    def _set_model_gauge(self, workers: int) -> None:
        for role, model in (("live", self.live), ("canary", self.canary)) if self._serving else ():
            if model:
                metrics.MODEL.labels(model.name, role, model.engine.device).set(workers)
