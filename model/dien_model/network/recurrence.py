"""The recurrent cell, and the loops that run it.

A step's `gates` are its input's terms in the update gate, the reset gate and the candidate state. They do not
depend on the ad, so they are computed once for each user.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops import scan

from dien_core.limits import MAX_CUDA_HIDDEN_SIZE
from dien_model.kernels import cpu_training

Step = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

log = logging.getLogger(__name__)


def augru_step(state_UCH: Tensor, gates_UC3H: Tensor, attention_UC1: Tensor, weight_H3H: Tensor) -> Tensor:
    """s = (1 − a·u)·s + a·u·c. With a = 0 the state is unchanged, and a = 1 is a standard GRU."""
    update = torch.sigmoid(gates_UC3H[:, :, 0] + state_UCH @ weight_H3H[:, 0])
    reset = torch.sigmoid(gates_UC3H[:, :, 1] + state_UCH @ weight_H3H[:, 1])
    candidate = torch.tanh(gates_UC3H[:, :, 2] + reset * (state_UCH @ weight_H3H[:, 2]))
    return state_UCH + attention_UC1 * update * (candidate - state_UCH)


def unroll(step: Step, gates_UT3H: Tensor, attention_UCT: Tensor, weight_H3H: Tensor) -> list[Tensor]:
    """Return the state after each step. This is the reference for every fused kernel."""
    states = [gates_UT3H.new_zeros(*attention_UCT.shape[:2], len(weight_H3H))]
    for gates_U3H, attention_UC in zip(gates_UT3H.unbind(1), attention_UCT.unbind(2), strict=True):
        states.append(step(states[-1], gates_U3H[:, None], attention_UC[..., None], weight_H3H))
    return states[1:]


def compute_last_state(step: Step, gates_UT3H: Tensor, attention_UCT: Tensor, weight_H3H: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        return unroll(step, gates_UT3H, attention_UCT, weight_H3H)[-1]

    # A Python loop would freeze the number of steps in the export.
    def scan_step(state_UCH: Tensor, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, list[Tensor]]:
        return step(state_UCH, inputs[0][:, None], inputs[1][..., None], weight_H3H), []

    start_UCH = gates_UT3H.new_zeros(*attention_UCT.shape[:2], len(weight_H3H))
    state_UCH: Tensor = scan(scan_step, start_UCH, (gates_UT3H.transpose(0, 1), attention_UCT.permute(2, 0, 1)))[0]
    return state_UCH


def is_fusable(like_H: Tensor) -> bool:
    """Whether there is a training kernel for this device, precision and hidden size."""
    if like_H.dtype != torch.float32 or torch.compiler.is_exporting():
        return False
    return like_H.is_cpu or (
        like_H.shape[-1] <= MAX_CUDA_HIDDEN_SIZE and verify_kernels(like_H.shape[-1], like_H.device)
    )


def fused_augru(gates_UT3H: Tensor, attention_UCT: Tensor, weight_H3H: Tensor, state_count: int) -> Tensor:
    """Return the last `state_count` states, [U, C, state_count, H]."""
    function: Any = cpu_training.FusedAugru
    if gates_UT3H.is_cuda:
        from dien_model.kernels.cuda_training import FusedAugru as function
    states_UCKH: Tensor = function.apply(gates_UT3H, attention_UCT, weight_H3H, state_count)
    return states_UCKH


@cache
def verify_kernels(hidden: int, device: torch.device) -> bool:
    """Return whether the JIT-compiled CUDA kernels reproduce the reference states and gradients."""
    generator = torch.Generator().manual_seed(0)  # separate, so that a resumed run is reproducible
    shapes = (3, 4, 3, hidden), (3, 5, 4), (hidden, 3, hidden)
    leaves = [(torch.rand(shape, generator=generator) / shape[0]).to(device).requires_grad_() for shape in shapes]
    gates, attention, weight = leaves
    try:
        with torch.enable_grad():
            both = fused_augru(gates, attention, weight, 1)[:, :, 0], unroll(augru_step, gates, attention, weight)[-1]
            actual, expected = ((states, *torch.autograd.grad(states.sum(), leaves)) for states in both)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    except Exception as error:
        log.warning("Training continues without its CUDA kernels, which the `gpu` extra provides: %s", error)
        return False
    return True


class GruWeights(nn.Module):
    """The weights of a GRU."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(inputs, 3 * hidden)
        self.weight_H3H = nn.Parameter(torch.empty(hidden, 3, hidden).uniform_(-(hidden**-0.5), hidden**-0.5))

    def compute_gates(self, inputs_UTE: Tensor) -> Tensor:
        gates_UT3H: Tensor = self.inputs(inputs_UTE).unflatten(-1, (3, -1))
        return gates_UT3H


class Gru(GruWeights):
    def forward(self, inputs_UTE: Tensor, valid_mask_UT: Tensor) -> Tensor:
        """Return every state, [U, T, H]. States at padding are undefined."""
        if torch.compiler.is_exporting():
            return self._emit_onnx_gru(inputs_UTE)
        arguments = self.compute_gates(inputs_UTE), valid_mask_UT[:, None].to(inputs_UTE.dtype), self.weight_H3H
        if is_fusable(self.weight_H3H):
            return fused_augru(*arguments, state_count=valid_mask_UT.shape[1])[:, 0]
        return torch.cat(unroll(augru_step, *arguments), dim=1)

    def _emit_onnx_gru(self, inputs_UTE: Tensor) -> Tensor:
        """Emit the ONNX GRU operator. Its first gate is 1 − u, so that gate's weights are negated."""
        hidden = len(self.weight_H3H)
        sign = torch.tensor([-1.0, 1.0, 1.0]).repeat_interleave(hidden)
        weights = (
            (self.inputs.weight * sign[:, None])[None],
            (self.weight_H3H.flatten(1) * sign).T[None],
            torch.cat([self.inputs.bias * sign, torch.zeros(3 * hidden)])[None],
        )
        users, steps, _ = inputs_UTE.shape
        states_T1UH = torch.onnx.ops.symbolic(
            "GRU",
            (inputs_UTE.transpose(0, 1), *weights),
            {"hidden_size": hidden, "linear_before_reset": 1},
            dtype=inputs_UTE.dtype,
            shape=(steps, 1, users, hidden),
        )
        return states_T1UH.squeeze(1).transpose(0, 1)


class Augru(GruWeights):
    def forward(self, gates_UT3H: Tensor, attention_UCT: Tensor) -> Tensor:
        """Return the last state, [U, C, H]."""
        if is_fusable(gates_UT3H):
            return fused_augru(gates_UT3H, attention_UCT, self.weight_H3H, state_count=1)[:, :, 0]
        return compute_last_state(augru_step, gates_UT3H, attention_UCT, self.weight_H3H)
