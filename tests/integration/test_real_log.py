"""Two epochs on Amazon's Beauty reviews. DIEN_TEST_LOGS names a directory that holds beauty/."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from dien_engine.registry import ModelRegistry
from dien_engine.version import CHECKPOINT
from dien_model.data.dataset import Dataset
from dien_model.data.index import build_index
from dien_model.data.logs import Logs, Sources
from dien_model.evaluation.eval_set import EvalSet
from dien_model.training.checkpoint import Checkpoint
from dien_tables import Tables
from harness import holdout
from harness.processes import ServiceProcess
from harness.simulate import read_csv, write_csv
from tests.support.cli import run_cli

pytestmark = pytest.mark.skipif("DIEN_TEST_LOGS" not in os.environ, reason="DIEN_TEST_LOGS is not set")
LOG = Path(os.environ.get("DIEN_TEST_LOGS", ""), "beauty")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("beauty")
    holdout.write_task(LOG, directory, last_count=1)
    tables = "--events", directory / "events.csv", "--items", LOG / "items.parquet"
    run_cli(
        "train", *tables, "--epochs", 2, "--out", directory / "models"
    )  # the default search takes six times as long
    return directory


@pytest.fixture(scope="module")
def scores(task):
    return holdout.score_pairs(LOG, task)


def test_two_epochs_reach_expected_auc(scores):
    assert holdout.compute_auc(scores) >= 0.77


def test_dien_score_equals_pytorch(task, scores):
    checkpoint = Checkpoint.load(ModelRegistry(task / "models").open_live().path / CHECKPOINT)
    with Tables() as tables:
        logs = Logs.read(
            tables, Sources(task / "events.csv", LOG / "items.parquet", pairs=task / "pairs.csv"), checkpoint.config, ()
        )
        data = Dataset.encode(logs, build_index(logs), checkpoint.encoder)
    eval_set = EvalSet(np.arange(len(scores)), data.targets.item[:, None], np.zeros((len(scores), 1), bool))
    actual = np.array([float(row["ctr"]) for row in scores])[data.targets.row]
    np.testing.assert_allclose(
        actual, eval_set.predict(data, checkpoint.build_network().predict)[:, 0], rtol=0, atol=1e-5
    )


def test_http_equals_dien_score(task, scores, redis_server):
    run_cli("load", "--events", task / "events.csv", "--items", LOG / "items.parquet", "--redis-url", redis_server.url)
    # Redis has the counts of the log's end, and not those of earlier times.
    end = max(int(row["timestamp"]) for row in read_csv(task / "events.csv")) + 600
    pairs = [(row["user_id"], row["item_id"], end) for row in scores[::7]]
    write_csv(task / "at-the-end.csv", "user_id,item_id,timestamp", pairs)
    requests = defaultdict(dict)
    for row in holdout.score_pairs(LOG, task, "at-the-end.csv"):
        requests[row["user_id"]][row["item_id"]] = float(row["ctr"])
    with ServiceProcess(task / "models", redis_server.url) as served:
        for user_id, expected in list(requests.items())[::5]:
            ranking = served.rank(user_id, list(expected), timestamp=end)
            assert ranking["live_counts"]
            assert {score["ad_id"]: score["ctr"] for score in ranking["scores"]} == pytest.approx(expected, abs=1e-5)
