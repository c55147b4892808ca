"""Every Prometheus metric. No label contains user-supplied text."""

import asyncio
import os
from functools import cache

import numpy as np
from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)

# The environment variable of prometheus_client's multiprocess mode, in which one scrape covers all workers.
MULTIPROCESS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

_LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_CTR_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)

disable_created_metrics()

REQUEST_SECONDS = Histogram(
    "dien_request_duration_seconds",
    "Latency from a request's arrival to its response.",
    ["route", "status"],
    buckets=_LATENCY_BUCKETS,
)
STAGE_SECONDS = Histogram(
    "dien_stage_duration_seconds", "Latency of each ranking stage.", ["stage"], buckets=_LATENCY_BUCKETS
)
PROBLEMS = Counter("dien_problems", "Requests that failed. `overloaded` ones were shed.", ["reason"])
BATCH_REQUESTS = Histogram("dien_batch_requests", "Requests in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64))
EVENTS = Counter("dien_events", "Events acknowledged.")
IMPRESSIONS = Counter("dien_impressions", "Distinct impressions reported.", ["version"])
CLICKS = Counter("dien_clicks", "Distinct clicks reported.", ["version"])
PREDICTED_CLICKS = Counter("dien_predicted_clicks", "The sum of `ctr` over distinct impressions.", ["version"])
CONVERSIONS = Counter("dien_conversions", "Distinct conversions reported.", ["version"])
PREDICTED_CONVERSIONS = Counter("dien_predicted_conversions", "The sum of `cvr` over distinct clicks.", ["version"])
REVENUE = Counter("dien_revenue", "The sum of `bid` over distinct clicks and `cpa_bid` over conversions.", ["version"])

RANKINGS = Counter("dien_rankings", "Rankings served, by the state of the history.", ["version", "history"])
WITHOUT_COUNTS = Counter("dien_rankings_without_counts", "Rankings that lacked their live counts.", ["version"])
CLAMPED = Counter("dien_clamped_rankings", "Rankings with an event older or newer than any in training.", ["version"])
CANDIDATES = Counter("dien_candidates", "Candidates scored.", ["version"])
UNKNOWN_ADS = Counter("dien_unknown_ads", "Candidates with no known id or features.", ["version"])
MISSING_FEATURES = Counter("dien_missing_features", "Values that an ad, user or context lacked.", ["field"])
UNKNOWN_CONTEXT = Counter("dien_unknown_context", "Rankings with a context value unseen in training.", ["field"])
SCORES = Histogram("dien_score", "The CTR of each request's first candidate.", ["version"], buckets=_CTR_BUCKETS)

MODEL = Gauge(
    "dien_model_workers",
    "Workers serving a version.",
    ["version", "role", "device"],
    multiprocess_mode="livesum",
)
MODEL_CREATED = Gauge(
    "dien_model_created_timestamp_seconds", "The live version's creation time.", multiprocess_mode="livemin"
)
MODEL_LOADS = Counter("dien_model_loads", "Changes of model: `loaded` or `rejected`.", ["outcome"])


_FLUSH_SECONDS = 0.25
_buffers: list[tuple[Counter | Histogram, list[float]]] = []


@cache
def get_buffer(metric: Counter | Histogram, *labels: object) -> list[float]:
    """Return a list whose values are added to `metric` in bulk, as each update is slow. For the event loop only."""
    values: list[float] = []
    _buffers.append((metric.labels(*labels) if labels else metric, values))
    return values


def flush_buffers() -> None:
    for metric, values in _buffers:
        if isinstance(metric, Counter):
            metric.inc(sum(values))
        elif values:
            counts = np.bincount(np.searchsorted(metric._upper_bounds, values)).tolist()
            for bucket, count in zip(metric._buckets, counts, strict=False):
                bucket.inc(count)
            metric._sum.inc(sum(values))
        values.clear()


async def flush_periodically() -> None:
    while True:
        await asyncio.sleep(_FLUSH_SECONDS)
        flush_buffers()


def render_metrics() -> bytes:
    flush_buffers()
    if MULTIPROCESS_DIRECTORY not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)
