"""AUGRU stage of the CPU kernel, equivalent to `dien_model.network.recurrence.augru_step`.

The three gates of `UNITS` hidden units stay in registers during the recurrent matrix product.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from dien_core.arrays import Floats, Ints
from dien_engine.kernels.cpu_linear import LANES, gather_transposed
from dien_model.kernels.jit import jit_no_alloc
from dien_model.kernels.simd import FEATURES, broadcast, fill, load, store
from dien_model.kernels.simd_math import LOG2_E, scaled_sigmoid

UNITS = 3 if "+avx512f" in FEATURES else 2  # hidden units per register tile
TILE = UNITS * LANES
UPDATE, RESET, RECURRENT = range(3)
STATE, MIX, CANDIDATE = range(3)

# AMD cores have separate add and multiply ports. Winograd's inner product replaces multiplications by additions:
#     s₀·w₀ + s₁·w₁ = (s₀ + w₁)·(s₁ + w₀) − s₀·s₁ − w₀·w₁
# The last two terms are shared by all units and by all steps. Applying it to two gates balances the ports.
WINOGRAD = {"+sse4a", "+avx512f"} <= FEATURES

# With inputs scaled by these factors, σ is 1 / (1 + 2**x) and tanh is 2 / (1 + 2**x) − 1.
_SCALES = np.array([-LOG2_E, -LOG2_E, -2 * LOG2_E])


class AugruWeights(NamedTuple):
    tiles_NH3U: Floats  # scaled recurrent weights, in the kernel's access order
    pairs_3H: Floats  # each gate's Σ w₀·w₁, or 0 if the gate does not use Winograd's form


def pack_augru_weights(weight_H3H: Floats, inputs_K3H: Floats) -> tuple[AugruWeights, Floats]:
    """Return the tiled recurrent weights and the input projection [K, G], whose last row is bias - `pairs_3H`."""
    even_size = len(weight_H3H) + (row_padding := len(weight_H3H) % 2)
    unit_padding = 0, row_padding + -even_size % UNITS
    weight_H3H = np.pad(weight_H3H * _SCALES[:, None], [(0, row_padding), (0, 0), unit_padding]).astype(np.float32)
    inputs_K3H = np.pad(inputs_K3H * _SCALES[:, None], [(0, 0), (0, 0), unit_padding])
    pairs_3H = (weight_H3H[::2] * weight_H3H[1::2]).sum(0) * WINOGRAD
    pairs_3H[RECURRENT] = 0
    inputs_K3H[-1] -= pairs_3H
    tiles_NH3U = weight_H3H.reshape(even_size, 3, -1, UNITS).transpose(2, 0, 1, 3).copy()
    return AugruWeights(tiles_NH3U, pairs_3H), inputs_K3H.reshape(len(inputs_K3H), -1)


@njit(forceinline=True)
def _add_pair(total: Any, s0: Any, s1: Any, tile_H3U: Floats, k: int, gate: int) -> Any:
    w0, w1 = broadcast(tile_H3U, (k, gate, 0), UNITS, LANES), broadcast(tile_H3U, (k + 1, gate, 0), UNITS, LANES)
    return total + (s0 + w1) * (s1 + w0) if WINOGRAD and gate != RECURRENT else total + s0 * w0 + s1 * w1


@njit(forceinline=True)
def _load_gate(gates: Floats, offset: int) -> Any:
    """Load `UNITS` gate inputs at `offset`, from `gates` shared by all ads, [G], or per ad, [G, C]."""
    if gates.ndim == 1:
        return broadcast(gates, (offset,), UNITS, LANES)
    return load(gates, (offset, 0), TILE)


@jit_no_alloc
def _run_step(augru: AugruWeights, gates: Floats, attention_C: Floats, is_first: bool, block_3HC: Floats) -> None:
    width, attention = block_3HC.shape[1], load(attention_C, (0,), LANES)
    input_count = 0 if is_first else augru.tiles_NH3U.shape[1]  # the initial state is zero
    shared_term = fill(0, LANES)
    for k in range(0, input_count * WINOGRAD, 2):
        shared_term += load(block_3HC, (STATE, k, 0), LANES) * load(block_3HC, (STATE, k + 1, 0), LANES)
    for n in range(len(augru.tiles_NH3U)):
        h, tile_H3U = n * UNITS, augru.tiles_NH3U[n]
        update = _load_gate(gates, UPDATE * width + h) - shared_term
        reset = _load_gate(gates, RESET * width + h) - shared_term
        if is_first:
            update += broadcast(augru.pairs_3H, (UPDATE, h), UNITS, LANES)
            reset += broadcast(augru.pairs_3H, (RESET, h), UNITS, LANES)
        recurrent_term = fill(0, TILE)
        for k in range(0, input_count, 2):
            s0, s1 = load(block_3HC, (STATE, k, 0), LANES), load(block_3HC, (STATE, k + 1, 0), LANES)
            update = _add_pair(update, s0, s1, tile_H3U, k, UPDATE)
            reset = _add_pair(reset, s0, s1, tile_H3U, k, RESET)
            recurrent_term = _add_pair(recurrent_term, s0, s1, tile_H3U, k, RECURRENT)
        store(block_3HC, (MIX, h, 0), attention * scaled_sigmoid(update))
        candidate_input = _load_gate(gates, RECURRENT * width + h)
        store(block_3HC, (CANDIDATE, h, 0), recurrent_term * scaled_sigmoid(reset) + candidate_input)
    # A separate loop breaks the dependency chain between a unit's sigmoid and its tanh.
    for h in range(0, width, UNITS):
        state, mix = load(block_3HC, (STATE, h, 0), TILE), load(block_3HC, (MIX, h, 0), TILE)
        candidate_state = 2 * scaled_sigmoid(load(block_3HC, (CANDIDATE, h, 0), TILE)) - 1
        store(block_3HC, (STATE, h, 0), state + mix * (candidate_state - state))


@jit_no_alloc
def _reset_state(block_3HC: Floats) -> None:
    for h in range(block_3HC.shape[1]):
        store(block_3HC, (STATE, h, 0), fill(0, LANES))


@jit_no_alloc
def run_augru(augru: AugruWeights, gates_TG: Floats, attention_TC: Floats, block_3HC: Floats) -> None:
    """Run the AUGRU over all steps, and store the final state in `block_3HC[STATE]`."""
    _reset_state(block_3HC)
    for t in range(len(attention_TC)):
        _run_step(augru, gates_TG[t], attention_TC[t], t == 0, block_3HC)


@jit_no_alloc
def run_augru_top_k(
    augru: AugruWeights, gates_TG: Floats, steps_KC: Ints, attention_KC: Floats, gates_GC: Floats, block_3HC: Floats
) -> None:
    """Run the AUGRU over each ad's steps in `steps_KC`, and store the final state in `block_3HC[STATE]`."""
    _reset_state(block_3HC)
    for k in range(len(steps_KC)):
        gather_transposed(gates_TG, steps_KC[k], 3 * block_3HC.shape[1], gates_GC)
        _run_step(augru, gates_GC, attention_KC[k], k == 0, block_3HC)
