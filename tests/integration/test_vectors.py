"""Vector columns, from files through training to the service."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import dien_ctr
from dien_core.errors import UserError
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.features.text import pack_features, to_features
from dien_model.network.model import CtrModel
from dien_model.training.warm_start import inherit_weights
from dien_store import keys
from dien_tables import ReadOptions
from harness.processes import RedisServer, ServiceProcess
from harness.vectors import compute_oracle_gain_fraction, simulate_vectors


@pytest.fixture(scope="module")
def log():
    return simulate_vectors(users=1000, items=1000, impressions=30_000, length=24)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("vectors")


@pytest.fixture(scope="module")
def model(log, directory):
    return dien_ctr.train(**log.tables, out=directory, model="din", max_history=4, epochs=3)


@pytest.fixture(scope="module")
def served(log, model, directory):
    with RedisServer() as redis:
        dien_ctr.load(**log.tables, redis_url=redis.url)
        with ServiceProcess(directory, redis.url, "--workers", 1) as service:
            service.redis = redis
            yield service


def build_dataset(items, earlier=None):
    events = pd.DataFrame({"user_id": "u", "item_id": items.item_id, "timestamp": 1_700_000_000 + items.index})
    return prepare_datasets(Sources(events, items), ReadOptions(), Config(live_counts=False), earlier)[0]


def make_catalogue(count, length, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, length)).astype(np.float32)
    return pd.DataFrame({"item_id": [f"a{n:03}" for n in range(count)], "picture": list(vectors)})


def test_unseen_ads_reach_80_percent_of_the_oracle_gain(log, model):
    _, oracle, share = compute_oracle_gain_fraction(model, log)
    assert oracle > 0.75 and share >= 0.8


def test_http_scores_equal_dien_score_for_loaded_posted_and_inline_vectors(log, model, served):
    latest = log.later_items.groupby("item_id").last()[:20]
    sent = {ad: {"price_cents": int(row.price_cents), "picture": row.picture.tolist()} for ad, row in latest.iterrows()}
    stored, inline, loaded = [*sent][:10], [*sent][10:], [f"a{n}" for n in range(10)]
    items = [{"item_id": ad, "features": sent[ad]} for ad in stored]
    served.http.post("/v1/items", json={"items": items}).raise_for_status()
    taste = log.tables["users"].taste[0].tolist()
    served.http.put("/v1/users/newcomer", json={"features": {"taste": taste}}).raise_for_status()
    assert served.http.get("/v1/users/newcomer").json()["features"]["taste"] == pytest.approx(taste, rel=0.01)

    now = int(log.tables["impressions"].timestamp.max() + 1) * 1000
    tables = log.tables | {
        "items": pd.concat([log.tables["items"], latest.reset_index()]),
        "users": pd.concat([log.tables["users"], log.tables["users"][:1].assign(user_id="newcomer")]),
    }
    for user in (log.tables["events"].user_id.mode()[0], "newcomer"):
        candidates = [*loaded, *stored, *({"ad_id": ad, "features": sent[ad]} for ad in inline)]
        ranking = served.rank(user, candidates, timestamp=now)
        scores = pd.DataFrame(ranking["scores"])
        pairs = pd.DataFrame({"user_id": user, "item_id": scores.ad_id, "timestamp": now})
        assert ranking["live_counts"] and scores.ctr.nunique() == 30
        assert scores.ctr.tolist() == pytest.approx(model.score(pairs=pairs, **tables).tolist(), abs=1e-5)
    assert not served.redis.client.hexists(keys.LOADED, "counts:picture")


def test_vector_with_wrong_length_is_rejected(log, model, served):
    short, candidate = [0.5] * 23, {"ad_id": "x", "features": {"picture": [0.5] * 23}}
    for reply in (
        served.http.post("/v1/rank", json={"user_id": "u1", "candidates": [candidate]}),
        served.http.post("/v1/items", json={"items": [{"item_id": "x", "features": {"picture": short}}]}),
        served.http.put("/v1/users/x", json={"features": {"taste": short}}),
    ):
        assert reply.status_code == 422 and "a list of 24 numbers, and this one has 23" in reply.text
    items = pd.DataFrame({"item_id": ["a1"], "picture": [short]})
    with pytest.raises(dien_ctr.Error, match="vectors of 23 numbers, but the model was trained on 24"):
        model.score(pairs=log.later[:5], events=log.tables["events"], items=items, users=log.tables["users"])


def test_long_vector_has_the_same_codes_from_file_request_and_redis(redis_server):
    items = make_catalogue(60, 1536)
    items.at[0, "picture"], items.at[1, "picture"] = None, np.arange(1536, dtype=np.float32)  # whole numbers
    data = build_dataset(items)
    encoder, ids = data.encoder, items.item_id.tolist()
    sent = [
        pack_features(to_features({"picture": v if v is None else v.tolist()}, vectors=True)) for v in items.picture
    ]
    dien_ctr.load(items=items, redis_url=redis_server.url)
    assert [
        text if isinstance(text, str) else text.decode() for text in redis_server.client.hmget(keys.ITEMS, ids)
    ] == sent
    assert len(sent[2]) < 4200
    from_text = encoder.overlay(encoder.items(["new"] * 60), sent)[:, 1:]
    assert np.array_equal(from_text, data.items_NS[:, 1:]) and np.array_equal(from_text, encoder.items(ids)[:, 1:])
    assert from_text[0, 0] == encoder.schema.fields[1].unknown < from_text[1:].min()


def test_warm_start_keeps_the_codebook_and_its_weights():
    first = build_dataset(make_catalogue(60, 8)).encoder
    second = build_dataset(make_catalogue(90, 8, seed=1), first).encoder
    old, new = first.schema.fields[1], second.schema.fields[1]
    assert new.codebook.model_dump() == old.codebook.model_dump()
    config = Config(live_counts=False)
    before, after = CtrModel(first.schema, config), CtrModel(second.schema, config)
    inherit_weights(after, second, SimpleNamespace(encoder=first, weights=before.state_dict(), config=config))
    assert after.table.weight[new.unknown : new.end].equal(before.table.weight[old.unknown : old.end])
    with pytest.raises(UserError, match="Train without --from"):
        build_dataset(make_catalogue(60, 9), first)


def test_constant_vector_column_is_dropped_with_a_note(capsys):
    data = build_dataset(make_catalogue(30, 8).assign(picture=[[0.1, 0.2, 0.3, 0.4]] * 30))
    assert len(data.encoder.schema.item_fields) == 1
    assert "vectors are all the same: picture" in " ".join("".join(capsys.readouterr()).split())
