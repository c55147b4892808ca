"""The AUGRU over each ad's most attended steps, against a numpy computation that shares no code with the network."""

import numpy as np
import pytest
import torch

from dien_model.network.interests import INTERESTS
from tests.support.reference_cell import HIDDEN, ITEM, compute_gates, randomise_weights

FIELDS, LENGTHS = 2, [9, 0, 1, 3, 4]


def compute_interest(kind, w, h, q, same, k):
    a = np.exp(h @ w["attention.bilinear.weight"].T @ q + w["attention.bonus_F"] @ same)
    a /= a.sum()
    threshold = sorted(a)[-k - 1] if len(a) > k > 0 else 0
    p = np.maximum(a - threshold, 0)
    s = np.zeros(HIDDEN)
    for a_t, h_t in zip(p / (p.sum() + threshold), h, strict=True):
        u, c = compute_gates(w, "evolution", h_t, s)
        s += a_t * (1 if kind == "agru" else u) * (c - s)
    return s


def build_case(kind, k, tied=False):
    module = INTERESTS[kind](ITEM, HIDDEN, FIELDS, k)
    weights, states = randomise_weights(module), torch.randn(len(LENGTHS), 9, HIDDEN)
    valid_mask, matches = (
        torch.arange(9) < torch.tensor(LENGTHS)[:, None],
        torch.rand(FIELDS, len(LENGTHS), 9, 3).round(),
    )
    if tied:
        states, matches = states[:, torch.arange(9) % 2], matches[:, :, torch.arange(9) % 2]
    return module, weights, (states.requires_grad_(), valid_mask, torch.randn(len(LENGTHS), 3, ITEM), matches)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("k", [0, 1, 3, 8, 20])
@pytest.mark.parametrize("kind", ["dien", "agru"])
def test_top_k_interest_matches_formula(kind, k, tied):
    module, weights, inputs = build_case(kind, k, tied)
    actual, (states, _, ads, matches) = module(*inputs).detach(), (each.detach().numpy() for each in inputs)
    for u, length in enumerate(LENGTHS):
        for c in range(3):
            arguments = states[u, :length], ads[u, c], matches[:, u, :length, c]
            np.testing.assert_allclose(
                actual[u, c], compute_interest(kind, weights, *arguments, k) if length else 0, atol=2e-5
            )


def test_top_k_gather_has_same_gradient_as_dense_augru():
    module, _, inputs = build_case("dien", 3)
    leaves = [inputs[0], *module.attention.parameters(), *module.evolution.parameters()]
    dense = module.evolution(module.compute_gates(inputs[0]), module.sparsify_attention(module.attention(*inputs)))
    actual, expected = (torch.autograd.grad(each.square().sum(), leaves) for each in (module(*inputs), dense))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert all(gradient.any() for gradient in actual)
