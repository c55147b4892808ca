"""The promotion gate."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import dien_ctr
from dien_ctr.gate import GateCandidate, evaluate_gate
from dien_ctr.log_health import LastDay
from dien_engine.registry import ModelRegistry
from dien_engine.version import CATALOGUE, SCHEMA, Version
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.training.distributed import ProcessGroup
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.synthetic_ad_log import SyntheticAdLog

SETTINGS = {"model": "mean", "epochs": 1, "max_history": 10, "context": ["slot"]}
AD_LOG = SyntheticAdLog(days=14, daily=3000)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A version trained on the first nine days."""
    return Version.open(
        dien_ctr.train(**AD_LOG.build_tables(9), **SETTINGS, out=tmp_path_factory.mktemp("models")).path
    )


class TorchCandidate(GateCandidate):
    """Predicts with PyTorch, as an export takes longer than the training."""

    def __init__(self, checkpoint, data, template, directory):
        (directory / SCHEMA).write_text(checkpoint.encoder.schema.model_dump_json())
        np.save(directory / CATALOGUE, checkpoint.encoder.catalogue)
        manifest = template.manifest.model_copy(update={"config": checkpoint.config, "summary": checkpoint.summary})
        super().__init__(Version(directory, manifest), data)
        self.network = checkpoint.build_network()

    def predict(self, eval_set, counted=True):
        return eval_set.predict(self.data, self.network.predict, counted).ravel()


@pytest.fixture
def train_candidates(live, tmp_path):
    def train(tables, **settings):
        config = Config(**SETTINGS | settings)
        data, live_data = prepare_datasets(Sources(**tables), ReadOptions(), config, also=[live.load_encoder()])
        checkpoint = Trainer(data, config, ProcessGroup(torch.device("cpu"))).run()
        return TorchCandidate(checkpoint, data, live, tmp_path), GateCandidate(live, live_data)

    return train


def test_lost_clicks_stop_the_run_before_training_unless_promote_is_false(live, tmp_path, capsys):
    models = shutil.copytree(live.path.parent, tmp_path / "models")
    arguments = AD_LOG.build_tables(10, 0.2, during=[9]) | SETTINGS | {"out": models, "start": models}
    capsys.readouterr()
    with pytest.raises(dien_ctr.Error, match=r"as if clicks were lost.*four days.*promote=False"):
        dien_ctr.train(**arguments)
    assert "Epoch" not in capsys.readouterr().err and len(dien_ctr.versions(models)) == 1
    dien_ctr.train(**arguments, promote=False)
    first, second = dien_ctr.versions(models)
    assert (first.role, first.verdict.outcome, second.role, second.verdict.outcome) == ("live", "first", None, "failed")
    assert second.verdict.parent == second.verdict.compared_with == live.name
    figures = second.verdict.figures
    assert figures["click_rate"] / figures["usual_click_rate"] == pytest.approx(0.2, abs=0.06)
    dien_ctr.promote(second.version, models)
    assert ModelRegistry(models).open_live().name == second.version


def test_sustained_ctr_drop_passes_unless_events_show_lost_clicks(train_candidates):
    assert evaluate_gate(*train_candidates(AD_LOG.build_tables(13, 0.5, during=range(9, 13)))).outcome != "failed"
    result = evaluate_gate(*train_candidates(AD_LOG.build_tables(13, 0.5, during=range(9, 13), events_too=False)))
    assert result.outcome == "failed" and "so clicks were lost" in result.reason


def test_biased_version_fails_on_uncorrupted_log(train_candidates, live):
    new, live_candidate = train_candidates(AD_LOG.build_tables(11))

    def detect_with_bias(factor):
        return list(live_candidate.last_day.detect_bias(lambda *arguments: factor * new.predict(*arguments), {}))

    assert not detect_with_bias(1) and all(
        "times the live version's clicks" in detect_with_bias(factor)[0] for factor in (0.6, 1.7)
    )


def test_version_that_corrects_live_bias_passes(live):
    _, data = prepare_datasets(
        Sources(**AD_LOG.build_tables(10)), ReadOptions(), Config(**SETTINGS), also=[live.load_encoder()]
    )
    rate = AD_LOG.rates[AD_LOG.day == 9].mean()

    def predict_constant(ctr):
        return lambda eval_set, _: np.full(len(eval_set.target_U), ctr)

    last_day = LastDay.measure_rates(data, live.manifest, predict_constant(1.4 * rate))
    assert not [*last_day.detect_lost_rows(), *last_day.detect_bias(predict_constant(rate), {})]
    assert last_day.rate == pytest.approx(rate, rel=0.15)


def test_gate_passes_normal_run_and_fails_worse_auc_or_log_loss(train_candidates):
    new, live_candidate = train_candidates(AD_LOG.build_tables(12))
    verdict, scores = evaluate_gate(new, live_candidate), new.predict
    assert verdict.outcome == "passed" and verdict.figures["pairs"] > 1000

    new.predict = lambda *arguments: scores(*arguments)[::-1]
    assert "more than the margin" in evaluate_gate(new, live_candidate).reason
    new.predict = lambda *arguments: (
        (sharpened := scores(*arguments) ** 3) * scores(*arguments).mean() / sharpened.mean() % 1
    )
    assert (verdict := evaluate_gate(new, live_candidate)).outcome == "failed" and "log loss" in verdict.reason


def test_gate_fails_version_that_would_reject_requests(train_candidates):
    tables = AD_LOG.build_tables(10)
    verdict = evaluate_gate(*train_candidates(tables | {"items": None}, context=[], max_history=600))
    assert verdict.outcome == "failed"
    assert all(part in verdict.reason for part in ("context column 'slot'", "item column 'category'", "8,333 ads"))
    assert "bids would fail" in evaluate_gate(*train_candidates(tables | {"impressions": None}, context=[])).reason


def test_gate_fails_truncated_log_unless_live_end_is_an_outlier(train_candidates, live):
    new, live_candidate = train_candidates(AD_LOG.build_tables(4))
    reason = evaluate_gate(new, live_candidate).reason
    assert "ends 5 days before" in reason and "impressions and the live" in reason
    assert "impressions and the live" not in evaluate_gate(new, live_candidate, parent=live).reason
    outlier_summary = live.manifest.summary.model_copy(update={"last_time": 4 * 10**12})
    live_candidate.version = replace(live, manifest=live.manifest.model_copy(update={"summary": outlier_summary}))
    assert "days before" not in evaluate_gate(new, live_candidate).reason


def test_gate_fails_version_with_mismatched_vocabulary(live):
    renamed = {name: table.assign(item_id=table.item_id + 1000) for name, table in AD_LOG.build_tables(9).items()}
    [data] = prepare_datasets(Sources(**renamed), ReadOptions(), Config(**SETTINGS))
    assert evaluate_gate(GateCandidate(live, data), None).outcome == "failed"


def test_gate_is_undecided_on_small_log(shop, tmp_path):
    live = ModelRegistry(shop / "models").open_live()
    lines = (shop / "events.csv").read_text().splitlines(keepends=True)
    (tmp_path / "events.csv").write_text(
        "".join([lines[0], *sorted(lines[1:], key=lambda line: line.split(",")[2])[-300:]])
    )
    sources = Sources(tmp_path / "events.csv", shop / "items.csv")
    _, data = prepare_datasets(sources, ReadOptions(), Config(), also=[live.load_encoder()])
    verdict = evaluate_gate(GateCandidate(live, data), GateCandidate(live, data), parent=live)
    assert verdict.outcome == "undecided" and "no evidence" in verdict.reason


@pytest.mark.parametrize(
    ("auc", "clicks", "outcome", "reason"),
    [
        (0.31, 100, "failed", "worse than chance"),
        (0.501, 5000, "failed", "no better than chance"),
        (0.31, 12, "first", "too small to tell"),
        (0.53, 100, "first", "too small to tell"),
        (None, 0, "first", "too small to tell"),
        (0.515, 20_000, "first", "no live version"),
    ],
)
def test_first_version_must_not_be_shown_to_be_at_chance(live, capsys, auc, clicks, outcome, reason):
    _, data = prepare_datasets(
        Sources(**AD_LOG.build_tables(1)), ReadOptions(), Config(**SETTINGS), also=[live.load_encoder()]
    )
    validation = {"auc": auc, "clicks": clicks, "pairs": 10 * clicks}
    summary = live.manifest.summary.model_copy(update={"validation": validation})
    version = replace(live, manifest=live.manifest.model_copy(update={"summary": summary}))
    result = evaluate_gate(GateCandidate(version, data), None)
    assert result.outcome == outcome and reason in result.reason
    assert ("Warning: the log is too small" in capsys.readouterr().err) == (reason == "too small to tell")
