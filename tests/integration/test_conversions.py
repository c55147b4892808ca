"""The conversion rate, from training to the service."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import dien_ctr
from dien_ctr.gate import GateCandidate, evaluate_gate
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.version import CHECKPOINT, MODEL, SCHEMA
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.features.samples import make_synthetic_queries
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.distributed import ProcessGroup
from dien_model.training.learner import Learner
from dien_model.training.losses import compute_conversion_losses
from dien_tables import ReadOptions
from harness.conversions import simulate_conversions
from harness.processes import NO_TIMEOUTS, ServiceProcess
from tests.support.versions import copy_version

LOG = simulate_conversions(40_000, mean_delay_hours=72)


@pytest.fixture(scope="module")
def registry(build_once):
    def train(directory):
        dien_ctr.train(**LOG.tables, context=["slot"], epochs=2, max_history=10, out=directory)
        return directory

    return build_once("conversions", train)


@pytest.fixture(scope="module")
def version(registry):
    return ModelRegistry(registry).open_live()


def prepare_log(version, impressions):
    """Return the log with `impressions` under a warm-started encoder, and under that of `version`."""
    sources, parent = Sources(**LOG.tables | {"impressions": impressions}), Checkpoint.load(version.path / CHECKPOINT)
    return prepare_datasets(sources, ReadOptions(), parent.config, parent.encoder, [parent.encoder])


def test_loss_is_the_likelihood_of_cvr_times_maturity():
    logits = torch.tensor([-2.0, 0.5, 1.0, 40.0, -40.0], requires_grad=True)
    converted, maturity = torch.tensor([True, False, False, False, False]), torch.tensor([1, 0.3, 1, 1, 1])
    losses = compute_conversion_losses(logits, converted, maturity)
    probability = logits[:3].sigmoid() * maturity[:3]
    torch.testing.assert_close(losses[:3], -probability.where(converted[:3], 1 - probability).log())
    assert torch.autograd.grad(losses.sum(), logits)[0][3:].tolist() == pytest.approx([1, 0])


def test_cvr_is_calibrated_at_the_end_of_a_log_with_three_day_delays(registry, tmp_path):
    model, impressions = dien_ctr.Model(registry), LOG.tables["impressions"]
    ctr = model.score(pairs=LOG.pairs, out=tmp_path / "scores.parquet", **LOG.tables)
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    np.testing.assert_allclose(ctr, scores.ctr, atol=1e-7)
    assert scores.cvr.mean() == pytest.approx(LOG.true_cvr.mean(), rel=0.1)
    assert np.corrcoef(scores.cvr, LOG.true_cvr)[0, 1] > 0.85
    assert impressions.converted[impressions.clicked].mean() < 0.85 * LOG.true_cvr.mean()
    without_counts = model.score(pairs=LOG.pairs, with_cvr=True, **LOG.tables | {"impressions": None})
    assert without_counts[:, 1].mean() == pytest.approx(LOG.true_cvr.mean(), rel=0.1)


def test_with_cvr_is_rejected_by_a_model_without_conversions(shop):
    with pytest.raises(dien_ctr.Error, match="`with_cvr` needs a model trained on"):
        dien_ctr.Model(shop / "models").score(pairs=LOG.pairs, events=shop / "events.csv", with_cvr=True)


def test_evaluate_allows_for_pending_conversions(registry):
    evaluation = dien_ctr.Model(registry).evaluate(**LOG.tables)
    ratio = evaluation.conversions["predicted_over_observed"]
    assert ratio.low < 1 < ratio.high and evaluation.conversions["auc"].low > 0.55
    assert "times the conversions" in evaluation.verdict[-1] and "Conversion rates" in evaluation.html()


def test_model_onnx_has_a_cvr_output(version):
    engine = Engine(version, "cpu")
    queries = make_synthetic_queries(engine.encoder, [3, 0], 4)
    evaluator = ReferenceEvaluator(onnx.load(version.path / MODEL))
    outputs = evaluator.run(["ctr", "cvr"], engine.encoder.batch(queries)._asdict())
    np.testing.assert_allclose(np.stack(outputs, axis=-1), engine.score(queries), atol=1e-5)


def test_http_scores_equal_offline_scores(registry, redis_server):
    pairs = LOG.pairs.drop_duplicates(["user_id", "item_id"]).query("user_id < 100")
    expected = dien_ctr.Model(registry).score(pairs=pairs, with_cvr=True, **LOG.tables)
    dien_ctr.load(redis_url=redis_server.url, **LOG.tables)
    with ServiceProcess(registry, redis_server.url, *NO_TIMEOUTS) as service:
        for row, (ctr, cvr) in zip(pairs.itertuples(), expected, strict=True):
            candidates = [{"ad_id": row.item_id, "cpa_bid": 10}]
            reply = service.rank(row.user_id, candidates, context={"slot": row.slot}, timestamp=row.timestamp)
            [score] = reply["scores"]
            assert reply["live_counts"] and [score["ctr"], score["cvr"]] == pytest.approx([ctr, cvr], abs=1e-5)
            assert score["value"] == pytest.approx(10 * ctr * cvr, rel=1e-3)


def test_warm_start_begins_at_the_parent_scores_and_can_add_or_drop_the_head(version):
    parent, impressions = Checkpoint.load(version.path / CHECKPOINT), LOG.tables["impressions"]

    def start_from(checkpoint, data):
        mask = np.ones(len(data.targets.time), bool)
        network = Learner(data, parent.config, ProcessGroup(torch.device("cpu")), mask, checkpoint).network
        return network, network.predict(data.build_inputs(rows, data.targets.item[rows, None]))

    data, parent_data = prepare_log(version, impressions)
    rows = np.argsort(data.targets.time)[-500:]  # these have live counts
    expected = parent.build_network().predict(parent_data.build_inputs(rows, data.targets.item[rows, None]))
    np.testing.assert_allclose(start_from(parent, data)[1], expected, atol=1e-4)
    click_data, _ = prepare_log(version, impressions.drop(columns=["converted", "conversion_timestamp"]))
    network, ctr = start_from(parent, click_data)
    click_parent = replace(parent, encoder=click_data.encoder, weights=network.state_dict())
    assert ctr.shape == (500, 1) and start_from(click_parent, data)[1].shape == (500, 1, 2)


@pytest.mark.parametrize(
    ("distort", "reason"),
    [
        (lambda cvr: cvr, None),
        (lambda cvr: cvr[::-1], "its conversion AUC"),
        (lambda cvr: cvr * 1.9, "times the observed ones"),
        (lambda cvr: cvr * 0.3, "has all its conversions"),
    ],
)
def test_gate_fails_worse_conversion_rates(version, distort, reason):
    _, data = prepare_log(version, LOG.tables["impressions"])
    new, live = GateCandidate(version, data), GateCandidate(version, data)
    new.predict_cvrs = lambda eval_set: distort(live.predict_cvrs(eval_set)).clip(max=1)
    result = evaluate_gate(new, live)
    assert (result.outcome == "failed" and reason in result.reason) if reason else result.outcome == "passed"


def test_gate_fails_version_without_conversions(version, tmp_path):
    _, data = prepare_log(version, LOG.tables["impressions"])
    new = copy_version(version, tmp_path / "new")
    (new.path / SCHEMA).write_text(json.dumps(json.loads((new.path / SCHEMA).read_text()) | {"has_conversions": False}))
    assert "`cpa_bid` would fail" in evaluate_gate(GateCandidate(new, data), GateCandidate(version, data)).reason
