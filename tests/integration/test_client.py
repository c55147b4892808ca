"""Both clients against a real service, and against a stub server with scripted failures."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pandas as pd
import pytest

from dien_ctr import Error, ServiceError
from dien_ctr.client import AsyncClient, Client
from harness.processes import NO_TIMEOUTS, RedisServer, ServiceProcess, find_free_port
from harness.simulate import START
from harness.traffic import KEY


@pytest.fixture(scope="module")
def service(ads):
    options = "--admin-keys", KEY, *NO_TIMEOUTS
    with RedisServer() as redis, ServiceProcess(ads.directory / "models", redis.url, *options) as service:
        yield service


@pytest.fixture(params=[Client, AsyncClient])
def make_client(request, monkeypatch):
    """A factory for either client, with blocking calls and no retry backoff."""
    monkeypatch.setattr("dien_ctr.base_client.uniform", lambda *_: 0)
    with asyncio.Runner() as runner:

        class BlockingAdapter:
            def __init__(self, *arguments, **keywords):
                self.client = AsyncClient(*arguments, **keywords)

            def __getattr__(self, name):
                return lambda *arguments, **keywords: runner.run(getattr(self.client, name)(*arguments, **keywords))

        yield Client if request.param is Client else BlockingAdapter


@contextmanager
def start_stub_server(*statuses):
    """Respond with `statuses` in order, closing the connection for None. Yield the URL and the request bodies."""
    bodies, remaining_statuses = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if status := next(remaining_statuses):
                self.send_response_only(status)
                self.send_header("content-type", "text/html" if status == 502 else "application/json")
                self.end_headers()
                self.wfile.write(b'{"detail": "Busy."}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.mark.parametrize("user_id", ["a/b?c#é", ".."])
def test_client_covers_every_endpoint(service, make_client, user_id):
    client = make_client(service.url, KEY)
    if make_client is not Client:  # deletion leaves a tombstone, so each client needs its own user
        user_id = user_id[1:]
    assert client.put_items([{"item_id": "new", "features": {"category": np.int64(3)}}]) == 1
    client.put_user(user_id, {"age": "band-1"})
    timestamp = pd.Timestamp("2024-01-01", tz="UTC")
    assert client.add_events([{"user_id": user_id, "item_id": 5, "timestamp": timestamp}]) == 1
    ranking = client.rank(user_id, ["1", 2, {"ad_id": "new"}, "4"], context={"slot": "home"}, explain=True)
    assert (ranking.model_version, ranking.history_length) == (client.model()["version"], 1)
    assert ranking.scores[0].ctr > ranking.scores[-1].ctr and ranking.scores[0].attention == [pytest.approx(1)]
    assert (client.clicked(ranking, 2), client.shown(ranking, ["2", "new"]), client.converted(ranking, 2)) == (1, 2, 1)
    user = client.get_user(user_id)
    assert [row["item_id"] for row in user.pop("conversions")] == ["2"]
    assert user == {
        "features": {"age": "band-1"},
        "events": [{"item_id": "5", "timestamp": timestamp.value // 10**6}],
        "impressions": [{"item_id": ad, "timestamp": ranking.timestamp, "clicked": ad == "2"} for ad in ("2", "new")],
    }
    client.delete_user(user_id)
    assert client.get_user(user_id) == {"features": {}, "events": []}
    client.add_events([{"user_id": f"{user_id}2", "item_id": item} for item in "bab"])
    assert [event["item_id"] for event in client.get_user(f"{user_id}2")["events"]] == list("bab")
    assert client.get_item("new")["features"] == {"category": "3"}
    client.delete_item("new")
    assert client.rank(None, ["new"]).unknown_ads == ["new"]
    assert client.shown(client.rank(None, ["1", "2", "3"], top_k=2)) == 2


def test_shown_clicked_and_converted_fill_rows_from_the_ranking(service, make_client):
    features = {"price": 2.5}
    candidates = [{"ad_id": 1, "bid": 1}, {"ad_id": " 2", "bid": 0.5, "features": features}, {"ad_id": "3", "bid": 2}]
    client = make_client(service.url, KEY)
    ranking = client.rank("u", candidates, context={"slot": "home"}, timestamp=START)
    assert ranking.impression_id != client.rank("u", candidates, timestamp=START).impression_id
    features["price"] = 9
    with start_stub_server(200, 200, 200, 200) as (url, bodies):
        client = make_client(url)
        client.shown(ranking, ["3", "1"]), client.shown(ranking, ["1", "2"])
        client.clicked(ranking, "2"), client.converted(ranking, "2", START + 86_400)
    assert [[row["position"] for row in body["impressions"]] for body in bodies] == [[1, 2], [2, 3], [3], [3]]
    expected = {
        "impression_id": ranking.impression_id,
        "user_id": "u",
        "item_id": "2",
        "position": 3,
        "context": {"slot": "home"},
        "features": {"price": 2.5},
        "bid": 0.5,
        "timestamp": START * 1000,
        "model_version": ranking.model_version,
        "ctr": next(score.ctr for score in ranking.scores if score.ad_id == "2"),
    }
    impression, click, conversion = (body["impressions"][-1] for body in bodies[1:])
    assert impression == expected
    assert 0 <= click.pop("click_timestamp") - START * 1000 < 600_000 and click == expected | {"clicked": True}
    assert conversion == expected | {"clicked": True, "converted": True, "conversion_timestamp": START + 86_400}


def test_retry_resends_identical_rows_and_raises_the_last_error(make_client):
    event = {"user_id": "u", "item_id": "a"}
    with start_stub_server(None, 502, 503, 200, 503, 503, 422) as (url, bodies):
        assert make_client(url).add_events([event]) == 1
        assert bodies == [bodies[0]] * 4 and bodies[0]["events"][0]["timestamp"] > 10**12 and "timestamp" not in event
        for retries, status, request_count in ((1, 503, 6), (5, 422, 7)):
            with pytest.raises(ServiceError, match="Busy") as raised:
                make_client(url, retries=retries).add_events([event])
            assert (raised.value.status, len(bodies)) == (status, request_count)


def test_client_bisects_a_batch_after_413(make_client):
    with start_stub_server(413, 200, 413, 200, 200) as (url, bodies):
        assert make_client(url).put_items({"item_id": n} for n in range(4)) == 4
    assert [[row["item_id"] for row in body["items"]] for body in bodies] == [[0, 1, 2, 3], [0, 1], [2, 3], [2], [3]]


def test_errors_carry_status_and_field(service, make_client):
    with pytest.raises(ServiceError, match="API key"):
        make_client(service.url).model()
    with pytest.raises(ServiceError, match="slot") as raised:
        make_client(service.url, KEY).rank("u", ["1"], context={"page": 1})
    assert (raised.value.status, raised.value.field) == (422, "context.page")
    with pytest.raises(ServiceError, match="No response") as raised:
        make_client(f"http://127.0.0.1:{find_free_port()}").model()
    assert raised.value.status is None
    with pytest.raises(Error, match="no ad '9'"):
        (client := make_client(service.url, KEY)).clicked(client.rank("u", ["1"]), "9")


def test_client_import_excludes_heavy_dependencies():
    code = "import sys, dien_ctr.client; assert not {'torch', 'dien_service', 'numba', 'duckdb'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
