"""Random inputs and a reference check for the AUGRU kernels, on a CPU, a GPU or the CUDA simulator."""

import torch

from dien_model.network.recurrence import augru_step, unroll


def make_recurrence_inputs(lengths, candidates, hidden, scale=1):
    torch.manual_seed(candidates)
    steps = max(1, *lengths)
    valid_mask = torch.arange(steps) < torch.tensor(lengths)[:, None]
    attention = (0.01 + 0.99 * torch.rand(len(lengths), candidates, steps)) * valid_mask[:, None]
    gates, weight = torch.randn(len(lengths), steps, 3, hidden) * scale, torch.randn(hidden, 3, hidden) / hidden**0.5
    return [gates, attention, weight], valid_mask


def check_training_kernel(kernel, lengths, candidates, hidden, all_states):
    inputs, valid_mask = make_recurrence_inputs(lengths, candidates, hidden)
    state_count = valid_mask.shape[1] if all_states else 1
    output_gradient = torch.randn(len(lengths), candidates, state_count, hidden)

    def run_with_gradients(recurrence, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        states = recurrence(leaves[0], leaves[1] * valid_mask[:, None], leaves[2])
        return states, *torch.autograd.grad((states * output_gradient).sum(), leaves)

    fused = run_with_gradients(lambda *arguments: kernel(*arguments, state_count), torch.float32)
    reference = run_with_gradients(
        lambda *arguments: torch.stack(unroll(augru_step, *arguments)[-state_count:], 2), torch.float64
    )
    for actual, expected in zip(fused, reference, strict=True):
        torch.testing.assert_close(actual.double(), expected, atol=5e-5, rtol=1e-4)
