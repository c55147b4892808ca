"""Leave-one-out effects of each history event, and of the live counts, on an ad's CTR."""

import asyncio
from collections.abc import Iterator
from itertools import islice

import numpy as np

from dien_core.arrays import Codes, Floats, Ints
from dien_engine.cost_model import estimate_query_cost
from dien_model.counts.decay import get_cutoff_minute
from dien_model.counts.user import UserImpressions
from dien_model.features.encoder import Query
from dien_service.models import LoadedModel
from dien_service.protocol.errors import make_validation_error
from dien_service.protocol.requests import LIMITS
from dien_service.scheduling.batcher import Batcher

_USER_COST_IN_ADS = 16  # encoding the user costs about as much as this many ads


def check_size(steps: int, ads: int, with_effects: bool) -> None:
    max_ads = LIMITS["explained_steps"] // max(steps, 1)
    if with_effects:
        max_ads = min(max_ads, LIMITS["effect_steps"] // max(steps, 1) ** 2 - _USER_COST_IN_ADS)
    if max_ads < 1:
        raise make_validation_error("effects", f"a history of {steps} events is too long. Use `explain`.")
    if ads > max_ads:
        raise make_validation_error(
            "top_k", f"with a history of {steps}, `{'effects' if with_effects else 'explain'}` covers {max_ads} ads."
        )


def _generate_ablations(
    model: LoadedModel, query: Query, history_TS: Codes, times_T: Ints, counts: tuple[Codes, UserImpressions] | None
) -> Iterator[Query]:
    codes_CS = np.ascontiguousarray(query.ads_CS[:, : model.schema.item_slots])
    for step in range(len(times_T) - len(query.times_T), len(times_T)):
        ablated = np.delete(history_TS, step, axis=0), np.delete(times_T, step)
        ads_CS = codes_CS
        if model.counts and counts:
            ads_CS = model.counts.features.append_counts(codes_CS, *counts, *ablated, get_cutoff_minute(query.now))
        yield Query(*ablated, query.now, query.user_context_P, ads_CS)
    if counts:
        yield query._replace(ads_CS=codes_CS)


async def compute_effects(
    batcher: Batcher,
    model: LoadedModel,
    query: Query,
    ctr_C: Floats,
    history: tuple[Codes, Ints],
    counts: tuple[Codes, UserImpressions] | None,
    deadline: float,
) -> dict[str, Floats]:
    """Return the response's effect fields. `history` starts with the event before a full window, if any."""
    limits, steps, ctrs = model.engine.budget, len(query.times_T), [ctr_C]
    queries = _generate_ablations(model, query, *history, counts)
    # A quarter of a batch at a time, to interleave with other requests.
    while chunk := list(islice(queries, 1 + limits.batch // 4 // estimate_query_cost(query))):
        jobs = [batcher.submit(model.engine.score, ablation, deadline, limits).done for ablation in chunk]
        ctrs += (np.concatenate(parts).reshape(len(ctr_C), -1)[:, 0] for parts in await asyncio.gather(*jobs))
    effects_CN = ctr_C[:, None] - np.column_stack(ctrs)[:, 1:]
    return {"effects": effects_CN[:, :steps]} | ({"counts_effect": effects_CN[:, steps]} if counts else {})
