"""Exports, model versions and the engine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from dien_core.errors import UserError
from dien_engine.engine import Engine
from dien_engine.registry import DEPLOYMENT_FILE, ModelRegistry
from dien_engine.version import CHECKPOINT, MANIFEST, MODEL, PROBE, Version
from dien_export import graphs, publish
from dien_model.checkpoint_io import CATALOGUE, TABLE
from dien_model.features.encoder import Encoder
from dien_model.features.samples import make_synthetic_queries
from dien_model.features.schema import Schema
from dien_model.network.interests import INTERESTS
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint
from tests.support.cli import run_cli


@pytest.fixture(scope="module")
def engine(ads):
    return Engine(ModelRegistry(ads.directory / "models").open_live(), "cpu")


@pytest.fixture(scope="module")
def checkpoint(engine):
    return Checkpoint.load(engine.version.path / CHECKPOINT)


def predict_with_torch(network, encoder, queries):
    return [network.predict(encoder.batch([query]))[0] for query in queries]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 150)), min_size=1, max_size=6), st.randoms())
def test_scores_are_invariant_to_batching_order_and_padding(engine, checkpoint, shapes, random):
    queries = [make_synthetic_queries(engine.encoder, [steps], candidates)[0] for steps, candidates in shapes]
    single_scores = [engine.score([query])[0] for query in queries]
    orders = [random.sample(range(candidates), candidates) for _, candidates in shapes]
    shuffled = [query._replace(ads_CS=query.ads_CS[order]) for query, order in zip(queries, orders, strict=True)]
    padded = engine.backend.predict(engine.encoder.batch(shuffled))
    reference = predict_with_torch(checkpoint.build_network(), engine.encoder, queries)
    for n, (batched_scores, order) in enumerate(zip(engine.score(shuffled), orders, strict=True)):
        np.testing.assert_allclose(batched_scores, single_scores[n][order], atol=1e-6)
        np.testing.assert_allclose(padded[n, : len(order)], single_scores[n][order], atol=1e-6)
        np.testing.assert_allclose(single_scores[n], reference[n], atol=1e-5)


@pytest.mark.parametrize("kind", [kind for kind in INTERESTS if kind != "dien"])
def test_exported_model_kind_matches_pytorch_on_both_outputs(checkpoint, kind, tmp_path):
    config = checkpoint.config.model_copy(
        update={"model": kind, "activation": "prelu", "hidden_size": 10, "top_steps": 4}
    )
    old = checkpoint.encoder
    schema = Schema(**old.schema.model_dump() | {"has_conversions": True})
    checkpoint = replace(checkpoint, encoder=Encoder(schema, old.catalogue, old.item_ids))
    network = CtrModel(schema, config)
    torch.nn.init.normal_(network.table.weight[1:], std=0.3)
    engine = Engine(
        publish.publish_version(replace(checkpoint, config=config, weights=network.state_dict()), tmp_path), "cpu"
    )
    for ads in (9, 500):
        queries = make_synthetic_queries(engine.encoder, [5, 0, 20], ads)
        np.testing.assert_allclose(
            engine.score(queries), predict_with_torch(network, engine.encoder, queries), atol=1e-5
        )
    assert engine.backend.attends == (kind not in ("sum", "mean", "bi-interaction"))


def test_model_onnx_runs_in_reference_evaluator(engine):
    model = onnx.load(engine.version.path / MODEL)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert b"dien_model" not in model.SerializeToString()  # no local source paths
    queries = make_synthetic_queries(engine.encoder, [3, 0], 4)
    [ctr] = ReferenceEvaluator(model).run(["ctr"], engine.encoder.batch(queries)._asdict())
    np.testing.assert_allclose(ctr, engine.score(queries), atol=1e-5)


def test_version_contains_no_pickle(engine):
    files = {path.suffix: path for path in engine.version.path.iterdir()}
    assert set(files) == {".json", ".onnx", ".npy", ".npz"}
    with np.load(engine.version.path / CHECKPOINT, allow_pickle=False) as arrays:
        assert all(array.dtype != object for array in arrays.values())


def test_embedding_table_is_stored_once_and_memory_mapped(models):
    version = ModelRegistry(models).open_live()
    rows = version.load_embedding_table()[1:3].tobytes()
    with np.load(version.path / CHECKPOINT) as arrays:
        assert not any(rows in array.tobytes() for array in arrays.values())
    assert [file.name for file in version.path.iterdir() if rows in file.read_bytes()] == [TABLE]
    engine = Engine(version, "cpu")
    queries = make_synthetic_queries(engine.encoder, [5], 5)
    before = engine.score(queries)[0]
    np.load(version.path / TABLE, mmap_mode="r+")[:] *= 2
    assert np.abs(engine.score(queries)[0] - before).max() > 1e-4
    assert isinstance(engine.encoder.catalogue.base, np.memmap)


def test_checkpoint_rejects_missing_or_mismatched_embedding_table(engine, models, tmp_path):
    checkpoint_path = Path(shutil.copy(engine.version.path / CHECKPOINT, tmp_path))
    shutil.copy(engine.version.path / CATALOGUE, tmp_path)
    for _ in range(2):
        with pytest.raises(UserError, match=f"needs the {TABLE} of its own version"):
            Checkpoint.load(checkpoint_path)
        shutil.copy(ModelRegistry(models).open_live().path / TABLE, tmp_path)


def test_export_mismatch_prevents_publication(checkpoint, tmp_path, monkeypatch):
    def write_biased_graphs(network, example, directory):
        biased_network = checkpoint.build_network()
        biased_network.calibration[1] += 0.001
        graphs.write_graphs(biased_network, example, directory)

    monkeypatch.setattr(publish, "write_graphs", write_biased_graphs)
    with pytest.raises(UserError, match="differs from PyTorch"):
        publish.publish_version(checkpoint, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_export_and_promote_update_live_version(models):
    first = ModelRegistry(models).open_live()
    run_cli("export", first.path / CHECKPOINT, "--out", models)
    second = ModelRegistry(models).open_live()
    assert second.name != first.name
    np.testing.assert_array_equal(second.load_probe()[1], first.load_probe()[1])
    run_cli("promote", first.name, "--model", models)
    assert ModelRegistry(models).open_live().name == ModelRegistry(first.path).open_live().name == first.name


def test_engine_rejects_version_with_probe_mismatch(models):
    version = ModelRegistry(models).open_live()
    inputs, ctr = version.load_probe()
    np.savez(version.path / PROBE, **inputs._asdict(), ctr=ctr + 1e-4)
    with pytest.raises(UserError, match="differ from those recorded at export"):
        Engine(version, "cpu")


def test_open_reports_corrupt_or_missing_file(models):
    path = ModelRegistry(models).open_live().path
    for file in path.iterdir():
        content = file.read_bytes()
        for damage in (lambda f=file, b=content: f.write_bytes(b[:-20]), file.unlink):
            damage()
            with pytest.raises(UserError, match=f"damaged.*{file.name}"):
                Version.open(path)
        file.write_bytes(content)


def test_unsupported_format_and_missing_live_json_raise_actionable_errors(models):
    manifest = ModelRegistry(models).open_live().path / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        ModelRegistry(models).open_live()
    (models / DEPLOYMENT_FILE).unlink()
    with pytest.raises(UserError, match=f"dien promote {manifest.parent.name}"):
        ModelRegistry(models).open_live()
