"""Queries for checking and timing a model without any data."""

from collections.abc import Sequence

import numpy as np

from dien_core.arrays import Codes
from dien_model.features.count_stats import COUNT_UNIT
from dien_model.features.encoder import Encoder, Query
from dien_model.features.fields import Field, get_slot_ranges


def make_synthetic_queries(encoder: Encoder, lengths: Sequence[int], candidates: int) -> list[Query]:
    """Return one query for each of `lengths`, with known, unknown and repeated values."""
    rng = np.random.default_rng(candidates)

    def draw_codes(fields: list[Field], row_count: int) -> Codes:
        slots = [field for field in fields for _ in range(field.width)]
        codes_NS = rng.integers([f.unknown for f in slots], [f.end for f in slots], (row_count, len(slots)), np.int32)
        codes_NS[rng.random(codes_NS.shape) < 0.1] *= -1
        for field, columns in zip(fields, get_slot_ranges(fields), strict=True):
            if field.interpolated:
                numbers = np.interp(rng.uniform(-1, len(field.edges), row_count), range(len(field.edges)), field.edges)
                codes_NS[:, columns] = [field.encode(str(x) if rng.random() > 0.1 else None) for x in numbers]
        return codes_NS

    items_NS, now = draw_codes(encoder.schema.item_fields, 200), 1_700_000_000_000
    queries = []
    for length in lengths:
        times_T = np.sort(now - (2 ** rng.uniform(0, 38, length)).astype(np.int64))
        user_context_P = draw_codes(encoder.schema.get_fields("profile", "context"), 1)[0]
        history_TS, ads_CS = rng.choice(items_NS, length), rng.choice(items_NS, candidates)
        if (counting := encoder.schema.counting) and length != 1:  # so that some have no counts
            counts_CK = rng.integers(-COUNT_UNIT, COUNT_UNIT, (candidates, counting.width - 1), np.int32)
            ads_CS = np.hstack([ads_CS, np.full((candidates, 1), COUNT_UNIT, np.int32), counts_CK])
        queries.append(Query(history_TS, times_T, now, user_context_P, ads_CS))
    return queries
