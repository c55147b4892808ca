"""`dien evaluate`, and the output files of `dien report`."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import dien_ctr
from dien_ctr.reports.baselines import compute_baseline_scores
from dien_ctr.reports.evaluate import evaluate_model
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.evaluation.eval_set import EvalSet
from dien_model.evaluation.holdout import build_sample
from dien_model.training.distributed import ProcessGroup
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.canaries import simulate_canary
from harness.processes import run_cli
from harness.simulate import START, read_csv


def test_evaluate_reports_verdict_slices_and_importances_on_later_impressions(ads, tmp_path):
    (log_directory := tmp_path / "whole").mkdir()
    for name in ("impressions.csv", "later.csv"):
        (log_directory / name).symlink_to(ads.directory / name)
    files = [
        "--by",
        "slot,Category,price,day",
        "--impressions",
        log_directory,
        "--json",
        tmp_path / "e.json",
        "--html",
        tmp_path / "e.html",
    ]
    printed = run_cli("evaluate", "--model", ads.directory / "models", *ads.get_table_options(), *files).stdout
    result, page = json.loads((tmp_path / "e.json").read_text()), (tmp_path / "e.html").read_text()
    slices = result["slices"]
    assert printed.startswith("The model ranks better than chance, popularity and the latest click's category")
    assert slices["all"]["pairs"] == len(ads.true_rates) and result["share_with_counts"] > 0.9
    for family in ("history", "items"):
        assert sum(each["pairs"] for name, each in slices.items() if family in name) == len(ads.true_rates)
    assert slices["repeated items"]["clicks"] / slices["repeated items"]["pairs"] > ads.true_rates.mean()
    for name, interval in result["intervals"].items():
        assert interval["low"] < slices["all"][name] == pytest.approx(interval["value"], rel=1e-4)
        assert f"{interval['value']:.4f}" in printed and f"{interval['high']:.4f}" in page
    assert len(result["intervals"]) == 5 and 'aria-label="Calibration"' in page and str(log_directory) in page

    later = pd.read_csv(ads.directory / "later.csv").merge(pd.read_csv(ads.directory / "items.csv"))
    for column in ("slot", "category"):
        expected = {str(value): (len(rows), rows.clicked.sum()) for value, rows in later.groupby(column)}
        assert {row["value"]: (row["impressions"], row["clicks"]) for row in result["by"][column]} == expected
    assert len(result["by"]["price"]) == 10 and len(result["by"]["day"]) == 4 and "By slot" in page
    importances = result["importances"]
    assert importances["context.slot"]["low"] > 0.005 > abs(importances["time.hour"]["value"])
    assert importances["history"]["low"] > 0.005 and "live counts" in printed


def test_evaluate_without_impressions_names_the_option(ads):
    tables = {name: ads.directory / f"{name}.csv" for name in ("events", "items", "users")}
    model = dien_ctr.Model(ads.directory / "models")
    evaluation = model.evaluate(**tables, by="category")
    assert "--impressions" in evaluation.basis and "whole log" not in evaluation.basis
    assert sum(row.impressions for row in evaluation.by["category"]) == evaluation.slices["all"]["pairs"]
    with pytest.raises(dien_ctr.Error, match=r"by='campaign'.*no such column"):
        model.evaluate(**tables, by="campaign")


def test_report_writes_files_without_torch_when_stdout_is_closed(tmp_path):
    log = simulate_canary(np.random.default_rng(0), 20_000, click_lift=0.5, names=("live", "<script>" + "x" * 300))
    log.to_parquet(tmp_path / "log.parquet")
    no_torch = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; import dien_cli.main as m; m.main()"]
    arguments = ["report", "--impressions", tmp_path / "log.parquet", "--by", "slot"]
    printed = run_cli(*arguments, "--json", tmp_path / "r.json", command=no_torch).stdout
    assert printed.startswith("Roll back. ") and "…" not in printed
    [comparison] = json.loads((tmp_path / "r.json").read_text())["comparisons"]
    assert (comparison["live"], comparison["outcome"], comparison["action"]) == ("live", "worse", "roll back")

    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-u", "-m", "dien_cli", *arguments, "--html", tmp_path / "r.html"]
    subprocess.run(command, stdout=write_end, timeout=120)
    os.close(write_end)
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" + "x" * 300 in page and "log.parquet" in page


def test_evaluate_on_training_events_uses_holdout_without_calibration(shop):
    evaluation = dien_ctr.Model(shop / "models").evaluate(events=shop / "events.csv")
    overall = evaluation.slices["all"]
    assert overall["pairs"] / 5 == pytest.approx(len(read_csv(shop / "events.csv")) / 64, rel=0.3)
    assert overall["auc"] > 0.75 and "Calibration" not in evaluation.html()


def test_score_rejects_missing_profile_columns(ads):
    model, later = dien_ctr.Model(ads.directory / "models"), ads.directory / "later.csv"
    for users in (None, pd.read_csv(ads.directory / "users.csv").rename(columns={"age": "town"})):
        with pytest.raises(dien_ctr.Error, match="reads the users' age"):
            model.score(pairs=later, events=ads.directory / "events.csv", users=users)


def test_model_trained_on_noise_is_no_better_than_chance():
    rng = np.random.default_rng(0)
    columns = {"user_id": 300, "item_id": 80, "timestamp": 10**6}
    events = pd.DataFrame({name: rng.integers(high, size=12_000) for name, high in columns.items()})
    events["timestamp"] += START
    config, cpu = Config(model="mean", epochs=2), ProcessGroup(torch.device("cpu"))
    [data] = prepare_datasets(Sources(events[events.timestamp < START + 700_000]), ReadOptions(), config)
    trained = Trainer(data, config, cpu).run()
    _, log_directory = prepare_datasets(Sources(events), ReadOptions(), config, also=[trained.encoder])
    for log in (data, log_directory):
        result = evaluate_model(log, trained.build_network().predict, "noise", config, trained.summary, {})
        assert result.verdict[0].startswith("The model ranks no better than chance")


def test_baselines_use_only_earlier_rows_and_guests_are_separate_clusters():
    def make_table(*rows):
        frame = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "clicked"])
        return frame.assign(timestamp=START + 61 * frame.timestamp)

    events = make_table(("u", "a", 0, 1), ("v", "a", 1, 1), ("u", "c", 5, 1), ("v", "d", 6, 1)).drop(columns="clicked")
    impressions = make_table((None, "a", 1, 1), (None, "a", 2, 0), ("u", "b", 3, 1), ("u", "c", 4, 0), ("u", "b", 7, 0))
    items = pd.DataFrame({"item_id": [*"abcd"], "category": [*"xxyy"]})
    [data] = prepare_datasets(Sources(events, items, impressions=impressions), ReadOptions(), Config(min_count=1))
    eval_set = EvalSet.draw(data, data.targets.time > 0, 10)
    scores = {name: each.ravel().tolist() for name, each in compute_baseline_scores(data, eval_set).items()}
    assert scores == {"popularity": [1, 3, 0, 0, 1], "the latest click's category": [0, 0, 1, 0, 0]}
    assert build_sample(data, eval_set).cluster_count == 3


@pytest.mark.parametrize("command", [["report"], ["evaluate", "--model", "none", "--events", "none"]])
def test_invalid_output_path_is_rejected_before_reading_input(command, tmp_path):
    log = tmp_path / "log.csv"
    for output, cause in (
        (["--html", tmp_path / "no/e.html"], "cannot be written"),
        (["--json", log], "overlaps the input"),
    ):
        assert cause in run_cli(*command, "--impressions", log, *output, check=False).stderr
