"""The AUGRU for CUDA kernels, in serving and in training: equivalent to `network.recurrence.augru_step`.

A thread owns one hidden unit of one sequence, and keeps that unit's weights in registers. The units of a sequence
are exchanged through shared memory at each step, so all sequences of a block must take the same number of steps.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import cuda, float32, uint32

from dien_core.arrays import Floats
from dien_core.limits import MAX_CUDA_HIDDEN_SIZE

THREADS = MAX_CUDA_HIDDEN_SIZE  # per block: with more, each thread would have too few registers
UPDATE, RESET, RECURRENT, CANDIDATE, STATE, ACTIVATION_COUNT = range(6)

warnings.filterwarnings("ignore", message=".*GPU under-utilization")  # small batches are expected


def get_block_shape(hidden: int) -> tuple[int, int]:
    """Return (hidden units, sequences) per block."""
    return hidden, THREADS // hidden


@cuda.jit(device=True)
def _sigmoid(x: float) -> Any:
    return float32(1) / (float32(1) + math.exp(-x))


@cache
def _build_weight_loader(hidden: int) -> Any:
    @cuda.jit(device=True)
    def load_weights(weights: Floats, h: int, weight_H3: Floats) -> None:
        for k in range(hidden):
            for gate in range(3):
                weight_H3[k, gate] = weights[(3 * k + gate) * hidden + h]  # flat, so each offset is a constant

    return load_weights


@cache
def build_recurrence(hidden: int, top_steps: int = 0) -> Any:
    """`hidden` is a compile-time constant, so the product unrolls. At most `top_steps` steps have attention."""
    sequences, load_weights = get_block_shape(hidden)[1], _build_weight_loader(hidden)

    @cuda.jit(device=True, fastmath=True)
    def run_recurrence(gates_T3H: Floats, attention_T: Floats, weights: Floats, saved_TPH: Floats | None) -> Any:
        """Return this thread's unit of the last state, and save the last P of each step's five activations."""
        h: Any = uint32(cuda.threadIdx.x)  # unsigned, to avoid a negative-index check at each load
        sequence, weight_H3 = cuda.threadIdx.y, cuda.local.array((hidden, 3), float32)
        load_weights(weights, h, weight_H3)
        # Double-buffered, so that a thread cannot overwrite a state that another is still reading.
        states_2NH = cuda.shared.array((2, sequences, hidden), float32, alignment=16)
        state: Any = float32(0)
        t, last = -1, len(gates_T3H) - 1
        for step in range(min(top_steps, last + 1) if top_steps else last + 1):
            finished = t == last  # a finished sequence still takes index in the block's barriers
            t = min(t + 1, last)
            while top_steps and t < last and attention_T[t] == 0:
                t += 1
            # Loaded early, so that the product hides their latency.
            gates = gates_T3H[t, UPDATE, h], gates_T3H[t, RESET, h], gates_T3H[t, RECURRENT, h]
            attention = float32(0) if finished else attention_T[t]
            states_2NH[step & 1, sequence, h] = state
            cuda.syncthreads()
            update = reset = recurrent = float32(0)
            for k in range(hidden):
                unit = states_2NH[step & 1, sequence, k]
                update += unit * weight_H3[k, UPDATE]
                reset += unit * weight_H3[k, RESET]
                recurrent += unit * weight_H3[k, RECURRENT]
            update, reset = _sigmoid(gates[UPDATE] + update), _sigmoid(gates[RESET] + reset)
            # tanh via σ, because the GPU's fast tanh has only three significant digits.
            candidate = float32(2) * _sigmoid(float32(2) * (gates[RECURRENT] + reset * recurrent)) - float32(1)
            state += attention * update * (candidate - state)
            if saved_TPH is not None:
                for n, value in enumerate((update, reset, recurrent, candidate, state)):
                    index = n - ACTIVATION_COUNT + saved_TPH.shape[1]
                    if index >= 0:
                        saved_TPH[t, index, h] = value
        return state

    return run_recurrence


@cuda.jit(device=True)
def _get_sequence_index(attention_UCT: Floats) -> tuple[int, int]:
    users, candidates, _ = attention_UCT.shape
    n = min(
        cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y, users * candidates - 1
    )  # surplus threads duplicate the last
    return n // candidates, n % candidates


@cache
def build_forward_kernel(hidden: int) -> Any:
    run_recurrence = build_recurrence(hidden)

    @cuda.jit(fastmath=True)
    def run_forward(attention_UCT: Floats, weights: Floats, gates_UT3H: Floats, saved_UCTPH: Floats) -> None:
        u, c = _get_sequence_index(attention_UCT)
        run_recurrence(gates_UT3H[u], attention_UCT[u, c], weights, saved_UCTPH[u, c])

    return run_forward


@cache
def build_backward_kernel(hidden: int) -> Any:
    sequences, load_weights = get_block_shape(hidden)[1], _build_weight_loader(hidden)

    @cuda.jit(fastmath=True)
    def run_backward(
        attention_UCT: Floats, transposed: Floats, d_states_UCKH: Floats, saved_UCT5H: Floats, d_saved_UCT5H: Floats
    ) -> None:
        """From the last K states' gradients, compute those of the three products, candidate gate and attention."""
        u, c = _get_sequence_index(attention_UCT)
        attention_T, d_states_KH, saved_T5H = attention_UCT[u, c], d_states_UCKH[u, c], saved_UCT5H[u, c]
        h: Any = uint32(cuda.threadIdx.x)
        sequence, weight_H3 = cuda.threadIdx.y, cuda.local.array((hidden, 3), float32)
        load_weights(transposed, h, weight_H3)
        d_products_2NH3 = cuda.shared.array((2, sequences, hidden, 3), float32, alignment=16)
        d_state, one = float32(0), float32(1)
        first_output = len(saved_T5H) - len(d_states_KH)
        for t in range(len(saved_T5H) - 1, -1, -1):
            if t >= first_output:
                d_state += d_states_KH[t - first_output, h]
            update, reset, candidate = saved_T5H[t, UPDATE, h], saved_T5H[t, RESET, h], saved_T5H[t, CANDIDATE, h]
            d_attention = d_state * update * (candidate - (saved_T5H[t - 1, STATE, h] if t else float32(0)))
            d_mix = d_state * update * attention_T[t]
            d_candidate = d_mix * (one - candidate * candidate)
            d_update = d_attention * attention_T[t] * (one - update)
            d_reset = d_candidate * saved_T5H[t, RECURRENT, h] * reset * (one - reset)
            for index, value in enumerate((d_update, d_reset, d_candidate * reset, d_candidate, d_attention)):
                d_saved_UCT5H[u, c, t, index, h] = value
                if index <= RECURRENT:
                    d_products_2NH3[t & 1, sequence, h, index] = value
            cuda.syncthreads()
            d_state -= d_mix
            for k in range(hidden):
                for gate in range(3):
                    d_state += d_products_2NH3[t & 1, sequence, k, gate] * weight_H3[k, gate]

    return run_backward


def launch_kernel(build_kernel: Callable[[int], Any], stream: Any, *arrays: Any) -> None:
    """Enqueue the forward or the backward kernel on device arrays."""
    users, candidates, *_, hidden = arrays[-1].shape
    build_kernel(hidden)[math.ceil(users * candidates / get_block_shape(hidden)[1]), get_block_shape(hidden), stream](
        *arrays
    )
