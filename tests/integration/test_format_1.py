"""What users stored in format 1 still gives the scores that it gave. fixtures/make_format_1.py made it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dien_ctr
from dien_engine.registry import ModelRegistry
from dien_engine.runtime import OnnxSession
from dien_engine.version import CHECKPOINT, MODEL, SCHEMA
from dien_model.checkpoint_io import CATALOGUE
from dien_model.features.encoder import Encoder
from dien_model.features.samples import make_synthetic_queries
from dien_model.features.schema import Schema
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.warm_start import inherit_weights
from harness.processes import ServiceProcess
from harness.simulate import read_csv


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "format-1.zip", directory)
    return directory


def get_table_paths(stored, *more):
    return {name: stored / f"{name}.csv" for name in ("events", "items", "users", *more)}


def check_scores(model, stored, name):
    expected = [float(row["ctr"]) for row in read_csv(stored / f"{name}.csv")]
    np.testing.assert_allclose(model.score(**get_table_paths(stored, "pairs")), expected, atol=1e-5, rtol=0)


def test_version_keeps_scores_and_item_embeddings(stored):
    model = dien_ctr.Model(stored / "models", "cpu")
    assert (model.config.live_counts, model.config.top_steps) == (False, 0)
    check_scores(model, stored, "finished")
    ids, vectors = model.item_embeddings()
    assert sorted(ids) == sorted(row["item_id"] for row in read_csv(stored / "items.csv"))
    assert vectors.shape == (len(ids), 12)


def test_version_serves_from_released_redis_keys(stored, redis_server):
    for key, payload in json.loads((stored / "redis.json").read_text()).items():
        redis_server.client.restore(key, 0, bytes.fromhex(payload))
    with ServiceProcess(stored / "models", redis_server.url) as served:
        for row in read_csv(stored / "finished.csv"):
            when = {"timestamp": int(row["timestamp"]), "context": {"slot": row["slot"]}}
            actual = served.get_ctrs(row["user_id"], [row["item_id"]], **when)
            assert actual == {row["item_id"]: pytest.approx(float(row["ctr"]), abs=1e-5)}


def test_documented_encoder_runs_model_onnx(stored):
    version = ModelRegistry(stored / "models").open_live()
    schema = Schema.model_validate_json((version.path / SCHEMA).read_bytes())
    encoder, (inputs, expected) = Encoder(schema, np.load(version.path / CATALOGUE)), version.load_probe()
    ids = schema.fields[0].values + schema.untrained_items
    np.testing.assert_array_equal(encoder.items(ids), np.load(version.path / CATALOGUE))
    assert [codes.shape[-1] for codes in encoder.batch(make_synthetic_queries(encoder, [3], 2))] == [
        codes.shape[-1] for codes in inputs
    ]
    np.testing.assert_allclose(OnnxSession(version.path / MODEL).predict(inputs), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["finished", "mid-run"])
def test_checkpoint_exports_with_same_scores(stored, name, tmp_path):
    check_scores(dien_ctr.export(stored / f"{name}.npz", tmp_path), stored, name)
    assert ModelRegistry(tmp_path).open_live().manifest.format == 3


def test_warm_start_begins_at_parent_scores(stored, tmp_path):
    models = shutil.copytree(stored / "models", tmp_path / "models")
    old, settings = (
        ModelRegistry(models).open_live(),
        {"config": stored / "settings.toml", "epochs": 1, "learning_rate": 1e-12},
    )
    dien_ctr.train(**get_table_paths(stored, "impressions"), **settings, start=models, out=tmp_path / "new")
    new, parent = (
        Checkpoint.load(each.path / CHECKPOINT) for each in (ModelRegistry(tmp_path / "new").open_live(), old)
    )
    assert new.encoder.schema.counting
    for name in ("interest.evolution.weight_H3H", "next_item_query.weight", "head.user.weight"):
        np.testing.assert_allclose(new.weights[name], parent.weights[name], atol=1e-5)

    # Every run refits normalisation and calibration, so compare the scores at initialisation.
    network = CtrModel(new.encoder.schema, new.config.model_copy(update={"top_steps": 0}))
    inherit_weights(network, new.encoder, parent)
    inputs, expected = old.load_probe()
    counts = np.full((*expected.shape, new.encoder.schema.counting.width), 2**20, np.int32)
    np.testing.assert_allclose(
        network.predict(inputs._replace(ads=np.dstack([inputs.ads, counts]))), expected, atol=1e-5
    )
