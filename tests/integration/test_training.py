"""Training runs: reproducibility, resumption, parallelism and comparison."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dien_ctr
from dien_core.errors import UserError
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.version import CHECKPOINT
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.evaluation.eval_set import EvalSet
from dien_model.evaluation.metrics import compute_auc
from dien_model.features.encoder import Query
from dien_model.network.interests import INTERESTS
from dien_model.training import trainer
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.learner import Learner
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.processes import DIEN, ServiceProcess, find_free_port, run_cli, wait_until
from harness.simulate import START, read_csv, write_csv
from harness.training import CPU

QUICK = Config(epochs=1)


def write_event_subset(shop, directory, rows):
    lines = (shop / "events.csv").read_text().splitlines(keepends=True)
    (directory / "part.csv").write_text("".join([lines[0], *lines[1:][rows]]))
    return Sources(directory / "part.csv", shop / "items.csv")


@pytest.fixture(scope="module")
def small(shop, tmp_path_factory):
    return prepare_datasets(
        write_event_subset(shop, tmp_path_factory.mktemp("small"), slice(6000)), ReadOptions(), QUICK
    )[0]


@pytest.fixture(scope="module")
def tiny(shop, tmp_path_factory):
    sources = write_event_subset(shop, tmp_path_factory.mktemp("tiny"), slice(1500))
    return prepare_datasets(sources, ReadOptions(), QUICK)[0]


def has_equal_weights(one, other):
    return all(torch.equal(weight, other.weights[name]) for name, weight in one.weights.items())


@pytest.mark.parametrize("kind", INTERESTS)
def test_each_interest_module_beats_chance(small, kind):
    checkpoint = Trainer(small, Config(model=kind, epochs=1), CPU).run()
    assert checkpoint.summary.validation["auc"] > 0.65 and not checkpoint.summary.calibrated


def test_seed_determines_weights(tiny):
    first, again, other = (Trainer(tiny, Config(epochs=1, seed=seed), CPU).run() for seed in (1, 1, 2))
    assert has_equal_weights(first, again) and not has_equal_weights(first, other)


def test_search_stops_early_and_unknown_rows_are_trained(small):
    config = Config(model="mean", epochs=20, patience=1)
    checkpoint = Trainer(small, config, CPU).run()
    aucs = [epoch.auc for epoch in checkpoint.summary.epochs]
    assert len(aucs) < 20 and checkpoint.summary.validation["auc"] == aucs[-2]
    learner = Learner(small, config, CPU, np.ones(len(small.targets.time), bool))
    learner.run_epoch("", 1, 1)
    assert learner.optimiser.updated_mask_N[[field.unknown for field in small.encoder.schema.fields]].all()


@pytest.mark.parametrize(("epochs", "epochs_done"), [(3, 1), (3, 4), (2, 1)])
def test_interrupted_run_resumes_to_identical_weights(tiny, tmp_path, monkeypatch, epochs, epochs_done):
    config, epoch, calls = Config(epochs=epochs, patience=3), Learner.run_epoch, []

    def interrupt_once(*arguments):
        calls.append(arguments)
        if len(calls) == epochs_done + 1:
            raise KeyboardInterrupt
        return epoch(*arguments)

    uninterrupted = Trainer(tiny, config, CPU).run()
    monkeypatch.setattr(Learner, "run_epoch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        Trainer(tiny, config, CPU, tmp_path / CHECKPOINT).run()
    assert has_equal_weights(Trainer(tiny, config, CPU, tmp_path / CHECKPOINT).run(), uninterrupted)
    assert len(calls) == len({call[1] for call in calls}) + 1  # only the epoch that was interrupted runs twice


def test_train_resumes_after_kill_9(shop, tmp_path):
    sources = write_event_subset(shop, tmp_path, slice(6000))
    arguments = ["train", "--events", str(sources.events), "--epochs", "3", "--model", "mean", "--out", tmp_path / "m"]
    with subprocess.Popen([*DIEN, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "m" / CHECKPOINT).exists, 90)
        process.kill()
    assert ModelRegistry(tmp_path / "m").list_versions() == []
    log = run_cli(*arguments).stderr
    assert "Resuming" in log and "Epoch 1:" not in log
    assert ModelRegistry(tmp_path / "m").open_live().manifest.config.model == "mean"


def test_non_finite_loss_publishes_nothing(shop, tmp_path):
    with pytest.raises(dien_ctr.Error, match="not finite"):
        dien_ctr.train(
            events=write_event_subset(shop, tmp_path, slice(3000)).events, learning_rate=1e30, out=tmp_path / "m"
        )
    assert not (tmp_path / "m").exists()


def test_warm_start_keeps_embeddings_and_adds_new_ids(shop, tmp_path):
    parent = Checkpoint.load(ModelRegistry(shop / "models").open_live().path / CHECKPOINT)
    now = parent.summary.last_time // 1000
    events = [(f"u{n % 40}", ["basic tent", "brand new", "basic easel"][n % 3], now + n) for n in range(400)]
    sources = Sources(write_csv(tmp_path / "new.csv", "user_id,item_id,timestamp", events), shop / "items.csv")
    [data] = prepare_datasets(sources, ReadOptions(), QUICK, parent.encoder)
    later = Trainer(data, QUICK, CPU, parent=parent).run()

    def get_embedding(checkpoint, item_id):
        return checkpoint.weights["table.weight"][checkpoint.encoder.items([item_id])[0, 0]]

    assert later.encoder.items(["brand new"])[0, 0] > 0 > parent.encoder.items(["brand new"])[0, 0]
    assert torch.equal(get_embedding(later, "deluxe helmet"), get_embedding(parent, "deluxe helmet"))
    assert not torch.equal(get_embedding(later, "basic tent"), get_embedding(parent, "basic tent"))
    with pytest.raises(UserError, match="same model"):
        Trainer(data, Config(model="din"), CPU, parent=parent).run()


def test_two_processes_under_torchrun_publish_one_version(shop, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command = [*torchrun, "--master-port", str(find_free_port()), "-m", "dien_cli"]
    tables = ["--events", shop / "events.csv", "--items", shop / "items.csv"]
    log = run_cli("train", *tables, "--epochs", 1, "--out", tmp_path, command=command).stderr
    assert log.count("Epoch 1:") == 1 and len(ModelRegistry(tmp_path).list_versions()) == 1
    assert ModelRegistry(tmp_path).open_live().manifest.summary.validation["auc"] > 0.75


def test_forked_processes_train_reproducibly_and_exit(small, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "_MIN_STEPS_PER_PROCESS", 1)
    pids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    first, second = (Trainer(small, Config(epochs=2), CPU).run(core_count=2) for _ in range(2))
    assert "Using 2 processes" in capsys.readouterr().err
    assert has_equal_weights(first, second) and first.summary.validation["auc"] > 0.65
    with pytest.raises(UserError, match="not finite"):
        Trainer(small, Config(epochs=2, learning_rate=1e30), CPU).run(core_count=2)
    assert len(pids) == 3 and not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_ctr_is_calibrated_with_and_without_down_sampling(ads, tmp_path):
    def build_sources(impressions):
        return Sources(*(ads.directory / f"{table}.csv" for table in ("events", "items", "users")), impressions)

    live = Checkpoint.load(ModelRegistry(ads.directory / "models").open_live().path / CHECKPOINT)
    config = live.config.model_copy(update={"keep_non_clicks": 0.2})
    sampled = Trainer(
        prepare_datasets(build_sources(ads.directory / "impressions.csv"), ReadOptions(), config)[0], config, CPU
    ).run()
    for name in ("impressions.csv", "later.csv"):  # the earlier impressions feed the counts, as they would live
        shutil.copy(ads.directory / name, tmp_path)
    _, later = prepare_datasets(build_sources(tmp_path), ReadOptions(), config, also=[live.encoder])
    eval_set = EvalSet.draw(later, later.targets.time > live.summary.last_time, 10**6)
    oracle = compute_auc(
        np.array([row["clicked"] == "1" for row in read_csv(ads.directory / "later.csv")]), ads.true_rates
    )
    for checkpoint in (live, sampled):
        ctr = eval_set.predict(later, checkpoint.build_network().predict)
        assert checkpoint.summary.calibrated
        assert ctr.mean() == pytest.approx(ads.true_rates.mean(), rel=0.1)  # fitted on about 700 clicks
        assert compute_auc(eval_set.label_UC.ravel(), ctr.ravel()) > oracle - 0.04


def test_events_without_item_id_train_and_serve(ads, tmp_path, redis_server):
    category = {row["item_id"]: row["category"] for row in read_csv(ads.directory / "items.csv")}
    rows = [(e["user_id"], e["timestamp"], category[e["item_id"]]) for e in read_csv(ads.directory / "events.csv")]
    events = write_csv(tmp_path / "events.csv", "user_id,timestamp,category", rows)
    tables = {"events": events, "items": ads.directory / "items.csv", "impressions": ads.directory / "impressions.csv"}
    settings = {"model": "mean", "event_fields": ["category"], "epochs": 1, "max_age_days": 14}
    version = dien_ctr.train(**tables, **settings, out=tmp_path / "models")
    with ServiceProcess(version.path, redis_server.url) as served:
        old = {"user_id": "u", "timestamp": START, "features": {"category": category["3"]}}
        recent = [old | {"timestamp": START + 20 * 86_400 + n} for n in range(3)]
        served.http.post("/v1/events", json={"events": [old, *recent]}).raise_for_status()
        browsed, fresh = (served.rank(user, ["3"], timestamp=START + 21 * 86_400) for user in ("u", "v"))
    assert browsed["history_length"] == 3
    assert browsed["scores"][0]["ctr"] > 1.5 * fresh["scores"][0]["ctr"]


def test_max_history_of_1000_trains_and_serves(tmp_path):
    events = [(f"u{user}", (n * (user + 1)) % 50, START + n * 60) for user in range(3) for n in range(1200)]
    events = write_csv(tmp_path / "events.csv", "user_id,item_id,timestamp", events)
    dien_ctr.train(events=events, max_history=1000, epochs=1, out=tmp_path / "m")
    engine = Engine(ModelRegistry(tmp_path / "m").open_live(), "cpu")
    items = engine.encoder.items([str(n % 50) for n in range(1000)])
    uninterrupted = Query(items, np.arange(1000) * 60_000, 60_000_000, [], items[:3])
    long, short = engine.score(
        [uninterrupted, uninterrupted._replace(history_TS=items[500:], times_T=uninterrupted.times_T[500:])]
    )
    assert np.abs(long - short).max() > 1e-5


def test_compare_reports_intervals_relaimpr_and_latency(shop, tmp_path):
    events = write_event_subset(shop, tmp_path, slice(5000)).events
    options = ["--models", "mean,mean:time_gaps=false", "--seeds", 2, "--epochs", 1, "--json", tmp_path / "c.json"]
    assert "mean:time_gaps=false" in run_cli("compare", "--events", events, *options).stdout
    base, other = json.loads((tmp_path / "c.json").read_text())
    assert base["rela_impr"] == 0 and other["aucs"] != base["aucs"] and base["serving_ms"] > 0
    assert other["rela_impr"] == pytest.approx((other["auc"] - 0.5) / (base["auc"] - 0.5) - 1)
    assert base["interval"] == pytest.approx(12.706 * abs(base["aucs"][0] - base["aucs"][1]) / 2, rel=1e-3)
