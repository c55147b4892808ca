"""One worker's components, with their start-up and shutdown order."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from dien_core.cores import get_usable_cores
from dien_engine.devices import Opener, open_verified_backend
from dien_service.ingestion import add_impressions
from dien_service.models import ModelManager
from dien_service.monitoring import metrics
from dien_service.monitoring.feedback import FeedbackMetrics
from dien_service.ranker import Ranker
from dien_service.scheduling.batcher import Batcher
from dien_service.scheduling.deadlines import Deadlines
from dien_service.settings import Settings
from dien_store.aggregator import Aggregator
from dien_store.coalescer import Coalescer
from dien_store.connection import RedisStoreError
from dien_store.store import Store

CATALOGUE_POLL_SECONDS = 0.25


@dataclass
class Service:
    settings: Settings
    store: Store
    models: ModelManager
    batcher: Batcher
    deadlines: Deadlines
    ranker: Ranker
    impression_writer: Coalescer
    stopping: Callable[[], bool] = lambda: False
    buffered_bytes: int = 0  # of the large bodies in flight


async def _poll_store(store: Store, models: ModelManager, cursor: str | None) -> None:
    """Poll Redis for changes to the catalogue, the counts and the load state."""
    while True:
        await asyncio.sleep(CATALOGUE_POLL_SECONDS)
        with suppress(RedisStoreError):
            cursor, changed_ids = await store.catalogue.read_changes(cursor)
            if changed_ids != []:
                models.invalidate_items(changed_ids)
            await store.counts.poll()
            models.refresh_counts()
            await store.contents.check()
            await models.check_store()


@asynccontextmanager
async def start_service(
    settings: Settings, store: Store, opener: Opener = open_verified_backend
) -> AsyncIterator[Service]:
    """Yields once the model is loaded, verified and warmed up."""
    cursor, _ = await store.catalogue.read_changes(None)
    Aggregator.compile_kernels()
    models = ModelManager(settings, store, opener)
    await models.update()
    with suppress(RedisStoreError):  # Redis at maxmemory still serves reads
        await models.check_store()
    limits, cores = models.live.engine.budget, get_usable_cores() // settings.workers
    threads = settings.threads or limits.get_thread_count(cores)
    batcher = Batcher(limits, threads, limits.get_max_inline_cost(cores), settings.max_queue_ms / 1000)
    deadlines = Deadlines()
    ranker = Ranker(settings, models, batcher, deadlines)
    store.counts.on_counted = FeedbackMetrics(models.calibrations).record
    coroutines = (
        Aggregator(store.counts).run(),
        models.poll_registry(),
        _poll_store(store, models, cursor),
        metrics.flush_periodically(),
    )
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        yield Service(settings, store, models, batcher, deadlines, ranker, Coalescer(partial(add_impressions, store)))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        batcher.close()
