"""The cost of a query in candidate-steps, by which queries are split and grouped."""

from collections.abc import Iterator, Sequence
from math import ceil, inf
from typing import NamedTuple

from dien_model.features.encoder import Query

_HEAD_STEPS = 20  # the head costs a candidate about as much as this many steps
_USER_CANDIDATES = 16  # the per-user computation costs about as much as this many candidates
_ATTENTION_STEPS = 32  # attention steps that cost as much as one AUGRU step
_BLOCK_SIZE = 32  # candidates that the CPU kernel processes at once


def estimate_cost(steps: int, candidates: int, top_steps: int = 0) -> int:
    effective_steps = top_steps + steps // _ATTENTION_STEPS if 0 < top_steps < steps else steps
    return (effective_steps + _HEAD_STEPS) * candidates + (steps + _HEAD_STEPS) * _USER_CANDIDATES


def estimate_query_cost(query: Query, top_steps: int = 0) -> int:
    return estimate_cost(len(query.times_T), len(query.ads_CS), top_steps)


class BatchLimits(NamedTuple):
    """The batching parameters of one device type, in candidate-steps."""

    batch: int  # a few milliseconds of work, which bounds head-of-line blocking
    call: int  # the overhead of one call: less padding than this is cheaper than a second call
    on_host: bool
    top_steps: int = 0  # the model's, if it reduces the cost on this device

    def split_query(self, query: Query) -> list[Query]:
        """Split the ads into equal chunks of at most about half a batch, so that other requests share each batch."""
        if estimate_query_cost(query, self.top_steps) <= self.batch // 2:
            return [query]
        ads_CS, user_cost = query.ads_CS, estimate_cost(len(query.times_T), 0)
        ad_cost = estimate_cost(len(query.times_T), 1, self.top_steps) - user_cost
        # Each chunk repeats the per-user computation, so it has several blocks even for a long history.
        max_ads = max(self.batch // 2 // ad_cost, 2 * user_cost // ad_cost, 8 * _BLOCK_SIZE)
        size = _BLOCK_SIZE * ceil(len(ads_CS) / ceil(len(ads_CS) / max_ads) / _BLOCK_SIZE)
        return [query._replace(ads_CS=ads_CS[start : start + size]) for start in range(0, len(ads_CS), size)]

    def group_by_shape(self, shapes: Sequence[tuple[int, int, int]]) -> Iterator[list[int]]:
        """Yield groups of indices into `shapes` (candidates, steps, users) that are cheapest padded to one batch."""
        group: list[int] = []
        steps = users = unpadded_cost = 0
        for n in sorted(range(len(shapes)), key=shapes.__getitem__):
            candidates, new_steps, new_users = shapes[n]
            new_cost = new_users * estimate_cost(new_steps, candidates, self.top_steps)
            steps, users, unpadded_cost = max(steps, new_steps), users + new_users, unpadded_cost + new_cost
            padded_cost = users * estimate_cost(steps, candidates, self.top_steps)
            if group and padded_cost > min(unpadded_cost + self.call, self.batch):
                yield group
                group, steps, users, unpadded_cost = [], new_steps, new_users, new_cost
            group.append(n)
        if group:
            yield group

    def get_thread_count(self, cores: int) -> int:
        """On a GPU, one thread encodes while the other waits for the device."""
        return max(cores, 1) if self.on_host else 2

    def get_max_inline_cost(self, cores: int) -> float:
        """Batches up to this cost run on the event loop. On a single core, all do."""
        return 0 if not self.on_host else self.call if cores > 1 else inf


BATCH_LIMITS = {
    "cpu": BatchLimits(batch=250_000, call=6000, on_host=True),
    "cuda": BatchLimits(batch=4_000_000, call=2_000_000, on_host=False),
}
