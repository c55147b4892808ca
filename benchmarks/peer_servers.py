"""The baseline server with stronger models than its tiled graph. Each function is a factory for `uvicorn --factory`."""

import os
import time
from pathlib import Path

import numpy as np
from fastapi import FastAPI
from redis.asyncio import Redis

from benchmarks.baseline import Reply, Request

ITEM_FEATURES, USER_FEATURES, TREES, LEAVES = 24, 8, 200, 63


def create_app(score_ads):
    """The baseline's handler, with `score_ads(history, ads)` in place of its graph."""
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})
    redis = Redis.from_url(os.environ["BASELINE_REDIS"], decode_responses=True)

    @app.post("/v1/rank")
    async def rank(request: Request) -> Reply:
        ctrs = score_ads(await redis.lrange(f"history:{request.user_id}", 0, -1), request.candidates).tolist()
        return {"scores": [{"ad_id": ad, "ctr": ctr} for ad, ctr in zip(request.candidates, ctrs, strict=True)]}

    return app


def create_onnx_app():
    """This project's `model.onnx`, which encodes the user once, without live counts."""
    from dien_engine.backends import OnnxBackend
    from dien_engine.registry import ModelRegistry
    from dien_model.features.encoder import Query, encode_fields

    version = ModelRegistry(Path(os.environ["BASELINE_MODELS"])).open_live()
    encoder, backend, item_ids = version.load_encoder(), OnnxBackend(version, "cpu"), version.load_item_ids()
    codes_NS, item_rows = encoder.items(item_ids), {item_id: row for row, item_id in enumerate(item_ids)}
    user_context_P = encode_fields([*encoder.schema.get_fields("profile"), *encoder.schema.get_fields("context")], {})

    def score_ads(history, ads):
        now_ms = int(1000 * time.time())
        history_TS, ads_CS = (codes_NS[[item_rows[item_id] for item_id in ids]] for ids in (history, ads))
        query = Query(history_TS, now_ms + 600_000 * np.arange(-len(history), 0), now_ms, user_context_P, ads_CS)
        return backend.predict(encoder.batch([query]))[0]

    return create_app(score_ads)


def create_lightgbm_app():
    """LightGBM on precomputed item features and their mean over the history, fitted on random data."""
    import lightgbm

    rng = np.random.default_rng(0)
    features_NF = rng.normal(size=(10_000, ITEM_FEATURES + USER_FEATURES))
    labels_N = np.tanh(features_NF) @ rng.normal(size=features_NF.shape[1]) > rng.logistic(size=len(features_NF))
    settings = {"objective": "binary", "num_leaves": LEAVES, "learning_rate": 0.05, "num_threads": 1, "verbose": -1}
    model = lightgbm.train(settings | {"max_bin": 63}, lightgbm.Dataset(features_NF, labels_N), TREES)

    def score_ads(history, ads):
        history_TF, ads_CF = (features_NF[[int(item) % len(features_NF) for item in ids]] for ids in (history, ads))
        ads_CF[:, ITEM_FEATURES:] = history_TF[:, :USER_FEATURES].mean(0)
        return model.predict(ads_CF, num_threads=1)

    return create_app(score_ads)
