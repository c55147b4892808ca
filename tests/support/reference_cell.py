"""The GRU cell in NumPy, as a reference that shares no code with the networks."""

import numpy as np
import torch

ITEM, HIDDEN = 6, 5


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def randomise_weights(module):
    """Randomise the weights of `module`, and return them by name."""
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return {name: weight.detach().numpy().astype(float) for name, weight in module.named_parameters()}


def compute_gates(w, name, x, s):
    """Return the update gate and the candidate state."""
    (w_u, w_r, w_c), (b_u, b_r, b_c) = np.split(w[f"{name}.inputs.weight"], 3), np.split(w[f"{name}.inputs.bias"], 3)
    u_u, u_r, u_c = (w[f"{name}.weight_H3H"][:, gate].T for gate in range(3))
    r = sigmoid(w_r @ x + u_r @ s + b_r)
    return sigmoid(w_u @ x + u_u @ s + b_u), np.tanh(w_c @ x + r * (u_c @ s) + b_c)
