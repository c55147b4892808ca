"""The AUGRU and its gradient as two CUDA kernels for training. PyTorch reduces over the sequences."""

from typing import Any

import torch
from numba import cuda
from torch import Tensor

from dien_model.kernels.cuda_augru import (
    ACTIVATION_COUNT,
    CANDIDATE,
    RECURRENT,
    STATE,
    build_backward_kernel,
    build_forward_kernel,
    launch_kernel,
)


def _launch_on_tensors(build_kernel: Any, *tensors: Tensor) -> None:
    """Launch on the default stream, which PyTorch uses too."""
    with cuda.gpus[tensors[-1].device.index]:
        launch_kernel(
            build_kernel, 0, *(cuda.as_cuda_array(tensor.detach().contiguous(), sync=False) for tensor in tensors)
        )


class FusedAugru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates_UT3H: Tensor, attention_UCT: Tensor, weight_H3H: Tensor, output_steps: int) -> Tensor:
        saved_UCT5H = gates_UT3H.new_empty(*attention_UCT.shape, ACTIVATION_COUNT, len(weight_H3H))
        _launch_on_tensors(build_forward_kernel, attention_UCT, weight_H3H.flatten(), gates_UT3H, saved_UCT5H)
        ctx.save_for_backward(attention_UCT, weight_H3H, saved_UCT5H)
        return saved_UCT5H[:, :, -output_steps:, STATE].clone()

    @staticmethod
    def backward(ctx: Any, d_states_UCKH: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        attention_UCT, weight_H3H, saved_UCT5H = ctx.saved_tensors
        transposed, d_saved_UCT5H = weight_H3H.permute(2, 1, 0).flatten(), torch.empty_like(saved_UCT5H)
        _launch_on_tensors(build_backward_kernel, attention_UCT, transposed, d_states_UCKH, saved_UCT5H, d_saved_UCT5H)
        d_UT5H = d_saved_UCT5H.sum(1)
        d_gates_UT3H = torch.cat([d_UT5H[:, :, :RECURRENT], d_UT5H[:, :, CANDIDATE, None]], dim=2)
        d_weight_H3H = torch.einsum(
            "ucth,uctgk->hgk", saved_UCT5H[:, :, :-1, STATE], d_saved_UCT5H[:, :, 1:, :CANDIDATE]
        )
        return d_gates_UT3H, d_saved_UCT5H[:, :, :, STATE].sum(-1), d_weight_H3H, None
