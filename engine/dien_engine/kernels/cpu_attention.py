"""Per-ad, per-step stage of the CPU kernel: `HistoryMatchCounts`, `Attention` and `Dien`'s top-k step selection.

Attention logits are in base 2.
"""

from typing import Any

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Floats, Ints
from dien_engine.kernels.cpu_linear import LANES
from dien_engine.kernels.cpu_user import CURVE_COUNT
from dien_model.kernels.jit import jit_no_alloc
from dien_model.kernels.simd import broadcast, fill, load, store
from dien_model.kernels.simd_math import exp2, greater, log, maximum, minimum, same

_COUNT_LANES = CURVE_COUNT * LANES


@jit_no_alloc
def match_field(
    history_TS: Codes,
    slot: int,
    codes_C: Codes,
    curves_TK: Floats,
    bonus: float,
    logits_TC: Floats,
    match_counts_KC: Floats,
) -> None:
    """Add `bonus` to the logits of steps whose code in `slot` equals the ad's, and store log(1 + match count)."""
    codes, counts = load(codes_C, (0,), LANES), fill(1, _COUNT_LANES)
    for t in range(len(history_TS)):
        equal = same(codes, broadcast(history_TS, (t, slot), 1, LANES))
        counts += equal * broadcast(curves_TK, (t, 0), CURVE_COUNT, LANES)
        store(logits_TC, (t, 0), load(logits_TC, (t, 0), LANES) + equal * bonus)
    store(match_counts_KC, (0, 0), log(counts))


@jit_no_alloc
def apply_softmax(logits_TC: Floats) -> None:
    """Apply a base-2 softmax over the step axis of `logits_TC`, in place."""
    max_logit, total = fill(-np.inf, LANES), fill(0, LANES)
    for t in range(len(logits_TC)):
        max_logit = maximum(max_logit, load(logits_TC, (t, 0), LANES))
    for t in range(len(logits_TC)):
        weight = exp2(maximum(load(logits_TC, (t, 0), LANES) - max_logit, -60))  # the clamp avoids denormals
        store(logits_TC, (t, 0), weight)
        total += weight
    for t in range(len(logits_TC)):
        store(logits_TC, (t, 0), load(logits_TC, (t, 0), LANES) / total)


@njit(forceinline=True)
def _insert_sorted(largest_KC: Floats, count: int, value: Any) -> None:
    """Insert `value` into each lane's `count` largest values, which are sorted in descending order."""
    for k in range(count):
        current = load(largest_KC, (k, 0), LANES)
        store(largest_KC, (k, 0), maximum(current, value))
        value = minimum(current, value)


@jit_no_alloc
def select_top_k(logits_TC: Floats, largest_KC: Floats, steps_KC: Ints, attention_KC: Floats) -> None:
    """Store each ad's top K step indices in time order, with their attention above the threshold. Requires T > K."""
    top_k = len(steps_KC)
    for k in range(top_k + 1):
        store(largest_KC, (k, 0), fill(-np.inf, LANES))
    for t in range(len(logits_TC)):
        _insert_sorted(largest_KC, top_k + 1, load(logits_TC, (t, 0), LANES))
    max_logit, threshold = load(largest_KC, (0, 0), LANES), load(largest_KC, (top_k, 0), LANES)

    # Sort the indices of the steps above the threshold. They are 1-based, as ties at the threshold leave 0 entries.
    for k in range(top_k):
        store(largest_KC, (k, 0), fill(0, LANES))
    for t in range(len(logits_TC)):
        _insert_sorted(largest_KC, top_k, greater(load(logits_TC, (t, 0), LANES), threshold) * (t + 1))
    for k in range(top_k):
        for c in range(LANES):
            steps_KC[k, c] = max(int(largest_KC[top_k - 1 - k, c]) - 1, 0)
            attention_KC[k, c] = logits_TC[steps_KC[k, c], c]

    total = threshold_weight = exp2(threshold - max_logit)
    for k in range(top_k):
        valid_mask = greater(load(largest_KC, (top_k - 1 - k, 0), LANES), 0)
        excess = valid_mask * (exp2(load(attention_KC, (k, 0), LANES) - max_logit) - threshold_weight)
        store(attention_KC, (k, 0), excess)
        total += excess
    for k in range(top_k):
        store(attention_KC, (k, 0), load(attention_KC, (k, 0), LANES) / total)
