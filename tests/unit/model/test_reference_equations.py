"""Each formula of the papers, against a small numpy computation that shares no code with the networks."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from dien_model.config import Config
from dien_model.evaluation.metrics import compute_gauc, compute_metrics, compute_rela_impr
from dien_model.features.fields import Field
from dien_model.network.interests import INTERESTS
from dien_model.network.layers import Dice, FieldEmbedding, Head, HistoryMatchCounts
from dien_model.training.losses import compute_auxiliary_loss
from dien_model.training.optimiser import Optimiser
from tests.support.reference_cell import HIDDEN, ITEM, compute_gates, randomise_weights, sigmoid


def run_gru(w, name, inputs):
    states = [np.zeros(HIDDEN)]
    for x in inputs:
        u, c = compute_gates(w, name, x, states[-1])
        states.append((1 - u) * states[-1] + u * c)
    return np.array(states[1:])


def compute_interest(kind, w, e, q):
    if kind in ("sum", "mean"):
        return e.sum(0) / (len(e) if kind == "mean" else 1)
    if kind == "bi-interaction":
        return sum((e[i] * e[j] for i in range(len(e)) for j in range(i)), np.zeros(ITEM))
    if kind == "din":
        total = 0
        for e_t in e:
            x = w["attention.first.weight"] @ np.concatenate([e_t, q, e_t - q, e_t * q]) + w["attention.first.bias"]
            x = np.where(x > 0, x, w["attention.activation.weight"] * x)
            total += (w["attention.last.weight"] @ x + w["attention.last.bias"]) * e_t
        return total
    h = run_gru(w, "extractor", e)
    h = run_gru(w, "evolution", h) if kind == "gru-attention" else h
    a = np.exp(h @ w["attention.bilinear.weight"].T @ q)
    a /= a.sum()
    if kind == "gru-attention":
        return a @ h
    if kind == "aigru":
        return run_gru(w, "evolution", a[:, None] * h)[-1]
    s = np.zeros(HIDDEN)
    for a_t, h_t in zip(a, h, strict=True):
        u, c = compute_gates(w, "evolution", h_t, s)
        mix = a_t if kind == "agru" else a_t * u
        s = (1 - mix) * s + mix * c
    return s


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "plain"])
@pytest.mark.parametrize("kind", INTERESTS)
def test_interest_module_matches_formula_and_ignores_padding(kind, dtype):
    module = INTERESTS[kind](ITEM, HIDDEN).to(dtype)
    weights, lengths = randomise_weights(module), [4, 0, 1, 7]
    behaviours, ads = torch.randn(4, 7, ITEM, dtype=dtype), torch.randn(4, 3, ITEM, dtype=dtype)
    valid_mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    actual = module(module.extract(behaviours, valid_mask), valid_mask, ads).expand(-1, 3, -1).detach().numpy()
    for u, length in enumerate(lengths):
        for c in range(3):
            expected = (
                compute_interest(kind, weights, behaviours[u, :length].numpy(), ads[u, c].numpy()) if length else 0
            )
            np.testing.assert_allclose(actual[u, c], expected, atol=2e-5)


def test_dice_uses_batch_statistics_in_training_and_running_statistics_in_eval():
    dice = Dice(3)
    alpha, x = randomise_weights(dice)["alpha"], torch.randn(50, 3) * 2 + 1

    def compute_expected(x, mean, variance):
        p = sigmoid((x - mean) / np.sqrt(variance + 1e-5))
        return p * x + (1 - p) * alpha * x

    values = x.numpy()
    np.testing.assert_allclose(dice(x).detach(), compute_expected(values, values.mean(0), values.var(0)), atol=1e-5)
    running = dice.norm.running_mean.numpy(), dice.norm.running_var.numpy()
    np.testing.assert_allclose(dice.eval()(x[:1]).detach(), compute_expected(values[:1], *running), atol=1e-5)


def test_head_equals_mlp_on_concatenated_inputs():
    head = Head(2, 3, Config(head_sizes=(4,), activation="prelu"))
    w, user, joint = randomise_weights(head), torch.randn(1, 1, 2), torch.randn(1, 1, 3)
    x = np.hstack([w["user.weight"], w["joint.weight"]]) @ np.append(user, joint) + w["user.bias"]
    expected = w["rest.1.weight"] @ np.where(x > 0, x, w["rest.0.weight"] * x) + w["rest.1.bias"]
    assert head(head.user(user), joint).item() == pytest.approx(expected.item(), abs=1e-5)


def test_auxiliary_losses_match_formulas():
    torch.manual_seed(0)
    h, true, negatives = torch.randn(1, 4), torch.randn(1, 4), torch.randn(3, 4)
    score, scores = (h @ true.T).item(), (h @ negatives.T).numpy()[0]
    binary = -np.log(sigmoid(score)) - np.log(1 - sigmoid(scores)).mean()
    softmax = -np.log(np.exp(score) / (np.exp(score) + np.exp(scores).sum()))
    assert compute_auxiliary_loss("binary", h, true, negatives, torch.zeros(1, 3)).item() == pytest.approx(
        binary, abs=1e-5
    )
    assert compute_auxiliary_loss("softmax", h, true, negatives, torch.zeros(1, 3)).item() == pytest.approx(
        softmax, abs=1e-5
    )


FIELDS = [Field(name="id", group="item", unknown=1), Field(name="tags", group="item", unknown=4, width=3)]


def test_field_embedding_averages_values_and_maps_oov_to_unknown_row():
    table = torch.nn.Embedding(8, 2, padding_idx=0)
    actual = FieldEmbedding(FIELDS, 0.5).eval()(table, torch.tensor([-99, 5, -7, 0], dtype=torch.int32))
    rows = table.weight.detach().numpy()
    np.testing.assert_allclose(actual.detach(), [rows[1], (rows[5] + rows[4]) / 2], atol=1e-6)


def test_numeric_field_embedding_interpolates_between_knots():
    field = Field(name="price", group="item", unknown=1, edges=[0, 1, 5], interpolated=True, width=2)
    table = torch.nn.Embedding(field.end, 2)
    codes = torch.tensor([field.encode(text) for text in ("-3", "0.25", "1", "4", "9", None)], dtype=torch.int32)
    _, unknown, low, middle, high = table.weight.detach()
    expected = [low, low.lerp(middle, 0.25), middle, middle.lerp(high, 0.75), high, unknown]
    torch.testing.assert_close(FieldEmbedding([field], 0).eval()(table, codes)[:, 0], torch.stack(expected))
    torch.testing.assert_close(FieldEmbedding([field], 1).train()(table, codes)[:, 0], unknown.expand(6, -1))


def test_match_counts_ignore_missing_values():
    repeats = HistoryMatchCounts(FIELDS)
    torch.nn.init.zeros_(repeats.recency.weight)
    history = torch.tensor([[[2, 4, 0, 0], [-9, 5, 0, 0], [2, 5, 6, 0], [0, 0, 0, 0]]])
    ads = torch.tensor([[[2, 4, 0, 0], [-9, 5, 0, 0], [-8, 7, 0, 0]]])
    counts = repeats(repeats.find_matches(history, ads), torch.ones(1, 4, 3).int())[
        0, :, :: HistoryMatchCounts.CURVE_COUNT
    ].expm1()
    np.testing.assert_allclose(counts.detach(), [[2, 0], [1, 2], [0, 0]], atol=1e-6)


def test_optimiser_applies_adamw_and_mini_batch_aware_penalty_to_batch_rows_only():
    network = torch.nn.ModuleDict({"table": torch.nn.Embedding(4, 2, sparse=True), "dense": torch.nn.Linear(2, 1)})
    config, uses = Config(mini_batch_aware=3, learning_rate=0.1), np.array([1.0, 2, 5, 1])
    expected = randomise_weights(network)["table.weight"]
    optimiser, mean, square = Optimiser(network, torch.tensor(uses).float(), config), 0, 0
    for step in (1, 2, 3):
        network.table(torch.tensor([1, 2, 2])).sum().backward()
        network.dense.bias.sum().backward()
        optimiser.step(1, 0.5)
        gradient = np.array([[1], [2]]) + 3 / uses[1:3, None] * expected[1:3]
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        move = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        rate = 0.05 * config.table_rate
        expected[1:3] -= rate * (0.1 * expected[1:3] + move)
    np.testing.assert_allclose(network.table.weight.detach(), expected, atol=1e-5)
    assert optimiser.updated_mask_N.tolist() == [False, True, True, False]


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    user, ctr = rng.integers(60, size=400), rng.integers(1, 10, size=400) / 10  # with many ties
    label = rng.random(400) < ctr
    mixed = [at for at in (user == each for each in range(60)) if 0 < label[at].sum() < at.sum()]
    by_user = np.average([roc_auc_score(label[at], ctr[at]) for at in mixed], weights=[at.sum() for at in mixed])
    actual = compute_metrics(label, ctr, user)
    assert actual["auc"] == pytest.approx(roc_auc_score(label, ctr))
    assert actual["gauc"] == pytest.approx(by_user)
    assert actual["log_loss"] == pytest.approx(log_loss(label, ctr))
    assert actual["predicted_over_observed"] == pytest.approx(ctr.sum() / label.sum())


def test_metrics_match_known_values():
    assert compute_rela_impr(0.8, 0.7) == pytest.approx(0.5)
    assert compute_gauc(np.array([True, False]), np.array([0.1, 0.2]), np.array([0, 1])) is None
    assert compute_metrics(np.zeros(20, bool), np.full(20, 0.25), np.zeros(20, int))["calibration_error"] == 0.25
