"""Publication of a checkpoint as a model version, after verifying its scores against PyTorch."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex

import numpy as np

from dien_core.arrays import Floats
from dien_core.errors import UserError
from dien_core.filesystem import write_atomically
from dien_engine.backends import OnnxBackend
from dien_engine.engine import Engine
from dien_engine.version import CHECKPOINT, CTR, MANIFEST, MODEL, PROBE, SCHEMA, TOLERANCE, Manifest, Version
from dien_export.graphs import write_graphs
from dien_model.checkpoint_io import FORMAT, compute_checksum
from dien_model.features.encoder import Encoder
from dien_model.features.samples import make_synthetic_queries
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint


def _write_probe(network: CtrModel, encoder: Encoder, path: Path) -> None:
    max_history = encoder.schema.max_history
    inputs = encoder.batch(make_synthetic_queries(encoder, [max_history, 0, 1, max_history // 2], 70))
    np.savez_compressed(path, allow_pickle=False, **inputs._asdict(), **{CTR: network.predict(inputs)})


def _check_tolerance(name: str, actual_UC: Floats, expected_UC: Floats, case: str) -> None:
    if not (error := np.abs(actual_UC - expected_UC).max()) <= TOLERANCE["cpu"]:
        raise UserError(
            f"{name} differs from PyTorch by {error:.1e} (the limit is {TOLERANCE['cpu']:.0e}) on {case}, so nothing "
            "was published. Check that the `train` extra installed the versions of torch and onnxscript that it names."
        )


def _verify_version(network: CtrModel, version: Version) -> None:
    """Compare both model.onnx and the serving engine with the predictions of `network`."""
    graph, (inputs, expected_UC) = OnnxBackend(version, "cpu"), version.load_probe()
    _check_tolerance(MODEL, graph.predict(inputs), expected_UC, "the probe")
    engine = Engine(version, "cpu")
    for steps in (0, 1, engine.encoder.schema.max_history):
        for ads in (1, 7, 130):
            queries, case = make_synthetic_queries(engine.encoder, [steps], ads), f"a history of {steps} and {ads} ads"
            inputs = engine.encoder.batch(queries)
            expected_UC = network.predict(inputs)
            _check_tolerance(MODEL, graph.predict(inputs), expected_UC, case)
            _check_tolerance("The engine", engine.score(queries)[0], expected_UC, case)


def publish_version(checkpoint: Checkpoint, models: Path) -> Version:
    """Write a verified version to the directory `models` atomically, without promoting it."""
    created = datetime.now(UTC).replace(microsecond=0)
    path = models / f"{created:%Y%m%d-%H%M%S}-{token_hex(2)}"
    network, encoder = checkpoint.build_network(), checkpoint.encoder
    with write_atomically(path) as temp_path:
        temp_path.mkdir(parents=True)
        replace(checkpoint, fingerprint="", progress={}).save(temp_path / CHECKPOINT, separate_files=True)
        (temp_path / SCHEMA).write_text(encoder.schema.model_dump_json(), encoding="utf-8")
        # Each dynamic axis needs a unique size, or the exporter may unify two axes.
        write_graphs(network, encoder.batch(make_synthetic_queries(encoder, [23, *range(10)], 29)), temp_path)
        _write_probe(network, encoder, temp_path / PROBE)
        manifest = Manifest(
            format=FORMAT,
            version=path.name,
            created=created,
            config=checkpoint.config,
            summary=checkpoint.summary,
            sha256={file.name: compute_checksum(file) for file in sorted(temp_path.iterdir())},
        )
        _verify_version(network, Version(temp_path, manifest))
        (temp_path / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    return Version(path, manifest)
