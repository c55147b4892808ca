"""The API, through a real service and a real Redis."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from dien_service.protocol.requests import LIMITS
from dien_store import keys
from harness.processes import NO_TIMEOUTS, RedisServer, ServiceProcess, wait_until
from harness.simulate import START, read_csv
from tests.support.cli import run_cli

ADS = [str(n) for n in range(12)]
NOW = START + 31 * 86_400


@pytest.fixture(scope="module")
def redis(ads):
    with RedisServer() as server:
        run_cli("load", *ads.get_table_options(), "--event-fields", "action", "--redis-url", server.url)
        yield server


@pytest.fixture(scope="module")
def service(ads, redis):
    with ServiceProcess(ads.directory / "models", redis.url, "--access-log", *NO_TIMEOUTS) as service:
        yield service


def send_events(service, *events):
    response = service.http.post("/v1/events", json={"events": events})
    assert response.json()["stored"] == len(events)


def test_http_scores_equal_dien_score_without_impressions(ads, service, tmp_path):
    out = tmp_path / "scores.csv"
    run_cli(
        "score",
        "--model",
        ads.directory / "models",
        *ads.get_table_options(),
        "--pairs",
        ads.directory / "later.csv",
        "--out",
        out,
    )
    rows = read_csv(out)
    assert [{**row, "ctr": 0} for row in rows] == [{**row, "ctr": 0} for row in read_csv(ads.directory / "later.csv")]
    for row in rows[:300]:
        fields = {"timestamp": int(row["timestamp"]), "context": {"slot": row["slot"]}}
        assert service.get_ctrs(row["user_id"], [row["item_id"]], **fields)[row["item_id"]] == pytest.approx(
            float(row["ctr"]), abs=1e-5
        )


def test_rank_returns_sorted_scores_and_metadata(service):
    response = service.http.post("/v1/rank", json={"user_id": "u1", "candidates": [*ADS, "never-seen"]})
    ranking = response.json()
    ctrs = [score["ctr"] for score in ranking.pop("scores")]
    assert len(ctrs) == 13 and ctrs == sorted(ctrs, reverse=True) and 0 < ctrs[-1] < ctrs[0] < 1
    assert ranking == {
        "model_version": service.http.get("/v1/model").json()["version"],
        "timestamp": pytest.approx(time.time() * 1000, abs=30_000),
        "calibrated": True,
        "live_counts": False,
        "history_length": min(20, len(service.http.get("/v1/users/u1").json()["events"])),
        "degraded": False,
        "unknown_ads": ["never-seen"],
    }
    stages = [part.partition(";")[0] for part in response.headers["server-timing"].split(", ")]
    assert stages == ["validate", "redis", "encode", "queue", "inference", "reply"]


def test_top_k_truncates_and_bids_order_by_value(service):
    ctrs = service.get_ctrs("u2", ADS, timestamp=NOW)
    assert list(service.get_ctrs("u2", ADS, timestamp=NOW, top_k=3)) == list(ctrs)[:3]
    bids = {ad: 1 + 5 * n for n, ad in enumerate(ctrs)}
    by_value = service.get_ctrs("u2", [{"ad_id": ad, "bid": bid} for ad, bid in bids.items()], timestamp=NOW)
    assert list(by_value) == sorted(ctrs, key=lambda ad: -ctrs[ad] * bids[ad]) != list(ctrs)
    for score in service.rank("u2", [{"ad_id": ad, "bid": bid} for ad, bid in bids.items()], timestamp=NOW)["scores"]:
        assert score["value"] == pytest.approx(ctrs[score["ad_id"]] * bids[score["ad_id"]])


def test_unseen_context_value_is_listed_and_counted(service):
    previous_count = service.get_metric("dien_unknown_context_total", field="slot")
    rankings = [service.rank("u2", ADS, context={"slot": slot}) for slot in ("home", "", None, " home ", "Home")]
    assert [ranking.get("unknown_context") for ranking in rankings] == [None, None, None, None, ["slot"]]
    assert service.get_metric("dien_unknown_context_total", field="slot") == previous_count + 1


def test_guest_impression_needs_an_id(service):
    row = {"item_id": "1", "timestamp": NOW}
    response = service.http.post("/v1/impressions", json={"impressions": [row | {"impression_id": "i"}, row]})
    assert (response.status_code, response.json()["field"]) == (422, "impressions[1].impression_id")


def test_concurrent_scores_equal_sequential_scores(service):
    requests = [(f"u{n}", [str(ad) for ad in range(n % 7, 7 + 9 * (n % 16))]) for n in range(96)]
    sequential = [service.get_ctrs(*request, timestamp=NOW) for request in requests]
    with ThreadPoolExecutor(16) as pool:
        concurrent = list(pool.map(lambda request: service.get_ctrs(*request, timestamp=NOW), requests))
    assert concurrent == [pytest.approx(ctrs, abs=1e-6) for ctrs in sequential]


def test_chunked_request_keeps_scores_aligned_with_ads(service):
    small = service.get_ctrs("u3", ADS, timestamp=NOW)
    scores = service.rank("u3", ADS * 700, timestamp=NOW, timeout_ms=20_000)["scores"]
    assert len(scores) == 8400
    assert max(abs(score["ctr"] - small[score["ad_id"]]) for score in scores) < 1e-6


def test_event_is_visible_immediately_and_deduplicated(service):
    before = service.get_ctrs("clicker", ADS)
    send_events(service, {"user_id": "clicker", "item_id": 5})
    assert service.rank("clicker", ADS)["history_length"] == 1
    assert service.get_ctrs("clicker", ADS)["5"] > before["5"]
    formats = START, START * 1000, "2023-11-14T22:13:20", "2023-11-14T23:13:20+01:00", f"{START}.0"
    send_events(service, *({"user_id": "clicker", "item_id": "7", "timestamp": t, "action": "cart"} for t in formats))
    events = service.http.get("/v1/users/clicker").json()["events"]
    assert events[0] == {"item_id": "7", "timestamp": START * 1000, "action": "cart"}
    assert [event["item_id"] for event in events] == ["7", "5"]


def test_history_ends_before_timestamp_and_flags_truncation(service):
    send_events(service, *({"user_id": "long", "item_id": n, "timestamp": START + n} for n in range(130)))
    assert len(service.http.get("/v1/users/long").json()["events"]) == keys.DEFAULT_CAP
    complete = service.rank("long", ADS, timestamp=START + 60, explain=True)
    assert [event["item_id"] for event in complete["history"]] == [str(n) for n in range(40, 60)]
    assert not complete["degraded"]
    truncated = service.rank("long", ADS, timestamp=START + 35)
    assert (truncated["history_length"], truncated["degraded"]) == (5, True)


def test_explain_returns_attention_and_what_if_stores_nothing(service):
    stored = service.http.get("/v1/users/u4").json()
    ranking = service.rank("u4", ADS, explain=True, top_k=4, what_if=["9"])
    assert ranking["history"][-1]["item_id"] == "9"
    for score in ranking["scores"]:
        sequential = service.rank("u4", [score["ad_id"]], explain=True, what_if=["9"])["scores"][0]
        assert score["attention"] == pytest.approx(sequential["attention"], abs=1e-5)
        assert len(score["attention"]) == len(ranking["history"]) and sum(score["attention"]) == pytest.approx(1, 1e-4)
    assert service.http.get("/v1/users/u4").json() == stored


def test_feature_precedence_is_request_then_catalogue_then_training(service, redis):
    def get_ctr(candidate):
        return service.rank("u5", [candidate], timestamp=NOW)["scores"][0]["ctr"]

    features = {"category": 3, "price": 2.5, "tags": ["a", "b"]}
    trained, inline = get_ctr("149"), get_ctr({"ad_id": "149", "features": features})
    service.http.post("/v1/items", json={"items": [{"item_id": 149, "features": features}]}).raise_for_status()
    assert get_ctr("149") == inline != trained
    assert get_ctr({"ad_id": "149", "features": {"price": 900.5}}) != inline
    redis.client.hdel(keys.ITEMS, "149")
    redis.client.delete(keys.ITEM_CHANGES)
    wait_until(lambda: get_ctr("149") == trained)


def test_item_cache_is_invalidated_by_another_writer(service, redis, tmp_path):
    for name in ("fresh", "fresher"):  # the second is found among the changes, without emptying the cache
        assert service.rank("u6", [name])["unknown_ads"] == [name]
        (tmp_path / "items.csv").write_text(f"item_id,category\n{name},3\n")
        run_cli("load", "--items", tmp_path / "items.csv", "--redis-url", redis.url)
        wait_until(lambda name=name: service.rank("u6", [name])["unknown_ads"] == [])
    assert service.rank("u6", [{"ad_id": "inline", "features": {"category": 3}}])["unknown_ads"] == []


@pytest.mark.parametrize("user_id", ["007", "a/b", "}{x}", "é <script>", "*", "%41"])
def test_user_data_is_stored_under_the_exact_id_until_deleted(service, user_id):
    path = f"/v1/users/{quote(user_id, safe='')}"
    anonymous = service.get_ctrs(user_id, ADS, timestamp=START)
    service.http.put(path, json={"features": {"age": "band-3"}}).raise_for_status()
    send_events(service, {"user_id": user_id, "item_id": "1", "timestamp": START})
    events = [{"item_id": "1", "timestamp": START * 1000}]
    assert service.http.get(path).json() == {"features": {"age": "band-3"}, "events": events}
    assert service.get_ctrs(user_id, ADS, timestamp=START) != anonymous
    service.http.delete(path).raise_for_status()
    assert service.http.get(path).json() == {"features": {}, "events": []}


@pytest.mark.parametrize("guest", [{}, {"user_id": None}, {"user_id": ""}, {"user_id": "undefined"}])
def test_guest_is_ranked_as_a_new_user_and_has_no_keys(service, redis, guest):
    send_events(service, {"user_id": guest.get("user_id") or "", "item_id": "1", "timestamp": START})
    ranking = service.http.post("/v1/rank", json=guest | {"candidates": ADS, "timestamp": NOW}).json()
    assert ranking == service.rank("never seen", ADS, timestamp=NOW)
    assert not redis.client.exists(*(keys.get_user_key(user_id, "events") for user_id in ("", "undefined")))


@pytest.mark.parametrize("user_id", ["undefined", "%FF", "%20"])
def test_invalid_user_id_in_path_returns_422(service, user_id):
    response = service.http.put(f"/v1/users/{user_id}", json={"features": {"age": "band-3"}})
    assert (response.status_code, response.json()["field"]) == (422, "user_id")


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ('{"user_id": "u1"', "body", "Invalid JSON"),
        ("[]", "body", "object"),
        ("[" * 5000, "body", "recursion limit"),
        ('{"user_id": "u1"}', "candidates", "required"),
        ('{"user_id": true, "candidates": ["1"]}', "user_id", "string or a valid integer"),
        ('{"user_id": "a\\nb", "candidates": ["1"]}', "user_id", "control characters"),
        ({"user_id": "x" * 257}, "user_id", "at most 256"),
        ({"candidates": []}, "candidates", "at least 1"),
        ({"candidates": ["1"] * 10_001}, "candidates", "at most 10000"),
        ({"candidates": ["1", 2.5]}, "candidates[1]", "string or a valid integer or an object"),
        ({"candidates": ["1", "a\x1fb"]}, "candidates[1]", "control characters"),
        ({"candidates": [{"bid": 1}]}, "candidates[0].ad_id", "required"),
        ({"candidates": [{"ad_id": "1", "bid": float("nan")}]}, "candidates[0].bid", "finite"),
        ({"candidates": [{"ad_id": "1", "bid": 1}, "2"]}, "candidates[1].bid", "every candidate"),
        ({"candidates": [{"ad_id": "1", "cpa_bid": 1}]}, "candidates[0].cpa_bid", "no conversions"),
        ({"candidates": [{"ad_id": "1", "features": {"hue": 1}}]}, "candidates[0].features.hue", "category, price"),
        ({"candidates": [{"ad_id": "1", "features": {"price": "low"}}]}, "candidates[0].features.price", "number"),
        ({"candidates": ["1", {"ad_id": "1", "features": {"tags": "x" * 2000}}]}, "candidates[1].features", "1024"),
        ({"candidates": [{"ad_id": "1", "colour": "red"}]}, "candidates[0].colour", "not permitted"),
        ({"candidates": [{"ad_id": "1"}, ""]}, "candidates[1]", "at least 1"),
        ({"context": {"page": "home"}}, "context.page", "It has: slot"),
        ({"context": {"slot": {"a": 1}}}, "context.slot", "string"),
        ({"timestamp": "yesterday"}, "timestamp", "ISO 8601"),
        ({"timestamp": -1}, "timestamp", "1970"),
        ({"top_k": 0}, "top_k", "greater than or equal to 1"),
        ({"topk": 3}, "topk", "not permitted"),
        ({"context": {"a": [None] * 190_000}}, "body", "10000 values"),
        ({f"k{n}": 0 for n in range(190_000)}, "body", "10000 values"),
        ({"candidates": ["1"] * 9000 + [{"ad_id": "1", "bid": -1}]}, "candidates[9000].bid", "greater"),
        ({"candidates": ["1", {"ad_id": "1", "features": {"tags": [0] * 11_000}}]}, "candidates[1]", "10000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_request_returns_422_with_field_path(service, body, field, cause):
    content = body if isinstance(body, str) else json.dumps({"user_id": "u1", "candidates": ["1"]} | body)
    response = service.http.post("/v1/rank", content=content)
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert response.json()["field"] == field and cause in response.json()["detail"]


@pytest.mark.parametrize("invalid", [{"item_id": "2", "timestamp": time.time() + 3 * 86_400}, {"action": "view"}])
def test_batch_with_an_invalid_event_stores_nothing(service, invalid):
    events = [{"user_id": "half", "item_id": "1"}, {"user_id": "half", **invalid}]
    response = service.http.post("/v1/events", json={"events": events})
    assert response.status_code == 422 and response.json()["field"].startswith("events[1].")
    assert service.http.get("/v1/users/half").json()["events"] == []


def test_write_response_lists_unread_features(service):
    event = {"user_id": "speller", "item_id": "1", "timestamp": NOW}
    responses = [
        service.http.post("/v1/events", json={"events": [event | {"action": "view", "features": {"price": 1}}]}),
        service.http.post("/v1/events", json={"events": [{"user_id": "speller", "features": {"price": 1, "hue": 2}}]}),
        service.http.post("/v1/impressions", json={"impressions": [event | {"context": {"slot": 1, "sloot": 1}}]}),
        service.http.post("/v1/items", json={"items": [{"item_id": "x", "features": {"categry": 1, "price": 2}}]}),
        service.http.put("/v1/users/speller", json={"features": {"aeg": 1}}),
        service.http.put("/v1/users/speller", json={"features": {"age": 1}}),
    ]
    assert [response.json().get("unread") for response in responses] == [
        ["price"],
        ["hue"],
        ["sloot"],
        ["categry"],
        ["aeg"],
        None,
    ]


def test_history_tolerates_clock_skew_and_excludes_future_events(service):
    now = int(time.time() * 1000)
    future = [{"user_id": "early", "item_id": n, "timestamp": now + 23 * 3_600_000 + n} for n in range(100)]
    send_events(service, *future, {"user_id": "early", "item_id": "real", "timestamp": now + 50_000})
    ranking = service.rank("early", ADS, explain=True)
    assert [event["item_id"] for event in ranking["history"]] == ["real"] and not ranking["degraded"]
    assert service.rank("early", ADS, explain=True, timestamp=ranking["timestamp"]) == ranking


def test_chunked_validation_gives_the_same_scores(service):
    ads = [{"ad_id": 10**30 + n, "features": {"price": n / 7, "tags": ["a", "b"]}} for n in range(3000)]
    fields = {"timestamp": NOW, "timeout_ms": 30_000}
    large = service.get_ctrs("u1", ads, **fields)
    assert len(large) == 3000
    for ad, ctr in service.get_ctrs("u1", ads[::100], **fields).items():
        assert large[ad] == pytest.approx(ctr, abs=1e-6)


def test_oversized_body_returns_413_before_upload(service):
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert service.http.post("/v1/rank", json={"candidates": [0] * LIMITS["body_values"]}).status_code == 413
    chunks = (b" " * 65536 for _ in range(LIMITS["body_bytes"] // 65536 + 1))
    assert service.http.post("/v1/events", content=chunks).status_code == 413


def test_expired_timeout_returns_504(service):
    response = service.http.post("/v1/rank", json={"user_id": "u1", "candidates": ADS * 800, "timeout_ms": 0.01})
    assert response.status_code == 504 and "timeout_ms" in response.json()["detail"]


def test_unknown_path_and_method_return_problem_details(service):
    for response, status in ((service.http.get("/v2/rank"), 404), (service.http.get("/v1/rank"), 405)):
        assert (response.json()["status"], response.headers["content-type"]) == (status, "application/problem+json")


def test_request_id_is_echoed_only_when_valid(service):
    assert service.http.get("/v1/model", headers={"x-request-id": "abc-1"}).headers["x-request-id"] == "abc-1"
    assert {"request_id": "abc-1", "route": "model", "status": 200}.items() <= service.read_log()[-1].items()
    assert "<" not in service.http.get("/v1/model", headers={"x-request-id": "<b>"}).headers["x-request-id"]


def test_metrics_count_stages_and_missing_features_without_ids(service):
    metric_labels = [
        ("dien_unknown_ads_total", {}),
        ("dien_missing_features_total", {"field": "price"}),
        ("dien_missing_features_total", {"field": "slot"}),
        ("dien_rankings_total", {"history": "empty"}),
        ("dien_stage_duration_seconds_count", {"stage": "inference"}),
        ("dien_request_duration_seconds_count", {"route": "rank", "status": "200"}),
    ]
    before = [service.get_metric(name, **labels) for name, labels in metric_labels]
    service.rank("secret-user", ["1", "secret-ad"])
    assert [service.get_metric(name, **labels) for name, labels in metric_labels] == [count + 1 for count in before]
    text = service.http.get("/metrics").text
    assert "secret" not in text and 'le="0.0001"' in text


def test_model_endpoint_describes_the_version_and_docs_use_no_cdn(service):
    model = service.http.get("/v1/model").json()
    assert (model["kind"], model["device"], model["limits"]["history"]) == ("dien", "cpu", 20)
    assert set(model["features"]) == {"item", "action", "profile", "context", "time"}
    assert model["validation"]["auc"] > 0.6
    assert any("runs on cpu (chosen by --device auto)" in entry["message"] for entry in service.read_log())
    assert "https://" not in service.http.get("/docs").text


def test_openapi_documents_errors_and_examples_for_every_endpoint(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    operations = [operation for path, methods in paths.items() if "/v1/" in path for operation in methods.values()]
    assert len(operations) > 8
    for operation in operations:
        for status in (401, 403, 422, 503):
            assert operation["responses"][str(status)]["content"]["application/problem+json"]["example"]["detail"]
        assert all(parameter["examples"] for parameter in operation.get("parameters", ()))


@pytest.mark.parametrize(
    "headers", [{"origin": "https://other.example"}, {"sec-fetch-site": "cross-site"}, {"host": "rebound.example"}]
)
def test_cross_origin_requests_return_403(service, headers):
    assert service.http.get("/v1/users/u1", headers=headers).status_code == 403
    assert service.http.post("/v1/events", json={"events": []}, headers=headers).status_code == 403
    assert service.http.get("/v1/users/u1", headers={"origin": service.url}).status_code == 200
