"""The Python interface, on frames."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import dien_ctr
from dien_engine.version import CHECKPOINT
from dien_model.training.checkpoint import Checkpoint
from tests.support.cli import run_cli


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv, lambda path: pl.read_csv(path).to_arrow()])
def test_scores_of_frames_equal_dien_score(ads, scored, read):
    tables = {name: read(ads.directory / f"{name}.csv") for name in ("events", "items", "users", "impressions")}
    ctr = dien_ctr.Model(ads.directory / "models").score(pairs=read(ads.directory / "later.csv"), **tables)
    np.testing.assert_array_equal(ctr, scored)


@pytest.fixture(scope="module")
def scored(ads, tmp_path_factory):
    out = tmp_path_factory.mktemp("scores") / "scores.parquet"
    files = ["--impressions", ads.directory / "impressions.csv", "--pairs", ads.directory / "later.csv", "--out", out]
    run_cli("score", "--model", ads.directory / "models", *ads.get_table_options(), *files)
    return pd.read_parquet(out)["ctr"]


def test_item_embeddings_equal_network_embeddings(ads):
    model = dien_ctr.Model(ads.directory / "models")
    ids, vectors = model.item_embeddings()
    checkpoint = Checkpoint.load(model.path / CHECKPOINT)
    assert sorted(ids, key=int) == [str(n) for n in range(150)]
    expected = checkpoint.build_network().embed(torch.from_numpy(checkpoint.encoder.items(ids))).detach()
    np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_scoring_loading_and_the_client_import_no_torch(shop):
    script = f"""
import sys, dien_ctr
dien_ctr.Model({str(shop / "models")!r}).score(pairs={str(shop / "events.csv")!r}, events={str(shop / "events.csv")!r})
dien_ctr.load, dien_ctr.Client, dien_ctr.collect, dien_ctr.report, dien_ctr.versions
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_errors_name_python_keywords_and_preserve_user_text(shop, tmp_path):
    def get_error_message(call, **keywords):
        with pytest.raises(dien_ctr.Error) as raised:
            call(**keywords)
        return str(raised.value)

    train = {"events": shop / "events.csv", "out": tmp_path / "models"}
    assert "`context` names columns of the impressions. Give `impressions`" in get_error_message(
        dien_ctr.train, **train, context=["slot"]
    )
    assert "no such setting" in get_error_message(dien_ctr.train, **train, epoch=1)
    assert "no keyword colum" in get_error_message(dien_ctr.load, events=shop / "events.csv", colum=[])
    assert "`dien_ctr.train(out=...)`" in get_error_message(dien_ctr.Model, models=tmp_path)
    frame = pd.DataFrame({"user_id": ["u"], "item_id": ["a"], "timestamp": ["a --b"]})
    assert "'a --b'" in get_error_message(dien_ctr.train, **train | {"events": frame})
