"""CPU kernels for the O(candidates × steps) stage of training, on the packed histories of a `Batch`.

With `top_steps` = k, DIEN's interest depends only on the k + 1 largest attention logits. So `select_top_steps`
finds them without a gradient, and PyTorch differentiates the model on those steps alone.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dien_core.arrays import Codes, Floats, Ints
from dien_model.features.time_features import AGE, POSITION
from dien_model.kernels.jit import jit_cached
from dien_model.kernels.simd import REGISTER_LANES, fill, load, store

LANES = 2 * REGISTER_LANES


class Histories(NamedTuple):
    """The click targets of a `Batch`, with the match keys of its steps and ads."""

    step_keys_MF: Codes
    ad_keys_NF: Codes
    first_step_U: Ints
    length_U: Ints
    first_pair_U: Ints
    clock_Q3: Codes
    ad_index_UC: Ints


@jit_cached
def select_top_steps(
    histories: Histories, states_MH: Floats, ages_BH: Floats, queries_NH: Floats, bonus_F: Floats, count: int
) -> Ints:
    """Return [N, count]: the offsets of each ad's most attended steps in ascending order, padded with -1."""
    steps_NK = np.full((len(queries_NH), count), -1, np.int64)
    padded_length = histories.length_U.max() + LANES
    states_HT = np.zeros((states_MH.shape[1], padded_length), np.float32)
    logits_T, top_K = np.zeros(padded_length, np.float32), np.zeros(count, np.float32)
    for u in range(len(histories.ad_index_UC)):
        first, length = histories.first_step_U[u], histories.length_U[u]
        clock_T3 = histories.clock_Q3[histories.first_pair_U[u] :]
        for t in range(length if length > count else 0):
            age, position = clock_T3[t, AGE], clock_T3[t, POSITION]
            for h in range(len(states_HT)):
                states_HT[h, t] = states_MH[first + t, h] + ages_BH[age, h] + ages_BH[position, h]
        for n in range(histories.ad_index_UC[u, 0], histories.ad_index_UC[u, -1] + 1):
            for t in range(0, length, LANES):
                total = fill(0, LANES)
                for h in range(len(states_HT)):
                    total += load(states_HT, (h, t), LANES) * queries_NH[n, h]
                store(logits_T, (t,), total)
            weakest = 0
            for t in range(length):
                value = logits_T[t]
                for f in range(len(bonus_F)):
                    value += bonus_F[f] * np.float32(histories.step_keys_MF[first + t, f] == histories.ad_keys_NF[n, f])
                if t >= count and not value > top_K[weakest]:
                    continue
                for k in range(weakest, count - 1 if t >= count else 0):  # evict, keeping the order of time
                    top_K[k], steps_NK[n, k] = top_K[k + 1], steps_NK[n, k + 1]
                top_K[min(t, count - 1)], steps_NK[n, min(t, count - 1)] = value, t
                weakest = 0
                for k in range(1, count):
                    weakest = k if top_K[k] < top_K[weakest] else weakest
    return steps_NK


@jit_cached
def _count_matches(histories: Histories, curves_BV: Floats, counts_NFV: Floats, d_curves_BV: Floats) -> None:
    """Add to `counts_NFV`. If `d_curves_BV` is not empty, read `counts_NFV` as a gradient and add to that instead."""
    for u in range(len(histories.ad_index_UC)):
        keys_TF, clock_T3 = histories.step_keys_MF[histories.first_step_U[u] :], histories.clock_Q3
        for t in range(histories.length_U[u]):
            pair = histories.first_pair_U[u] + t
            age, position = clock_T3[pair, AGE], clock_T3[pair, POSITION]
            weight = load(curves_BV, (age, 0), REGISTER_LANES) * load(curves_BV, (position, 0), REGISTER_LANES)
            gradient = fill(0, REGISTER_LANES)
            for n in range(histories.ad_index_UC[u, 0], histories.ad_index_UC[u, -1] + 1):
                for f in range(keys_TF.shape[1]):
                    if keys_TF[t, f] == histories.ad_keys_NF[n, f]:
                        if len(d_curves_BV):
                            gradient += load(counts_NFV, (n, f, 0), REGISTER_LANES) * weight
                        else:
                            store(counts_NFV, (n, f, 0), load(counts_NFV, (n, f, 0), REGISTER_LANES) + weight)
            if len(d_curves_BV):
                for row in (age, position):
                    store(d_curves_BV, (row, 0), load(d_curves_BV, (row, 0), REGISTER_LANES) + gradient)


def _pad_to_register(tensor: Tensor) -> Floats:
    return pad(tensor.detach(), (0, REGISTER_LANES - tensor.shape[-1])).contiguous().numpy()


class FusedMatchCounts(torch.autograd.Function):
    """The sums [N, F, K] of `HistoryMatchCounts`, before its logarithm."""

    @staticmethod
    def forward(ctx: Any, log_curves_BK: Tensor, histories: Histories) -> Tensor:
        ctx.histories, ctx.curves_BV = histories, _pad_to_register(log_curves_BK.exp())
        counts_NFV = np.zeros((*histories.ad_keys_NF.shape, REGISTER_LANES), np.float32)
        _count_matches(histories, ctx.curves_BV, counts_NFV, ctx.curves_BV[:0])
        return torch.from_numpy(counts_NFV[..., : log_curves_BK.shape[1]].copy())

    @staticmethod
    def backward(ctx: Any, d_counts_NFK: Tensor) -> tuple[Tensor, None]:
        d_curves_BV = np.zeros_like(ctx.curves_BV)
        _count_matches(ctx.histories, ctx.curves_BV, _pad_to_register(d_counts_NFK), d_curves_BV)
        return torch.from_numpy(d_curves_BV[:, : d_counts_NFK.shape[-1]].copy()), None
