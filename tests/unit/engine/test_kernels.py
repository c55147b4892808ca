"""The fused kernels against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dien_engine.kernels import cpu_serving, cpu_weights
from dien_model.config import Config
from dien_model.features.samples import make_synthetic_queries
from dien_model.network.model import CtrModel
from dien_model.network.recurrence import fused_augru
from harness.variants import build_synthetic_encoder
from tests.support.recurrence import check_training_kernel

lengths = st.lists(st.integers(0, 40), min_size=1, max_size=3)
sizes = st.sampled_from([1, 5, 36, 48, 50])
configs = st.builds(
    Config,
    model=st.sampled_from(["dien", "agru"]),
    embedding_size=st.sampled_from([3, 20, 32]),
    hidden_size=sizes,
    top_steps=st.sampled_from([0, 1, 8]),
    head_sizes=st.sampled_from([(200, 80), (1, 7), (33,)]),
    conversion_head_sizes=st.sampled_from([(40,), (300, 3)]),
    activation=st.sampled_from(["dice", "prelu"]),
)
encoders = st.builds(
    build_synthetic_encoder,
    item_widths=st.sampled_from([(1,), (1, 1), (1, 3, 1, 2)]),
    action=st.booleans(),
    profile_widths=st.sampled_from([(), (2, 1)]),
    counts=st.sampled_from([0, 1, 19]),
    numeric=st.booleans(),
    conversions=st.booleans(),
)


def build_random_network(encoder, config):
    """Perturb every weight to a realistic magnitude, so that no default value such as 0 or 1 masks a bug."""
    torch.manual_seed(0)
    network = CtrModel(encoder.schema, config).eval().requires_grad_(False)
    for name, values in network.state_dict().items():
        if values.is_floating_point():
            scale = 0.3 if values.ndim == 1 or name.split(".")[0] in ("table", "gaps", "ages") else 0.05
            values += (torch.rand_like(values) if name.endswith("running_var") else torch.randn_like(values)) * scale
    return network


def check_serving_kernel(network, encoder, config, inputs):
    state = {name: values.numpy() for name, values in network.state_dict().items()}
    weights = cpu_weights.pack_weights(state, encoder.schema, config)
    ctr, attention = (cpu_serving.run_model(weights, inputs, explain) for explain in (False, True))
    valid_mask, captured = inputs.ads[..., :1] != 0, []
    network.interest.attention.register_forward_hook(lambda *call: captured.append(call[-1].numpy()))
    np.testing.assert_allclose(ctr, np.atleast_3d(network.double().predict(inputs)) * valid_mask, atol=3e-6)
    np.testing.assert_allclose(attention, captured[0] * valid_mask, atol=3e-6)


@given(encoders, configs, st.lists(st.tuples(st.integers(0, 40), st.integers(1, 70)), min_size=1, max_size=3))
def test_serving_kernel_equals_network(encoder, config, shapes):
    inputs = encoder.batch([make_synthetic_queries(encoder, [steps], ads)[0] for steps, ads in shapes])
    if encoder.schema.fields[1].width == 3:  # pad some slots of the multi-valued field
        inputs.ads[:, ::3, 3] = inputs.history[:, ::2, 2:4] = 0
    check_serving_kernel(build_random_network(encoder, config), encoder, config, inputs)


@pytest.mark.parametrize("top_steps", [0, 3])
@pytest.mark.parametrize("extreme", ["ties", "saturated gates", "one step takes all attention"])
def test_serving_kernel_equals_network_at_extreme_values(extreme, top_steps):
    encoder, config = build_synthetic_encoder(), Config(top_steps=top_steps)
    network = build_random_network(encoder, config)
    if extreme == "saturated gates":
        network.interest.extractor.inputs.bias *= 1e4
        network.interest.evolution.inputs.bias *= 1e4
    else:
        network.interest.attention.bilinear.weight *= 0
        network.interest.attention.bonus_F[:] = 1 if extreme == "ties" else 256
    check_serving_kernel(network, encoder, config, encoder.batch(make_synthetic_queries(encoder, [30, 4, 3], 40)))


def test_serving_kernel_rejects_out_of_range_embedding_index():
    encoder, config = build_synthetic_encoder(), Config()
    inputs = encoder.batch(make_synthetic_queries(encoder, [2], 2))
    inputs.ads[0, 1, 0] = encoder.schema.table_rows
    with pytest.raises(IndexError, match="out of range for the embedding table"):
        check_serving_kernel(build_random_network(encoder, config), encoder, config, inputs)


@given(lengths, st.integers(1, 4), sizes, st.booleans())
def test_training_kernel_equals_reference_cell_and_gradients(lengths, candidates, hidden, all_states):
    check_training_kernel(fused_augru, lengths, candidates, hidden, all_states)
