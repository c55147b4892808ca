"""AdamW that updates only the embedding rows in a batch, so that a step's cost is independent of the table's size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from dien_model.config import Config

BETAS = (0.9, 0.999)


class Optimiser(nn.Module):
    """A module, so that its moments are saved and loaded with the network's weights."""

    steps: Tensor
    updated_mask_N: Tensor

    def __init__(self, network: nn.Module, uses_N: Tensor, config: Config) -> None:
        """`uses_N` counts each embedding row's occurrences in the training data."""
        super().__init__()
        self.config = config
        self.frozen_mask_N: Tensor | None = None  # of the embedding rows that keep their values
        self.weights = list(network.parameters())
        device = self.weights[0].device
        self.penalty_N1 = (config.mini_batch_aware / uses_N.clamp(min=1))[:, None].to(device)
        self.means, self.squares = (nn.ParameterList(map(torch.zeros_like, self.weights)) for _ in range(2))
        self._states = list(zip(self.weights, self.means, self.squares, strict=True))
        self._scratch_N = torch.empty(len(uses_N), dtype=torch.long, device=device)
        self.register_buffer("steps", torch.zeros((), device=device))
        self.register_buffer("updated_mask_N", torch.zeros(len(uses_N), dtype=torch.bool, device=device))

    @torch.no_grad()
    def step(self, dense_factor: float, table_factor: float) -> None:
        """The factors scale the configured learning rates of the dense weights and of the embedding table."""
        config, dense = self.config, []
        for weight, mean, square in self._states:
            gradient, weight.grad = weight.grad, None
            if gradient is not None and gradient.is_sparse:
                rows, gradient = self._sum_by_row(gradient)
                parts = [state.index_select(0, rows) for state in (weight, mean, square)]
                # Mini-batch aware regularisation: an L2 penalty on the batch's rows, divided by their usage counts.
                gradient.addcmul_(self.penalty_N1.index_select(0, rows), parts[0])
                self._update([(gradient, *parts)], table_factor * config.learning_rate * config.table_rate)
                if self.frozen_mask_N is not None:
                    parts[0] = torch.where(self.frozen_mask_N[rows, None], weight[rows], parts[0])
                for state, part in zip((weight, mean, square), parts, strict=True):
                    state.index_copy_(0, rows, part)
                self.updated_mask_N.index_fill_(0, rows, True)
            elif gradient is not None:
                dense.append((gradient.contiguous(), weight, mean, square))
        self._update(dense, dense_factor * config.learning_rate)
        self.steps += 1

    def _update(self, parts: Sequence[tuple[Tensor, ...]], learning_rate: float) -> None:
        gradients, weights, means, squares = map(list, zip(*parts, strict=True))
        adamw(
            weights, gradients, means, squares, [], list(self.steps.repeat(len(parts))),
            fused=True, amsgrad=False, maximize=False, eps=1e-8,
            beta1=BETAS[0], beta2=BETAS[1], lr=learning_rate, weight_decay=self.config.weight_decay,
        )  # fmt: skip

    def _sum_by_row(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sparse gradient's rows and each one's sum, without a sort.

        On a GPU, removing duplicates would synchronise with the host. They stay, and get identical updates.
        """
        rows, values = gradient._indices()[0], gradient._values()
        index_M = torch.arange(len(rows), device=rows.device)
        representative_M = self._scratch_N.scatter_(0, rows, index_M).index_select(0, rows)
        sums = torch.zeros_like(values).index_add_(0, representative_M, values)
        selected = (representative_M == index_M).nonzero()[:, 0] if rows.is_cpu else representative_M
        return rows.index_select(0, selected), sums.index_select(0, selected)
