"""History selection in `score`, validation and training."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_core.limits import END_OF_TIME
from dien_model.config import Config
from dien_model.data.batches import Sampler
from dien_model.data.logs import Sources
from dien_model.data.negatives import NegativeSampler
from dien_model.data.prepare import prepare_datasets
from dien_model.data.split import compute_holdout_mask
from dien_model.network.model import CtrModel
from dien_model.training.forward import compute_batch_logits
from dien_model.training.learner import move_batch
from dien_model.training.losses import compute_batch_loss
from dien_tables import ReadOptions
from harness.simulate import START, write_csv

HOUR = 3600
HEADER = "user_id,item_id,timestamp"

rows = st.lists(
    st.tuples(st.sampled_from("uvw"), st.sampled_from(["a", "ab", "B", "é", "10", "9"]), st.integers(0, 12)),
    min_size=1,
    max_size=40,
)


def build_dataset(directory, events, impressions=None, **settings):
    def write_table(name, header, rows):
        return write_csv(directory / name, header, [(u, i, START + t * HOUR, *rest) for u, i, t, *rest in rows])

    impressions = impressions and write_table("shown.csv", f"{HEADER},clicked", impressions)
    sources = Sources(write_table("events.csv", HEADER, events), impressions=impressions)
    return prepare_datasets(sources, ReadOptions(), Config(min_count=1, **settings))[0]


def decode_ids(data, codes):
    return [data.encoder.item_ids[code - 2] for code in codes if code]


@settings(max_examples=8)
@given(rows, rows, st.integers(1, 8), st.sampled_from([None, 0.25]))
def test_history_is_latest_distinct_events_strictly_before_target(tmp_path, events, impressions, max_history, days):
    impressions = [("x", "a", 2, 0), *((*row, label) for row in [*impressions, *events[:1]] for label in (0, 1))]
    events = [*events, ("x", "a", 0), ("x", "a", 1)]  # so that they do not look dated by whole days
    data = build_dataset(tmp_path, events, impressions, max_history=max_history, max_age_days=days)
    user_ids = sorted({row[0] for row in events + impressions})
    targets = np.arange(len({row[:3] for row in impressions}))  # a click repeats its impression's row
    assert len(data.targets.time) == len(targets)
    for target, history in zip(targets, data.build_inputs(targets, data.targets.item[:, None]).history, strict=True):
        user, now = user_ids[data.targets.user[target]], (data.targets.time[target] // 1000 - START) // HOUR
        oldest = now - days * 24 if days else 0
        earlier = sorted({(t, item) for u, item, t in events if u == user and oldest <= t < now})
        assert decode_ids(data, history[:, 0]) == [item for _, item in earlier[-max_history:]]


@settings(max_examples=8)
@given(rows, st.sampled_from([3, 12, 100]), st.sampled_from([None, 0.25]))
def test_training_history_excludes_events_at_or_after_target(tmp_path, events, max_history, days):
    # Each item's name encodes its user and time.
    events = [(user, f"{user}{t:02}{item}", t) for user, item, t in [*events, ("x", "a", 0), ("x", "b", 1)]]
    data = build_dataset(tmp_path, [*events, ("", "a guest's", 0)], max_history=max_history, max_age_days=days)
    sampler, rng = Sampler(data, Config(max_history=max_history), END_OF_TIME), np.random.default_rng(0)
    plan, mask = sampler.plan_epoch(np.ones(len(data.targets.time), bool), rng)
    seen = []
    for batch in (sampler.build_batch(runs, mask, rng) for runs in plan):
        next_items = batch.auxiliary_items_KS[: len(batch.negative_log_weights_AK), 0]
        targets = decode_ids(data, [*batch.ads_NS[batch.ad_index_UC[:, 0], 0], *next_items])
        for target, first, length in zip(targets, batch.first_step_U, batch.length_U, strict=True):
            prefix = decode_ids(data, batch.history_MS[first : first + length, 0])
            oldest = int(target[1:3]) - days * 24 if days else 0
            earlier = sorted({i for u, i, t in events if u == target[0] and oldest <= t < int(target[1:3])})
            # A shared window may lack only a few of the oldest events.
            assert prefix == earlier[len(earlier) - len(prefix) :]
            assert min(len(earlier), max_history - max_history // 6) <= len(prefix) <= max_history
        seen += decode_ids(data, next_items)
    assert sorted(seen) == sorted({item for _, item, _ in events})


def build_impression_batch(directory, config):
    """Return a dataset with slates and with histories of 0 to 56 events, a network, and a batch of all targets."""
    rng = np.random.default_rng(0)
    events = [(f"u{u}", f"i{rng.integers(30)}", t) for u in range(12) for t in rng.integers(40, size=u * 5 + 1)]
    impressions = [(f"u{n % 12}", f"i{n % 31}", n % 5 * 11, n % 7 % 2) for n in range(100)]
    data = build_dataset(directory, events, impressions)
    network, sampler = CtrModel(data.encoder.schema, config).eval(), Sampler(data, config, END_OF_TIME)
    [runs], mask = sampler.plan_epoch(np.ones(100, bool), rng)
    return data, network, move_batch(sampler.build_batch(runs, mask, rng), torch.device("cpu"))


@pytest.mark.parametrize("settings", [{}, {"top_steps": 0}, {"top_steps": 5}, {"model": "din"}, {"model": "sum"}])
def test_training_forward_pass_matches_serving_scores(tmp_path, settings):
    data, network, batch = build_impression_batch(tmp_path, Config(without_counts=0, **settings))
    trained = torch.sigmoid(compute_batch_logits(network, batch)[0]).tolist()
    served = network.predict(data.build_inputs(np.arange(100), data.targets.item[:, None])).flatten().tolist()
    assert sorted(trained) == pytest.approx(sorted(served), abs=1e-6)


@pytest.mark.parametrize("top_steps", [1, 2, 8])
def test_fused_training_kernels_match_reference_gradients(tmp_path, top_steps):
    config = Config(top_steps=top_steps, unknown_rate=0)
    _, network, batch = build_impression_batch(tmp_path, config)

    def compute_gradients(network):
        compute_batch_loss(network.train(), batch, config).backward()
        gradients = {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}
        return {name: gradient.to_dense().double() for name, gradient in gradients.items()}

    expected = compute_gradients(deepcopy(network).double())  # double precision disables the fused kernels
    torch.testing.assert_close(compute_gradients(network), expected, atol=1e-6, rtol=1e-3)
    assert all(expected[name].any() for name in ("repeats.recency.weight", "interest.extractor.weight_H3H"))


@pytest.mark.parametrize("fraction", [0, 0.1])
def test_negatives_mix_popularity_and_uniform_sampling_within_period(tmp_path, fraction):
    early = [(f"u{n}", "hit" if n % 10 else f"niche{n % 30}", n) for n in range(1200)]
    late = [(f"u{n}", "new", 2000 + n) for n in range(1190)]
    data = build_dataset(tmp_path, early + late)
    negatives = NegativeSampler(data, END_OF_TIME, fraction)
    drawn = negatives.draw(np.array([START * 1000]), 20_000, np.random.default_rng(0))[0]
    names = decode_ids(data, data.items_NS[drawn, 0])
    share = fraction / len(data.items_NS)
    assert names.count("new") / len(names) == pytest.approx(share, rel=0.2)
    assert names.count("hit") / len(names) == pytest.approx((1 - fraction) * (0.9 + 1 / 4) / 2 + share, abs=0.015)


def test_holdout_mask_is_stable_when_log_grows(tmp_path):
    events = [(f"u{n % 50}", f"i{n}", n) for n in range(6000)]

    def get_holdout_ids(events):
        data = build_dataset(tmp_path, events)
        return set(decode_ids(data, data.items_NS[data.targets.item[compute_holdout_mask(data)], 0]))

    part = [event for event in events[:4000] if event[0] != "u0"]
    assert get_holdout_ids(part) == get_holdout_ids(events) & {item for _, item, _ in part}
    assert 30 < len(get_holdout_ids(part)) < 100
