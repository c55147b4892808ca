"""Per-user stage of the CPU kernel, equivalent to the ad-independent stages of `CtrModel`."""

from typing import NamedTuple

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Floats, Ints
from dien_engine.kernels.cpu_linear import UNITS, VECTOR_TILE, apply_linear, embed_fields
from dien_model.features.time_features import AGE, GAP, POSITION
from dien_model.kernels.jit import jit_no_alloc
from dien_model.kernels.simd import REGISTER_LANES, aligned_zeros, load, store
from dien_model.kernels.simd_math import sigmoid, tanh

CURVE_COUNT = 4  # recency curves in `HistoryMatchCounts`


class UserWeights(NamedTuple):
    """The last row of each matrix is its bias. B is the time bucket axis, and G is three concatenated gates."""

    step_fields_F5: Ints  # item fields and the action field
    context_fields_F5: Ints
    gaps_BE: Floats
    ages_BH: Floats
    curves_BK: Floats
    first_gates_EG: Floats
    recurrence_HG: Floats
    second_gates_HG: Floats
    query_KE: Floats  # inputs: final state, mean embedding, context
    head_KN: Floats  # inputs: mean embedding, context, history length, query


class UserBuffers(NamedTuple):
    """Per-user activations, shared by all of the user's ads."""

    states_TH: Floats  # GRU states plus age embeddings
    gates_TG: Floats  # AUGRU input gates
    curves_TK: Floats
    summary_K: Floats  # final state, mean embedding, context, history length, next-item query
    bias_N: Floats  # the user's contribution to each head's first layer, concatenated
    scratch_2K: Floats


@njit(inline="never")
def allocate_user_buffers(weights: UserWeights, step_count: int) -> UserBuffers:
    gate_size = max(weights.first_gates_EG.shape[1], weights.second_gates_HG.shape[1]) + REGISTER_LANES
    return UserBuffers(
        aligned_zeros((step_count + UNITS, weights.ages_BH.shape[1])),
        aligned_zeros((step_count, gate_size)),
        aligned_zeros((step_count, CURVE_COUNT)),
        aligned_zeros((len(weights.recurrence_HG) + len(weights.head_KN) + VECTOR_TILE,)),
        aligned_zeros((weights.head_KN.shape[1],)),
        aligned_zeros((2, max(gate_size, len(weights.first_gates_EG) + REGISTER_LANES))),
    )


@jit_no_alloc
def _add_vector(source_K: Floats, count: int, target_K: Floats) -> None:
    for k in range(0, count, REGISTER_LANES):
        store(target_K, (k,), load(target_K, (k,), REGISTER_LANES) + load(source_K, (k,), REGISTER_LANES))


@jit_no_alloc
def _run_extractor(
    recurrence_HG: Floats, gates_TG: Floats, products_G: Floats, state_H: Floats, states_TH: Floats
) -> None:
    """Run the interest extractor GRU, and store each step's state in `states_TH`."""
    hidden = len(recurrence_HG) - 1
    for t in range(len(gates_TG)):
        apply_linear(state_H, recurrence_HG, products_G)
        for h in range(0, hidden, REGISTER_LANES):
            r, c, state = hidden + h, 2 * hidden + h, load(state_H, (h,), REGISTER_LANES)
            update = sigmoid(load(gates_TG, (t, h), REGISTER_LANES) + load(products_G, (h,), REGISTER_LANES))
            reset = sigmoid(load(gates_TG, (t, r), REGISTER_LANES) + load(products_G, (r,), REGISTER_LANES))
            recurrent_term = reset * load(products_G, (c,), REGISTER_LANES)
            candidate_state = tanh(load(gates_TG, (t, c), REGISTER_LANES) + recurrent_term)
            state += update * (candidate_state - state)
            store(state_H, (h,), state)
            store(states_TH, (t, h), state)


@jit_no_alloc
def _fill_zeros(values_K: Floats) -> None:
    for k in range(len(values_K)):
        values_K[k] = 0


@jit_no_alloc
def encode_user(
    table_ND: Floats,
    weights: UserWeights,
    item_size: int,
    history_TS: Codes,
    clock_T3: Codes,
    context_P: Codes,
    user: UserBuffers,
) -> None:
    """Fill `user` from the unpadded steps in `history_TS`. `item_size` is the width of an item embedding."""
    step_count, hidden = len(history_TS), len(weights.recurrence_HG) - 1
    scratch_K, state_H, summary_K = user.scratch_2K[0], user.scratch_2K[1], user.summary_K
    _fill_zeros(state_H)
    _fill_zeros(summary_K)
    # Three separate loops keep each stage's weights in the L1 cache.
    for t in range(step_count):
        embed_fields(table_ND, weights.step_fields_F5, history_TS[t], scratch_K)
        _add_vector(scratch_K, item_size, summary_K[hidden:])
        _add_vector(weights.gaps_BE[clock_T3[t, GAP]], item_size, scratch_K)
        apply_linear(scratch_K, weights.first_gates_EG, user.gates_TG[t])
    _run_extractor(weights.recurrence_HG, user.gates_TG[:step_count], scratch_K, state_H, user.states_TH)
    for t in range(step_count):
        age, position = clock_T3[t, AGE], clock_T3[t, POSITION]
        _add_vector(weights.ages_BH[age], hidden, user.states_TH[t])
        _add_vector(weights.ages_BH[position], hidden, user.states_TH[t])
        apply_linear(user.states_TH[t], weights.second_gates_HG, user.gates_TG[t])
        for k in range(CURVE_COUNT):
            user.curves_TK[t, k] = weights.curves_BK[age, k] * weights.curves_BK[position, k]

    last_age, length_index = clock_T3[max(step_count - 1, 0), AGE], len(weights.query_KE) - 1
    for h in range(hidden):
        summary_K[h] = state_H[h] + weights.ages_BH[last_age, h]
    for k in range(hidden, hidden + item_size):
        summary_K[k] /= np.float32(max(step_count, 1))
    embed_fields(table_ND, weights.context_fields_F5, context_P, summary_K[hidden + item_size :])
    summary_K[length_index] = np.log(step_count + 1)
    apply_linear(summary_K, weights.query_KE, summary_K[length_index + 1 :])
    apply_linear(summary_K[hidden:], weights.head_KN, user.bias_N)
