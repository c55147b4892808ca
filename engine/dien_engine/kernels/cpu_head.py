"""MLP stage of the CPU kernel, equivalent to `dien_model.network.layers.Head`."""

from typing import NamedTuple

from dien_core.arrays import Codes, Floats, Ints
from dien_engine.kernels.cpu_linear import LANES, ROW_COUNT, SLOT, UNKNOWN, WIDTH, matmul
from dien_model.features.fields import PADDING
from dien_model.kernels.jit import jit_no_alloc
from dien_model.kernels.simd import fill, load, store
from dien_model.kernels.simd_math import scaled_sigmoid

BIAS, SLOPE, SHIFT, LEAK = range(4)


class HeadWeights(NamedTuple):
    """MLP layers padded to a common shape, so that one compiled kernel supports any `head_sizes`."""

    weights_LNK: Floats
    units_L4N: Floats  # an activation is x·(leak + (1 − leak) / (1 + 2**(slope·x + shift)))
    sizes_L: Ints  # each layer's input size, followed by the output size
    # A field with fewer values than dimensions enters the first layer one-hot, with its embeddings in the weights.
    dense_indices_K: Ints  # indices of the dense inputs, which precede the one-hot inputs
    small_fields_F5: Ints
    without_counts: tuple[float, float]  # additional logit (slope, intercept) for ads without live counts


@jit_no_alloc
def compute_field_products(preference_E: Floats, ads_EC: Floats, products_FC: Floats) -> None:
    """Store the dot product of `preference_E` with each ad's embedding, per field."""
    size = len(ads_EC) // len(products_FC)
    for f in range(len(products_FC)):
        total = fill(0, LANES)
        for e in range(f * size, (f + 1) * size):
            total += load(ads_EC, (e, 0), LANES) * preference_E[e]
        store(products_FC, (f, 0), total)


@jit_no_alloc
def _one_hot_small_fields(head: HeadWeights, ads_CS: Codes, inputs_KC: Floats) -> None:
    offset = len(head.dense_indices_K)
    for k in range(head.sizes_L[0]):
        store(inputs_KC, (k, 0), load(inputs_KC, (head.dense_indices_K[k], 0), LANES) if k < offset else fill(0, LANES))
    for f in range(len(head.small_fields_F5)):
        field_5 = head.small_fields_F5[f]
        for c in range(len(ads_CS)):
            codes_S, count = ads_CS[c, field_5[SLOT] : field_5[SLOT] + field_5[WIDTH]], 0
            for s in range(len(codes_S)):
                count += codes_S[s] != PADDING
            for s in range(len(codes_S)):
                value = min(max(codes_S[s] - field_5[UNKNOWN], 0), field_5[ROW_COUNT] - 1)
                inputs_KC[offset + value, c] += (codes_S[s] != PADDING) / count
        offset += field_5[ROW_COUNT]


@jit_no_alloc
def run_head(head: HeadWeights, user_N: Floats, ads_CS: Codes, values_2KC: Floats, logits_C: Floats) -> None:
    """Compute `logits_C` from the inputs in `values_2KC[0]`. The layers alternate between its two buffers."""
    _one_hot_small_fields(head, ads_CS, values_2KC[0])
    layer_count = len(head.weights_LNK)
    for n in range(layer_count):
        outputs_NC, units_4N = values_2KC[1 - n % 2, : head.sizes_L[n + 1]], head.units_L4N[n]
        matmul(head.weights_LNK[n], values_2KC[n % 2, : head.sizes_L[n]], outputs_NC)
        bias_N = units_4N[BIAS] if n else user_N
        for h in range(len(outputs_NC)):
            x, leak = load(outputs_NC, (h, 0), LANES) + bias_N[h], units_4N[LEAK, h]
            gate = scaled_sigmoid(x * units_4N[SLOPE, h] + units_4N[SHIFT, h])
            store(outputs_NC, (h, 0), x * (gate + leak - gate * leak))
    store(logits_C, (0,), load(values_2KC, (layer_count % 2, 0, 0), LANES))
