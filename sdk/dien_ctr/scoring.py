"""Scoring of a dataset's targets by the engine, grouped into the requests that the service would get."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from dien_core.arrays import Codes, Floats, Ints
from dien_core.cores import get_usable_cores
from dien_core.progress import track_progress
from dien_engine.engine import Engine
from dien_model.data.dataset import Dataset
from dien_model.features.encoder import Query

_CHUNK_QUERIES, _CHUNK_PAIRS = 512, 250_000  # encoded together, which bounds the size of temporary arrays


def score_targets(engine: Engine, data: Dataset) -> Floats:
    """Targets with the same user, time and context form one query."""
    bounds = np.flatnonzero(np.append(data.targets.find_slate_starts(slice(None)), True))
    chunk_ids = np.arange(len(bounds) - 1) // _CHUNK_QUERIES + bounds[:-1] // _CHUNK_PAIRS
    chunk_bounds = np.flatnonzero(np.diff(chunk_ids, prepend=-1, append=-1))

    def score_chunk(span: tuple[int, int]) -> Floats:
        queries = _build_queries(data, bounds[span[0] : span[1] + 1])
        return np.concatenate(engine.score([part for query in queries for part in engine.budget.split_query(query)]))

    results, thread_count = [], engine.budget.get_thread_count(get_usable_cores())
    with ThreadPoolExecutor(thread_count) as pool, track_progress("Scoring", len(data.targets.time)) as advance:
        for result in pool.map(score_chunk, pairwise(chunk_bounds)):
            results.append(result)
            advance(len(result))
    return np.concatenate(results)


def _build_queries(data: Dataset, bounds: Ints) -> Iterator[Query]:
    target_U, size_U = bounds[:-1], np.diff(bounds)
    now_U, user_context_UP = data.targets.time[target_U], data.get_user_context(target_U)
    index_UT, length_U = data.get_windows(target_U)
    history_UTS, times_UT = data.encode_history(index_UT, length_U, now_U), data.timeline.time[index_UT]
    ads_by_target: dict[int, Codes] = {}
    for size in np.unique(size_U):  # the counts of equally sized queries are computed together
        target_V = target_U[size_U == size]
        ads_VCS = data.encode_ads(target_V, data.targets.item[target_V[:, None] + np.arange(size)])
        ads_by_target.update(zip(target_V, ads_VCS, strict=True))
    for u, (target, length) in enumerate(zip(target_U, length_U, strict=True)):
        yield Query(history_UTS[u, :length], times_UT[u, :length], now_U[u], user_context_UP[u], ads_by_target[target])
