"""Weight packing for the CPU kernel. Normalisation, calibration and the base-2 scale are folded into the weights."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from dien_core.arrays import Floats, Ints
from dien_engine.kernels import cpu_augru
from dien_engine.kernels.cpu_head import BIAS, LEAK, SHIFT, SLOPE, HeadWeights
from dien_engine.kernels.cpu_linear import INTERPOLATED, ROW_COUNT, UNITS, VECTOR_TILE
from dien_engine.kernels.cpu_serving import Layout, Weights
from dien_engine.kernels.cpu_user import CURVE_COUNT, UserWeights
from dien_model.config import Config
from dien_model.features.fields import Field, get_slot_ranges
from dien_model.features.schema import Schema
from dien_model.kernels.simd import REGISTER_LANES
from dien_model.kernels.simd_math import LOG2_E

State = Mapping[str, Floats]  # the state dict of a `CtrModel`

_HEADS = "head", "conversion_head"
_DICE_EPSILON = 1e-5
_PRELU_SLOPE = 1e9  # with this sigmoid slope, Dice is equivalent to PReLU


def _pad_and_align(values: Floats, *multiples: int) -> Floats:
    """Return a cache-line-aligned float32 copy of `values`, with each axis zero-padded to its `multiples` entry."""
    values = np.pad(values, [(0, -size % multiple) for size, multiple in zip(values.shape, multiples, strict=True)])
    memory = np.empty(values.size + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    aligned[:] = values
    return aligned


def _pack_fields(fields: Sequence[Field]) -> Ints:
    ranges = zip(fields, get_slot_ranges(fields), strict=True)
    return np.array([(slots.start, f.width, f.unknown, f.end - f.unknown, f.interpolated) for f, slots in ranges])


def _stack_linear(state: State, name: str) -> Floats:
    return np.vstack([state[f"{name}.weight"].T, state[f"{name}.bias"]], dtype=float)


def _pack_user_weights(state: State, schema: Schema, second_gates_HG: Floats) -> UserWeights:
    item_size, hidden = state["interest.attention.bilinear.weight"].shape
    first_EG, query_KE = _stack_linear(state, "interest.extractor.inputs"), _stack_linear(state, "next_item_query")
    if schema.get_fields("action"):
        first_EG = np.insert(first_EG, item_size, state["action_shift.weight"].T @ first_EG[:item_size], axis=0)
    query_KE[hidden : hidden + item_size] += np.eye(item_size)  # residual connection from the mean embedding
    heads_KN = np.hstack([_stack_linear(state, f"{name}.user") for name in _HEADS[: 1 + schema.has_conversions]])
    mean, query, length, context, bias = np.split(heads_KN, [item_size, 2 * item_size, 2 * item_size + 1, -1])
    recurrence_HG = np.pad(state["interest.extractor.weight_H3H"].reshape(hidden, -1), [(0, 1), (0, 0)])
    matrices = first_EG, recurrence_HG, second_gates_HG, query_KE, np.vstack([mean, context, length, query, bias])
    return UserWeights(
        _pack_fields(schema.item_fields),
        _pack_fields(schema.user_context_fields),
        _pad_and_align(state["gaps.weight"], 1, REGISTER_LANES),
        _pad_and_align(state["ages.weight"], 1, REGISTER_LANES),
        np.exp(state["repeats.recency.weight"]),
        *(_pad_and_align(matrix, 1, VECTOR_TILE) for matrix in matrices),
    )


def _reorder_first_layer(joint_NK: Floats, layout: Layout) -> Floats:
    """Reorder the columns of `joint_NK` to match `layout`, folding each total dot product into its per-field terms."""
    fields = layout.end - layout.query_products
    widths = [layout.counts, layout.mean_products - layout.interest, layout.interest - layout.counts]
    ad, interest_and_matches, counts, products = np.split(joint_NK, np.cumsum(widths), axis=1)
    # Without an auxiliary loss, the head has no inputs for the query products.
    products = np.pad(products, [(0, 0), (0, 2 * (fields + 1) - products.shape[1])]).reshape(-1, 2, fields + 1)
    by_field = (products[..., :-1] + products[..., -1:]).reshape(-1, 2 * fields)
    return np.hstack([ad, counts, interest_and_matches, by_field])


def _fold_small_fields(first_NK: Floats, table_ND: Floats, fields: Sequence[Field]) -> tuple[Floats, Ints, Ints]:
    """Fold small embedding tables into `first_NK`. Return (weights, dense input indices, one-hot fields)."""
    size, fields_F5, dense_mask_K = table_ND.shape[1], _pack_fields(fields), np.ones(first_NK.shape[1], bool)
    small_F, one_hot = (fields_F5[:, ROW_COUNT] < size) & (fields_F5[:, INTERPOLATED] == 0), []
    for f in np.flatnonzero(small_F).tolist():
        columns = slice(f * size, (f + 1) * size)
        dense_mask_K[columns] = False
        one_hot.append(first_NK[:, columns] @ table_ND[fields[f].unknown : fields[f].end].T)
    return np.hstack([first_NK[:, dense_mask_K], *one_hot]), np.flatnonzero(dense_mask_K), fields_F5[small_F]


def _pack_head_weights(state: State, name: str, fields: Sequence[Field], config: Config, layout: Layout) -> HeadWeights:
    first_NK, dense_indices_K, small_fields_F5 = _fold_small_fields(
        _reorder_first_layer(state[f"{name}.joint.weight"], layout), state["table.weight"], fields
    )
    sizes_L = np.array([first_NK.shape[1], *config.head_sizes, 1])
    weights_LNK = np.zeros((len(sizes_L) - 1, sizes_L[1:].max(), sizes_L.max()))
    units_L4N = np.zeros((len(weights_LNK), 4, weights_LNK.shape[1]))
    weights_LNK[0, : sizes_L[1], : sizes_L[0]] = first_NK
    for n, size in enumerate(config.head_sizes):
        activation, linear, units_4N = f"{name}.rest.{2 * n}", f"{name}.rest.{2 * n + 1}", units_L4N[n, :, :size]
        if config.activation == "dice":
            units_4N[SLOPE] = -LOG2_E / np.sqrt(state[f"{activation}.norm.running_var"] + _DICE_EPSILON)
            units_4N[SHIFT] = -state[f"{activation}.norm.running_mean"] * units_4N[SLOPE]
            units_4N[LEAK] = state[f"{activation}.alpha"]
        else:
            units_4N[SLOPE], units_4N[LEAK] = -_PRELU_SLOPE, state[f"{activation}.weight"]
        weights_LNK[n + 1, : sizes_L[n + 2], :size] = state[f"{linear}.weight"]
        units_L4N[n + 1, BIAS, : sizes_L[n + 2]] = state[f"{linear}.bias"]
    calibration = name.replace("head", "calibration")
    slope, shift = state[calibration]
    weights_LNK[-1] *= slope
    units_L4N[-1, BIAS], units_L4N[-1, LEAK] = units_L4N[-1, BIAS] * slope + shift, 1  # leak=1 is the identity
    slope, shift = map(float, state.get(f"{calibration}_without_counts", (1, 0)))
    layers = _pad_and_align(weights_LNK, 1, UNITS, 1), _pad_and_align(units_L4N, 1, 1, 1)
    return HeadWeights(*layers, sizes_L, dense_indices_K, small_fields_F5, (slope, shift))


def pack_weights(state: State, schema: Schema, config: Config) -> Weights:
    """Convert `state` to the kernel's layout, without copying the embedding table."""
    fields, hidden = schema.get_fields("item"), config.hidden_size
    widths = config.embedding_size * len(fields), schema.ad_slots - schema.item_slots, hidden, CURVE_COUNT * len(fields)
    layout = Layout(*accumulate([*widths, len(fields), len(fields)]))
    inputs_K3H = _stack_linear(state, "interest.evolution.inputs").reshape(-1, 3, hidden)
    if config.model == "agru":
        inputs_K3H[-1, cpu_augru.UPDATE] += 1e4
    augru, gates_HG = cpu_augru.pack_augru_weights(state["interest.evolution.weight_H3H"], inputs_K3H)
    table_ND = state["table.weight"].view(np.ndarray)
    table_ND.flags.writeable = False  # same Numba type as a memory-mapped table, which avoids a recompilation
    configs = [config, config.conversion_head][: 1 + schema.has_conversions]
    heads = [_pack_head_weights(state, name, fields, each, layout) for name, each in zip(_HEADS, configs, strict=False)]
    return Weights(
        table_ND,
        _pack_user_weights(state, schema, gates_HG),
        _pack_fields(fields),
        _pad_and_align(state["interest.attention.bilinear.weight"].T * LOG2_E, UNITS, 1),
        _pad_and_align(state["interest.attention.bonus_F"] * LOG2_E, 1),
        config.top_steps,
        augru,
        layout,
        (heads[0], heads[-1]),
        len(heads),
        _pad_and_align(state["calibration_weekdays"], 1),
    )
