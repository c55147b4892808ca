"""DIEN and AGRU as one CPU kernel, from embedding indices to CTRs, equivalent to `CtrModel.forward`.

Each SIMD lane holds one ad. A block of `LANES` ads stays in the CPU cache from embedding lookup to output.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Floats, Ints
from dien_engine.kernels.cpu_attention import apply_softmax, match_field, select_top_k
from dien_engine.kernels.cpu_augru import STATE, AugruWeights, run_augru, run_augru_top_k
from dien_engine.kernels.cpu_head import HeadWeights, compute_field_products, run_head
from dien_engine.kernels.cpu_linear import (
    INTERPOLATED,
    LANES,
    SLOT,
    UNITS,
    UNKNOWN,
    embed_fields,
    gather_transposed,
    matmul,
    prefetch_embeddings,
)
from dien_engine.kernels.cpu_user import CURVE_COUNT, UserBuffers, UserWeights, allocate_user_buffers, encode_user
from dien_model.features.count_stats import COUNT_UNIT
from dien_model.features.encoder import Inputs
from dien_model.features.fields import PADDING
from dien_model.features.schema import WEEKDAY
from dien_model.features.time_features import AGE
from dien_model.kernels.jit import jit_cached, jit_no_alloc
from dien_model.kernels.simd import REGISTER_LANES, aligned_zeros, load, store
from dien_model.kernels.simd_math import sigmoid


class Layout(NamedTuple):
    """Offsets of the feature groups in the head's input. The ad embedding is at offset 0."""

    counts: int
    interest: int
    match_counts: int
    mean_products: int
    query_products: int
    end: int


class Weights(NamedTuple):
    """Kernel weights, built by `cpu_weights.pack_weights`."""

    table_ND: Floats
    user: UserWeights
    ad_fields_F5: Ints
    bilinear_HE: Floats
    bonus_F: Floats
    top_steps: int
    augru: AugruWeights
    layout: Layout
    heads: tuple[HeadWeights, HeadWeights]  # click and conversion
    output_count: int  # with 1, the second head is unused
    weekday_offsets: Floats  # of the click logit, by row of the weekday field


class _BlockBuffers(NamedTuple):
    """Scratch buffers for one block of ads."""

    ads_CK: Floats  # ad embeddings and count features
    lanes_C: Ints
    codes_C: Codes
    values_2KC: Floats  # head activations, double-buffered
    conversion_2KC: Floats  # the same for the conversion head
    logits_TC: Floats
    largest_KC: Floats
    steps_KC: Ints
    attention_KC: Floats
    gates_GC: Floats
    augru_3HC: Floats
    rates_NC: Floats  # one row per output


@njit(inline="never")
def _allocate_block_buffers(weights: Weights, step_count: int) -> _BlockBuffers:
    hidden, top_k = weights.augru.pairs_3H.shape[1], min(weights.top_steps, step_count)
    head_size = max(weights.heads[0].weights_LNK.shape[1], weights.heads[1].weights_LNK.shape[1])
    value_count = max(weights.layout.end, head_size) + UNITS + REGISTER_LANES
    return _BlockBuffers(
        aligned_zeros((LANES, (weights.layout.interest // REGISTER_LANES + 2) * REGISTER_LANES)),
        np.arange(LANES),
        np.zeros(LANES, np.int32),
        aligned_zeros((2, value_count, LANES)),
        aligned_zeros((2, value_count * (weights.output_count - 1), LANES)),
        aligned_zeros((step_count + UNITS, LANES)),
        aligned_zeros((top_k + 1, LANES)),
        np.zeros((top_k, LANES), np.int64),
        aligned_zeros((top_k, LANES)),
        aligned_zeros((3 * hidden + REGISTER_LANES, LANES)),
        aligned_zeros((3, hidden, LANES)),
        aligned_zeros((weights.output_count, LANES)),
    )


@jit_no_alloc
def _compute_attention_logits(
    weights: Weights, user: UserBuffers, history_TS: Codes, ads_CS: Codes, block: _BlockBuffers
) -> None:
    """Fill `block.logits_TC`, and the ad embedding, count and match-count inputs of the head."""
    layout, fields_F5, joint_KC = weights.layout, weights.ad_fields_F5, block.values_2KC[0]
    for c in range(len(ads_CS)):
        embed_fields(weights.table_ND, fields_F5, ads_CS[c], block.ads_CK[c])
        fixed_point_K, counts_K = ads_CS[c, history_TS.shape[1] :], block.ads_CK[c, layout.counts :]
        for k in range(len(fixed_point_K)):
            counts_K[k] = np.float32(fixed_point_K[k]) * np.float32(1 / COUNT_UNIT)
    gather_transposed(block.ads_CK, block.lanes_C, layout.interest, joint_KC)
    query_HC = block.values_2KC[1, : layout.match_counts - layout.interest]
    logits_TC = block.logits_TC[: len(history_TS)]
    matmul(weights.bilinear_HE, joint_KC[: layout.counts], query_HC)
    matmul(user.states_TH, query_HC, logits_TC)
    for f in range(len(fields_F5)):
        slot, match_counts_KC = fields_F5[f, SLOT], joint_KC[layout.match_counts + CURVE_COUNT * f :]
        for c in range(len(ads_CS)):  # a missing or interpolated value matches no step
            can_match = ads_CS[c, slot] != fields_F5[f, UNKNOWN] and not fields_F5[f, INTERPOLATED]
            block.codes_C[c] = ads_CS[c, slot] if can_match else PADDING
        match_field(history_TS, slot, block.codes_C, user.curves_TK, weights.bonus_F[f], logits_TC, match_counts_KC)


@jit_no_alloc
def _score_block(
    weights: Weights, user: UserBuffers, history_TS: Codes, ads_CS: Codes, offset: float, block: _BlockBuffers
) -> None:
    """Fill `block.rates_NC`, adding `offset` to the click logits. Requires a prior `_compute_attention_logits`."""
    layout, joint_KC, logits_TC = weights.layout, block.values_2KC[0], block.logits_TC[: len(history_TS)]
    if 0 < weights.top_steps < len(history_TS):
        select_top_k(logits_TC, block.largest_KC, block.steps_KC, block.attention_KC)
        run_augru_top_k(
            weights.augru, user.gates_TG, block.steps_KC, block.attention_KC, block.gates_GC, block.augru_3HC
        )
    else:
        apply_softmax(logits_TC)
        run_augru(weights.augru, user.gates_TG, logits_TC, block.augru_3HC)
    hidden, ads_EC = layout.match_counts - layout.interest, joint_KC[: layout.counts]
    for h in range(hidden):
        store(joint_KC, (layout.interest + h, 0), load(block.augru_3HC, (STATE, h, 0), LANES))
    compute_field_products(user.summary_K[hidden:], ads_EC, joint_KC[layout.mean_products : layout.query_products])
    compute_field_products(
        user.summary_K[len(weights.user.query_KE) :], ads_EC, joint_KC[layout.query_products : layout.end]
    )
    for k in range(layout.end * (weights.output_count - 1)):  # a head overwrites its inputs
        store(block.conversion_2KC, (0, k, 0), load(joint_KC, (k, 0), LANES))
    for n in range(weights.output_count):
        head, rate_C, bias_N = weights.heads[n], block.rates_NC[n], user.bias_N[n * weights.heads[0].sizes_L[1] :]
        run_head(head, bias_N, ads_CS, block.conversion_2KC if n else block.values_2KC, rate_C)
        if n == 0:
            store(rate_C, (0,), load(rate_C, (0,), LANES) + offset)
        slope, shift = head.without_counts
        for c in range(len(ads_CS) if layout.interest > layout.counts else 0):
            if ads_CS[c, history_TS.shape[1]] == 0:
                rate_C[c] = rate_C[c] * slope + shift
        store(rate_C, (0,), sigmoid(load(rate_C, (0,), LANES)))


@jit_no_alloc
def _count_valid_rows(codes_NS: Codes, slot: int) -> int:
    count = len(codes_NS)
    while count and codes_NS[count - 1, slot] == PADDING:
        count -= 1
    return count


@jit_cached
def run_model(weights: Weights, inputs: Inputs, explain: bool) -> Floats:
    """Return rates [U, C, output_count], or attention [U, C, T] if `explain`. Padding is skipped and returns 0."""
    user_count, max_steps, _ = inputs.history.shape
    result_count = max_steps if explain else weights.output_count
    results_UCN = np.zeros((user_count, inputs.ads.shape[1], result_count), np.float32)
    user, block = allocate_user_buffers(weights.user, max_steps), _allocate_block_buffers(weights, max_steps)
    for u in range(user_count):
        history_TS = inputs.history[u, : _count_valid_rows(inputs.clock[u], AGE)]
        count, clock_T3, context_P = _count_valid_rows(inputs.ads[u], 0), inputs.clock[u], inputs.situation[u]
        prefetch_embeddings(weights.table_ND, history_TS)
        prefetch_embeddings(weights.table_ND, inputs.ads[u, :LANES])
        encode_user(weights.table_ND, weights.user, weights.layout.counts, history_TS, clock_T3, context_P, user)
        weekday_row = context_P[WEEKDAY] - weights.user.context_fields_F5[WEEKDAY, UNKNOWN]
        weekday_offset = weights.weekday_offsets[min(max(weekday_row, 0), len(weights.weekday_offsets) - 1)]
        for start in range(0, count, LANES):
            ads_CS = inputs.ads[u, start : min(start + LANES, count)]  # the remaining lanes hold stale values
            _compute_attention_logits(weights, user, history_TS, ads_CS, block)
            prefetch_embeddings(weights.table_ND, inputs.ads[u, start + LANES : start + 2 * LANES])
            if explain:
                results_NC = block.logits_TC[: len(history_TS)]
                apply_softmax(results_NC)
            else:
                results_NC = block.rates_NC
                _score_block(weights, user, history_TS, ads_CS, weekday_offset, block)
            for n in range(len(results_NC)):
                for c in range(len(ads_CS)):
                    results_UCN[u, start + c, n] = results_NC[n, c]
    return results_UCN
