"""The model registry: canaries, rollbacks, pruning, and concurrent or killed training runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
import torch

import dien_ctr
from dien_core.errors import UserError
from dien_ctr import training
from dien_ctr.log_directory import drop_sparse_impressions, find_tables
from dien_engine.gate_result import VERDICT, GateResult
from dien_engine.registry import DEPLOYMENT_FILE, ModelRegistry
from dien_engine.version import MANIFEST
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.training.distributed import ProcessGroup
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.synthetic_ad_log import DAY_MS, SyntheticAdLog
from tests.support.cli import run_cli
from tests.support.versions import copy_version

NAMES = A, B, C, D, E = [f"2024010{day}-030000-0000" for day in range(1, 6)]


@pytest.fixture
def registry(shop, tmp_path):
    """A registry of five versions, of which the first is live."""
    for name in NAMES:
        copy_version(ModelRegistry(shop / "models").open_live(), tmp_path / "registry" / name)
    dien_ctr.promote(A, tmp_path / "registry")
    return tmp_path / "registry"


@pytest.fixture
def train_stub(shop, registry, monkeypatch):
    """`train`, with the fit and the export replaced by a copy of the shop's version."""
    names = (f"2025010{day}-030000-0000" for day in range(1, 10))

    class Trainer:
        def __init__(self, *arguments):
            self.run = arguments[3].touch

    monkeypatch.setattr(training, "Trainer", Trainer)
    monkeypatch.setattr(training, "prepare_datasets", lambda *_: [None, None])
    monkeypatch.setattr(training, "check_log_health", lambda *_: [])
    monkeypatch.setattr(training, "evaluate_gate", lambda *_: GateResult(outcome="passed", reason="it is a copy"))
    monkeypatch.setattr(
        training,
        "publish_version",
        lambda _, directory: copy_version(ModelRegistry(shop / "models").open_live(), directory / next(names)),
    )
    return lambda **options: dien_ctr.train(events="events.csv", out=registry, **options).version


def get_traffic_fractions(models):
    return {each.version: each.share for each in dien_ctr.versions(models) if each.role}


def test_canary_blocks_automatic_promotion(registry, train_stub):
    waiting = train_stub(promote=False)
    assert get_traffic_fractions(registry) == {A: 1} and waiting in ModelRegistry(registry).list_versions()
    canary = train_stub(canary=0.25)
    for options in ({}, {"canary": 0.5}):
        with pytest.raises(dien_ctr.Error, match=f"kept, but is not live: the canary {canary} is running"):
            train_stub(**options)
    assert get_traffic_fractions(registry) == {A: 0.75, canary: 0.25}
    dien_ctr.promote(canary, registry)
    assert {train_stub(): 1} == get_traffic_fractions(registry)


@pytest.mark.parametrize("roll_back", [dien_ctr.rollback, lambda models: dien_ctr.promote(A, models)])
def test_rollback_blocks_automatic_promotion(registry, train_stub, roll_back):
    train_stub()
    roll_back(registry)
    with pytest.raises(dien_ctr.Error, match=f"the rollback to {A} stands"):
        train_stub()
    assert get_traffic_fractions(registry) == {A: 1}
    dien_ctr.promote(A, registry)
    assert {train_stub(): 1} == get_traffic_fractions(registry)


def test_promotion_during_training_is_not_overwritten(registry, train_stub, monkeypatch):
    monkeypatch.setattr(training, "prepare_datasets", lambda *_: [dien_ctr.promote(B, registry), None])
    with pytest.raises(dien_ctr.Error, match="made live during this run"):
        train_stub()
    assert get_traffic_fractions(registry) == {B: 1}


def test_rollback_ends_canary_then_restores_previous_live_versions(registry):
    for name, canary in ((C, None), (D, None), (E, 0.1)):
        dien_ctr.promote(name, registry, canary=canary)
    assert [dien_ctr.rollback(registry) for _ in range(3)] == [D, C, A]
    with pytest.raises(dien_ctr.Error, match="no earlier live version"):
        dien_ctr.rollback(registry)


def test_prune_keeps_live_canary_and_rollback_target(registry):
    dien_ctr.promote(B, registry)
    assert dien_ctr.prune(registry, keep=2) == [C]
    dien_ctr.promote(D, registry, canary=0.1)
    assert dien_ctr.prune(registry, keep=1) == [A]
    assert sorted(path.name for path in registry.iterdir()) == [B, D, E, DEPLOYMENT_FILE]
    (registry / DEPLOYMENT_FILE).write_text("{")
    with pytest.raises(dien_ctr.Error, match="missing or damaged"):
        dien_ctr.prune(registry, keep=1)


def test_commands_accept_live_json_without_optional_fields(registry):
    for name in NAMES:  # format 1 versions have no verdict
        manifest = json.loads((registry / name / MANIFEST).read_text())
        del manifest["sha256"][VERDICT]
        (registry / name / MANIFEST).write_text(json.dumps(manifest))
        (registry / name / VERDICT).unlink()
    (registry / DEPLOYMENT_FILE).write_text(json.dumps({"format": 1, "live": C, "canary": E, "canary_share": 0.1}))
    listed = json.loads(run_cli("versions", "--model", registry, "--json").stdout)
    assert [(each["version"], each["role"]) for each in listed if each["role"]] == [(C, "live"), (E, "canary")]
    assert C in run_cli("rollback", "--model", registry).stdout
    assert "ends the rollback" in run_cli("versions", "--model", registry).stdout
    assert run_cli("prune", "--model", registry, "--keep", 2).stdout == f"Removed {A}\n"
    assert run_cli("--version").stdout.startswith("dien 0.")


def test_concurrent_training_is_rejected_before_reading_input(registry):
    with ModelRegistry(registry).lock_for_write(), pytest.raises(dien_ctr.Error, match="Another run is writing"):
        dien_ctr.train(events="no such file", out=registry)


KILLED_IN_EXPORT = """
import os, sys, dien_ctr, dien_export.publish
dien_export.publish.write_graphs = lambda *_: os.kill(os.getpid(), 9)
dien_ctr.train(logs=sys.argv[1], out=sys.argv[2], model="mean", epochs=1)
"""


def test_sigkill_during_export_resumes_and_removes_temp_files(tmp_path, capsys):
    tables, models = SyntheticAdLog(days=3, daily=3000).build_tables(3), tmp_path / "models"
    tables["events"].to_csv(tmp_path / "events.csv", index=False)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_EXPORT, tmp_path, models], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and list(models.glob(".*-version/*"))
    model = dien_ctr.train(logs=tmp_path, out=models, model="mean", epochs=1)
    log = capsys.readouterr().err
    assert "Resuming" in log and "Epoch" not in log and "Final fit" not in log
    assert sorted(os.listdir(models)) == [model.version, DEPLOYMENT_FILE]  # noqa: PTH208


def test_log_directory_uses_impressions_above_minimum_click_count(tmp_path):
    tables, no_sources = SyntheticAdLog(days=4, daily=3000).build_tables(4), Sources(None)

    def get_selected_inputs():
        sources, config = drop_sparse_impressions(
            find_tables(str(tmp_path), no_sources), Config(context=["slot"]), ReadOptions()
        )
        return sources.impressions is not None, config.context

    with pytest.raises(UserError, match="has no events"):
        get_selected_inputs()
    tables["events"].to_csv(tmp_path / "events.csv", index=False)
    assert get_selected_inputs() == (False, ())
    (tmp_path / "impressions").mkdir()
    assert get_selected_inputs() == (False, ())
    impressions = tables["impressions"]
    for n, part in enumerate([impressions[~impressions.clicked][:50], impressions[:3000], impressions]):
        part.to_parquet(tmp_path / "impressions" / f"{n}.parquet", index=False)
        assert get_selected_inputs() == ((True, ("slot",)) if part is impressions else (False, ()))


def test_train_and_load_skip_future_rows_and_ignore_outlier_end_time(tmp_path, redis_server, capsys):
    tables = SyntheticAdLog(days=4, daily=3000).build_tables(4)
    impressions = tables["impressions"].assign(referrer=1, model_version="v", ctr=0.1)
    end, year = impressions.timestamp.max(), 365 * DAY_MS
    tables["impressions"] = pd.concat([impressions, impressions[:2].assign(timestamp=[end + year, end + 50 * year])])
    for name, table in tables.items():
        table.to_parquet(tmp_path / f"{name}.parquet", index=False)
    train = partial(dien_ctr.train, out=tmp_path / "models", model="mean", epochs=1, context=["slot"])
    for command in (partial(dien_ctr.load, redis_url=redis_server.url), train):
        with pytest.raises(dien_ctr.Error, match=r"over a day in the future.*bad_rows"):
            command(logs=tmp_path, bad_rows=0)
        done, log = command(logs=tmp_path), capsys.readouterr().err
        assert log.count("Skipped 1 of 12,002 impressions") == 1
        assert ("'referrer'" in log) == (command is train) and "model_version" not in log
    assert done.summary.last_time == end and done.summary.trained_until > end - DAY_MS
    dien_ctr.report(tmp_path / "impressions.parquet")
    assert "referrer" not in capsys.readouterr().err


def test_training_does_not_resume_after_ids_change(tmp_path):
    tables, config = (
        SyntheticAdLog(days=1, daily=3000).build_tables(1),
        Config(model="mean", epochs=1, live_counts=False),
    )

    def build_trainer(prefix):
        renamed = {name: table.assign(item_id=prefix + table.item_id.astype(str)) for name, table in tables.items()}
        [data] = prepare_datasets(Sources(**renamed), ReadOptions(), config)
        return Trainer(data, config, ProcessGroup(torch.device("cpu")), tmp_path / "checkpoint.npz")

    build_trainer("a").run()
    assert build_trainer("a").state.summary.finished and not build_trainer("b").state.summary.finished


def test_nightly_training_starts_from_scratch_when_warm_start_is_impossible(shop, models, tmp_path, monkeypatch):
    def raise_start_mode(*arguments):
        raise InterruptedError("from scratch" if arguments[-1] is None else "warm start")

    def check_start(out, outcome):
        with pytest.raises(Exception, match=outcome):
            dien_ctr.train(logs=logs, start=out, out=out)

    monkeypatch.setattr(training, "Trainer", raise_start_mode)
    logs = shutil.copytree(shop, tmp_path / "logs", ignore=shutil.ignore_patterns("models"))
    check_start(tmp_path / "empty", "from scratch")
    check_start(models, "from scratch")
    events = pd.read_csv(logs / "events.csv")
    pd.concat([events, events.assign(timestamp=events.timestamp.max() + 60)]).to_csv(logs / "events.csv", index=False)
    check_start(models, "warm start")
    events.assign(clicked=events.index % 2).to_csv(logs / "impressions.csv", index=False)
    check_start(models, "from scratch")
