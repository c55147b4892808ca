"""The serving kernel on a GPU. One launch covers every step of every request in a batch, and skips the padding."""

from functools import cache
from math import ceil
from typing import Any

from numba import cuda, float32

from dien_core.arrays import Codes, Floats
from dien_model.features.fields import PADDING
from dien_model.kernels.cuda_augru import build_recurrence, get_block_shape


@cache
def build_serving_kernel(hidden: int, top_steps: int) -> Any:
    run_recurrence = build_recurrence(hidden, top_steps)

    @cuda.jit(fastmath=True)
    def run_augru(
        history_UTS: Codes,
        ads_UCS: Codes,
        gates_UT3H: Floats,
        attention_UCT: Floats,
        weights: Floats,
        interest_UCH: Floats,
    ) -> None:
        u, first = cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.y
        c = min(first + cuda.threadIdx.y, ads_UCS.shape[1] - 1)  # surplus threads duplicate the last candidate
        steps = history_UTS.shape[1] if ads_UCS[u, first, 0] != PADDING else 0
        while steps and history_UTS[u, steps - 1, 0] == PADDING:
            steps -= 1
        state = run_recurrence(gates_UT3H[u][:steps], attention_UCT[u, c], weights, None) if steps else float32(0)
        interest_UCH[u, c, cuda.threadIdx.x] = state

    return run_augru


def launch_serving_kernel(stream: Any, top_steps: int, *arrays: Any) -> None:
    """Enqueue the kernel on device `arrays`. The last one receives the final states."""
    users, candidates, hidden = arrays[-1].shape
    build_serving_kernel(hidden, top_steps)[
        (ceil(candidates / get_block_shape(hidden)[1]), users), get_block_shape(hidden), stream
    ](*arrays)
