"""CPU training kernels for the GRU and the AUGRU, equivalent to `recurrence.augru_step` and its gradient.

A training target has only a few candidates, so the SIMD lanes span the hidden units.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dien_core.arrays import Floats, Ints
from dien_model.kernels.jit import jit_cached, jit_no_alloc
from dien_model.kernels.simd import aligned_zeros, fill, load, store, total
from dien_model.kernels.simd_math import sigmoid, tanh

LANES = 48
UPDATE, RESET, RECURRENT, CANDIDATE, STATE = range(5)


@jit_no_alloc
def _run_sequence(gates_T3H: Floats, attention_T: Floats, weight_H3H: Floats, saved_T5H: Floats) -> int:
    """Run one sequence up to its last nonzero attention, saving the activations. Return the number of steps."""
    steps = len(attention_T)
    while steps and attention_T[steps - 1] == 0:
        steps -= 1
    for t in range(steps):
        for h in range(0, gates_T3H.shape[2], LANES):
            update, reset = load(gates_T3H, (t, UPDATE, h), LANES), load(gates_T3H, (t, RESET, h), LANES)
            recurrent = fill(0, LANES)
            for k in range(len(weight_H3H) if t else 0):  # the initial state is zero
                unit = saved_T5H[t, STATE, k]
                update += load(weight_H3H, (k, UPDATE, h), LANES) * unit
                reset += load(weight_H3H, (k, RESET, h), LANES) * unit
                recurrent += load(weight_H3H, (k, RECURRENT, h), LANES) * unit
            update, reset = sigmoid(update), sigmoid(reset)
            candidate = tanh(load(gates_T3H, (t, RECURRENT, h), LANES) + reset * recurrent)
            state = load(saved_T5H, (t, STATE, h), LANES)
            store(saved_T5H, (t + 1, STATE, h), state + update * attention_T[t] * (candidate - state))
            store(saved_T5H, (t, UPDATE, h), update)
            store(saved_T5H, (t, RESET, h), reset)
            store(saved_T5H, (t, RECURRENT, h), recurrent)
            store(saved_T5H, (t, CANDIDATE, h), candidate)
    return steps


@jit_cached
def _run_forward(gates_UT3H: Floats, attention_UCT: Floats, weight_H3H: Floats, states_UCKH: Floats) -> None:
    """Write the last K states of each sequence."""
    user_count, ad_count, state_count, width = states_UCKH.shape
    length = attention_UCT.shape[2]
    saved_T5H = aligned_zeros((length + 1, 5, width))
    for u in range(user_count):
        for c in range(ad_count):
            steps = _run_sequence(gates_UT3H[u], attention_UCT[u, c], weight_H3H, saved_T5H)
            for k in range(state_count):
                t = min(length - state_count + k + 1, steps)
                for h in range(0, width, LANES):
                    store(states_UCKH, (u, c, k, h), load(saved_T5H, (t, STATE, h), LANES))


@jit_no_alloc
def _backpropagate_step(
    saved_T5H: Floats, t: int, attention: float, transposed_H3H: Floats, d_state_H: Floats, d_gates_T3H: Floats
) -> float:
    """Propagate `d_state_H` through step `t`, overwriting the saved gates with their gradients."""
    d_attention = fill(0, LANES)
    for h in range(0, len(d_state_H), LANES):
        update, reset = load(saved_T5H, (t, UPDATE, h), LANES), load(saved_T5H, (t, RESET, h), LANES)
        candidate, d_state = load(saved_T5H, (t, CANDIDATE, h), LANES), load(d_state_H, (h,), LANES)
        d_step = d_state * update * (candidate - load(saved_T5H, (t, STATE, h), LANES))
        d_attention += d_step
        d_mix = d_state * update * attention
        d_update = d_step * attention * (1 - update)
        d_candidate = d_mix * (1 - candidate * candidate)
        d_reset = d_candidate * load(saved_T5H, (t, RECURRENT, h), LANES) * reset * (1 - reset)
        store(d_state_H, (h,), d_state - d_mix)
        store(d_gates_T3H, (t, UPDATE, h), load(d_gates_T3H, (t, UPDATE, h), LANES) + d_update)
        store(d_gates_T3H, (t, RESET, h), load(d_gates_T3H, (t, RESET, h), LANES) + d_reset)
        store(d_gates_T3H, (t, RECURRENT, h), load(d_gates_T3H, (t, RECURRENT, h), LANES) + d_candidate)
        store(saved_T5H, (t, UPDATE, h), d_update)
        store(saved_T5H, (t, RESET, h), d_reset)
        store(saved_T5H, (t, RECURRENT, h), d_candidate * reset)
    for h in range(0, len(d_state_H), LANES):
        by_update, by_reset, by_recurrent = load(d_state_H, (h,), LANES), fill(0, LANES), fill(0, LANES)
        for k in range(len(transposed_H3H) if t else 0):
            by_update += load(transposed_H3H, (k, UPDATE, h), LANES) * saved_T5H[t, UPDATE, k]
            by_reset += load(transposed_H3H, (k, RESET, h), LANES) * saved_T5H[t, RESET, k]
            by_recurrent += load(transposed_H3H, (k, RECURRENT, h), LANES) * saved_T5H[t, RECURRENT, k]
        store(d_state_H, (h,), by_update + by_reset + by_recurrent)
    return total(d_attention)  # type: ignore[no-any-return]


@jit_no_alloc
def _accumulate_weight_gradient(saved_T5H: Floats, steps: int, d_weight_H3H: Floats) -> None:
    for first in range(1, steps, 32):  # 32 steps fit in the L1 cache
        for h in range(0, d_weight_H3H.shape[2], LANES):
            for k in range(len(d_weight_H3H)):
                update, reset = (
                    load(d_weight_H3H, (k, UPDATE, h), LANES),
                    load(d_weight_H3H, (k, RESET, h), LANES),
                )
                recurrent = load(d_weight_H3H, (k, RECURRENT, h), LANES)
                for t in range(first, min(first + 32, steps)):
                    update += load(saved_T5H, (t, UPDATE, h), LANES) * saved_T5H[t, STATE, k]
                    reset += load(saved_T5H, (t, RESET, h), LANES) * saved_T5H[t, STATE, k]
                    recurrent += load(saved_T5H, (t, RECURRENT, h), LANES) * saved_T5H[t, STATE, k]
                store(d_weight_H3H, (k, UPDATE, h), update)
                store(d_weight_H3H, (k, RESET, h), reset)
                store(d_weight_H3H, (k, RECURRENT, h), recurrent)


@jit_cached
def _run_backward(
    inputs: tuple[Floats, ...],
    transposed_H3H: Floats,
    d_states_UCKH: Floats,
    gradients: tuple[Floats, ...],
) -> None:
    """Recompute each sequence's activations, as saving them for every candidate would take too much memory."""
    gates_UT3H, attention_UCT, weight_H3H = inputs
    d_gates_UT3H, d_attention_UCT, d_weight_H3H = gradients
    user_count, ad_count, state_count, width = d_states_UCKH.shape
    length = attention_UCT.shape[2]
    saved_T5H = aligned_zeros((length + 1, 5, width))
    d_state_H = np.zeros(width, np.float32)
    for u in range(user_count):
        d_gates_T3H = d_gates_UT3H[u]
        for c in range(ad_count):
            steps = _run_sequence(gates_UT3H[u], attention_UCT[u, c], weight_H3H, saved_T5H)
            d_state_H[:] = 0
            for t in range(length - 1, -1, -1):
                k = t - length + state_count
                if k >= 0:
                    for h in range(0, width, LANES):
                        store(
                            d_state_H,
                            (h,),
                            load(d_state_H, (h,), LANES) + load(d_states_UCKH, (u, c, k, h), LANES),
                        )
                if t < steps:
                    attention = attention_UCT[u, c, t]
                    d_attention_UCT[u, c, t] = _backpropagate_step(
                        saved_T5H, t, attention, transposed_H3H, d_state_H, d_gates_T3H
                    )
            _accumulate_weight_gradient(saved_T5H, steps, d_weight_H3H)


@jit_cached
def _run_packed_forward(gates_M3H: Floats, bounds: Ints, weight_H3H: Floats, saved_M5H: Floats) -> None:
    """Sequence w has the rows [bounds[w], bounds[w + 1]) of the gates. Its saved rows start at bounds[w] + w."""
    ones_M = np.ones(len(gates_M3H), np.float32)
    for w in range(len(bounds) - 1):
        start, end = bounds[w], bounds[w + 1]
        saved_M5H[start + w, STATE] = 0
        _run_sequence(gates_M3H[start:end], ones_M[start:end], weight_H3H, saved_M5H[start + w :])


@jit_cached
def _run_packed_backward(
    saved_M5H: Floats, bounds: Ints, transposed_H3H: Floats, d_states_MH: Floats, gradients: tuple[Floats, ...]
) -> None:
    d_gates_M3H, d_weight_H3H = gradients
    d_state_H = np.zeros(d_gates_M3H.shape[2], np.float32)
    for w in range(len(bounds) - 1):
        start, length = bounds[w], bounds[w + 1] - bounds[w]
        saved_T5H, d_gates_T3H, d_state_H[:] = saved_M5H[start + w :], d_gates_M3H[start:], 0
        for t in range(length - 1, -1, -1):
            for h in range(d_states_MH.shape[1]):
                d_state_H[h] += d_states_MH[start + t, h]
            _backpropagate_step(saved_T5H, t, np.float32(1), transposed_H3H, d_state_H, d_gates_T3H)  # type: ignore[arg-type]
        _accumulate_weight_gradient(saved_T5H, length, d_weight_H3H)


def _pad_to_lanes(tensor: Tensor) -> Tensor:
    """Pad the last axis to a multiple of `LANES`."""
    return pad(tensor.detach(), (0, -tensor.shape[-1] % LANES)).contiguous()


class FusedAugru(torch.autograd.Function):
    """Trailing steps without attention are padding, and get no gradient."""

    @staticmethod
    def forward(ctx: Any, gates_UT3H: Tensor, attention_UCT: Tensor, weight_H3H: Tensor, state_count: int) -> Tensor:
        inputs = _pad_to_lanes(gates_UT3H), attention_UCT.detach().contiguous(), _pad_to_lanes(weight_H3H)
        ctx.save_for_backward(*inputs, _pad_to_lanes(weight_H3H.permute(2, 1, 0)))
        states_UCKH = torch.empty(*attention_UCT.shape[:2], state_count, inputs[0].shape[-1])
        _run_forward(*(tensor.numpy() for tensor in (*inputs, states_UCKH)))
        return states_UCKH[..., : len(weight_H3H)]

    @staticmethod
    def backward(ctx: Any, d_states_UCKH: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        *inputs, transposed_H3H = ctx.saved_tensors
        d_gates, d_attention, d_weight = gradients = [torch.zeros_like(tensor) for tensor in inputs]
        _run_backward(
            tuple(tensor.numpy() for tensor in inputs),
            transposed_H3H.numpy(),
            _pad_to_lanes(d_states_UCKH).numpy(),
            tuple(tensor.numpy() for tensor in gradients),
        )
        return d_gates[..., : len(d_weight)], d_attention, d_weight[..., : len(d_weight)], None


class PackedGru(torch.autograd.Function):
    """Every state [M, H] of sequences that are concatenated without padding, between consecutive `bounds`."""

    @staticmethod
    def forward(ctx: Any, gates_M3H: Tensor, bounds: Tensor, weight_H3H: Tensor) -> Tensor:
        gates, ctx.bounds, weight = _pad_to_lanes(gates_M3H), bounds.numpy(), _pad_to_lanes(weight_H3H)
        ctx.saved_M5H = torch.empty(len(gates) + len(bounds), 5, gates.shape[-1]).numpy()
        ctx.transposed_H3H = _pad_to_lanes(weight_H3H.permute(2, 1, 0)).numpy()
        _run_packed_forward(gates.numpy(), ctx.bounds, weight.numpy(), ctx.saved_M5H)
        rows_M = np.arange(len(gates)) + np.arange(1, len(bounds)).repeat(np.diff(ctx.bounds))
        return torch.from_numpy(ctx.saved_M5H[rows_M, STATE, : len(weight)])

    @staticmethod
    def backward(ctx: Any, d_states_MH: Tensor) -> tuple[Tensor, None, Tensor]:
        hidden, _, width = ctx.transposed_H3H.shape
        d_gates, d_weight = torch.zeros(len(d_states_MH), 3, width), torch.zeros(hidden, 3, width)
        gradients = d_gates.numpy(), d_weight.numpy()
        _run_packed_backward(ctx.saved_M5H, ctx.bounds, ctx.transposed_H3H, d_states_MH.contiguous().numpy(), gradients)
        del ctx.saved_M5H  # it was overwritten, so a second backward pass must fail
        return d_gates[..., :hidden], None, d_weight[..., :hidden]
