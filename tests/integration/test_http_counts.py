"""Live counts through a real service: it scores as `dien score` does, and says when it did without them."""

import json
import shutil
import time
from itertools import count

import numpy as np
import pandas as pd
import pytest

import dien_ctr
from dien_core.timestamps import get_now_ms
from dien_engine.registry import ModelRegistry
from harness.conversions import simulate_conversions
from harness.feedback import wait_until_counted
from harness.processes import NO_TIMEOUTS, RedisServer, ServiceProcess, wait_until
from tests.support.cli import run_cli
from tests.support.store import make_row
from tests.support.versions import copy_version

ADS = [str(n) for n in range(0, 150, 11)] + ["never seen"]
MINUTE = 60_000
CONTEXT = {"slot": "home"}


@pytest.fixture(scope="module")
def log(ads):
    """The ad log, moved so that its impressions end three minutes ago."""
    names = "events", "items", "users", "impressions"
    tables = {name: pd.read_csv(ads.directory / f"{name}.csv", dtype={"item_id": str}) for name in names}
    end = tables["impressions"].timestamp.max()
    for name in ("events", "impressions"):
        table = tables[name][tables[name].timestamp <= end]
        tables[name] = table.assign(timestamp=(table.timestamp - end) * 1000 + get_now_ms() - 3 * MINUTE)
    busy = tables["impressions"].nlargest(400, "timestamp").index
    tables["impressions"].loc[busy, "user_id"] = "u1"  # more rows than count, and than are kept
    for name in ("events", "impressions"):
        tables[name].loc[tables[name].index[::50], "user_id"] = ""  # guests
    return tables


@pytest.fixture(scope="module")
def service(ads, log, tmp_path_factory):
    log["impressions"].to_csv(file := tmp_path_factory.mktemp("log") / "shown.csv", index=False)
    with RedisServer() as redis:
        run_cli("load", "--impressions", file, "--redis-url", redis.url)
        dien_ctr.load(**log | {"impressions": None}, event_fields=["action"], redis_url=redis.url)
        with ServiceProcess(ads.directory / "models", redis.url, "--workers", 2, *NO_TIMEOUTS) as process:
            wait_until(lambda: process.get_metric("dien_model_workers") == 2)
            process.redis = redis
            yield process


def score_offline(models, tables, user_id, ranking):
    ids = [score["ad_id"] for score in ranking["scores"]]
    pairs = pd.DataFrame({"user_id": user_id, "item_id": ids, "timestamp": ranking["timestamp"]} | CONTEXT)
    return pytest.approx(dien_ctr.Model(models).score(pairs=pairs, **tables).tolist(), abs=1e-5)


def get_ctrs(ranking):
    return [score["ctr"] for score in ranking["scores"]]


def post_impressions(service, *rows):
    assert service.http.post("/v1/impressions", json={"impressions": rows}).json() == {"stored": len(rows)}


@pytest.mark.parametrize(("user_id", "timed"), [("u1", False), ("u2", True), ("", False)])
def test_http_scores_equal_dien_score_with_counts(ads, log, service, user_id, timed):
    ranking = service.rank(user_id, ADS, context=CONTEXT, **({"timestamp": get_now_ms() - MINUTE} if timed else {}))
    assert ranking["live_counts"] and get_ctrs(ranking) == score_offline(
        ads.directory / "models", log, user_id, ranking
    )
    assert service.rank(user_id, ADS, context=CONTEXT, timestamp=ranking["timestamp"]) == ranking


@pytest.mark.parametrize("minutes", [-60, 60 * 24 * 60], ids=["a past timestamp", "a stopped feed"])
def test_rank_disables_live_counts_when_counts_are_unavailable(ads, log, service, minutes):
    before = service.get_metric("dien_rankings_without_counts_total")
    ranking = service.rank("u3", ADS, context=CONTEXT, timestamp=get_now_ms() + minutes * MINUTE)
    assert not ranking["live_counts"]
    wait_until(lambda: service.get_metric("dien_rankings_without_counts_total") == before + 1)
    assert get_ctrs(ranking) == score_offline(ads.directory / "models", log | {"impressions": None}, "u3", ranking)


def test_event_only_model_has_counts_at_the_end_of_a_loaded_log(shop, redis_server):
    tables = {"events": shop / "events.csv", "items": shop / "items.csv"}
    dien_ctr.load(**tables, redis_url=redis_server.url)
    end, ids = (
        int(pd.read_csv(tables["events"]).timestamp.max()),
        ModelRegistry(shop / "models").open_live().load_item_ids(),
    )
    with ServiceProcess(shop / "models", redis_server.url) as service:
        ranking = service.rank("shopper-1", ids, timestamp=end + 1)
    assert ranking["live_counts"] and get_ctrs(ranking) == score_offline(shop / "models", tables, "shopper-1", ranking)


def test_inline_features_have_the_counts_of_their_values(service):
    def get_ctr(candidate):
        return service.get_ctrs("u4", [candidate], timestamp=now)["inline"]

    now, features = get_now_ms(), {"category": 3, "tags": "a"}
    plain, inline = get_ctr("inline"), get_ctr({"ad_id": "inline", "features": features})
    assert get_ctr("inline") == plain != inline
    service.http.post("/v1/items", json={"items": [{"item_id": "inline", "features": features}]}).raise_for_status()
    wait_until(lambda: get_ctr("inline") == inline)


def count_hmget_calls(service):
    return service.redis.client.info("commandstats")["cmdstat_hmget"]["calls"]


def test_warm_ranking_of_a_new_version_reads_only_the_user(ads, service, tmp_path):
    registry, now = ModelRegistry(shutil.copytree(ads.directory / "models", tmp_path / "models")), get_now_ms()
    wait_until_counted(service.redis.url)
    with ServiceProcess(registry.path, service.redis.url, *NO_TIMEOUTS) as single:
        first = single.rank("u1", ADS, timestamp=now)
        registry.promote(name := copy_version(registry.open_live(), registry.path / "20990101-000000-0000").name)
        wait_until(lambda: single.http.get("/v1/model").json()["version"] == name)
        calls_before = count_hmget_calls(service)
        assert get_ctrs(single.rank("u1", ADS, timestamp=now)) == get_ctrs(first) and first["live_counts"]
        assert count_hmget_calls(service) == calls_before


def test_feedback_reaches_every_worker_but_a_click_under_a_minute_old_does_not_count(service):
    now, user_numbers = get_now_ms(), count()

    def sample_scores():  # each on a new connection, which either worker may accept
        body, headers = {"user_id": "fan", "candidates": ["fresh"], "timestamp": now}, {"connection": "close"}
        return {get_ctrs(service.http.post("/v1/rank", json=body, headers=headers).json())[0] for _ in range(12)}

    def make_clicks(timestamp):
        return [make_row(f"v{next(user_numbers)}", "fresh", timestamp, clicked=True) for _ in range(50)]

    [first] = wait_until(lambda: len(scores := sample_scores()) == 1 and scores)
    post_impressions(service, *make_clicks(now - 5 * MINUTE))
    [second] = wait_until(lambda: len(scores := sample_scores()) == 1 and first not in scores and scores)
    post_impressions(service, *make_clicks(now - MINUTE + 1), make_row("fan", "fresh", now - MINUTE + 1, clicked=True))
    wait_until_counted(service.redis.url)
    calls_before, scores = count_hmget_calls(service), set()
    wait_until(lambda: scores.update(sample_scores()) or count_hmget_calls(service) > calls_before)
    assert scores | sample_scores() == {second}


def test_metrics_count_each_distinct_row_once_under_a_served_version(service):
    version, now = service.http.get("/v1/model").json()["version"], get_now_ms()
    rows = [make_row("m", n, now, model_version=version, ctr=0.25, cvr=0.5) for n in range(4)]
    outcomes = rows[0] | {"clicked": True, "bid": 2}, rows[1] | {"conversion_timestamp": now + 1, "cpa_bid": 30}
    for _ in range(2):
        post_impressions(service, *outcomes, *rows, make_row("", 1, now, impression_id="r", model_version="secret"))
    wait_until_counted(service.redis.url)
    expected = {"impressions": 4, "clicks": 2, "conversions": 1, "predicted_clicks": 1, "predicted_conversions": 1}
    wait_until(lambda: service.get_metric("dien_revenue_total", version=version) == 32)
    wait_until(lambda: service.get_metric("dien_impressions_total", version=version) == 4)
    wait_until(lambda: service.get_metric("dien_impressions_total", version="other"))
    assert {name: service.get_metric(f"dien_{name}_total", version=version) for name in expected} == pytest.approx(
        expected
    )
    assert "secret" not in service.http.get("/metrics").text
    user = service.http.get("/v1/users/m").json()
    assert user["impressions"] == [{"item_id": str(n), "timestamp": now, "clicked": n < 2} for n in range(4)]
    assert user["conversions"] == [{"item_id": "1", "timestamp": now + 1, "clicked": True}]


def test_replayed_conversions_and_clicks_as_events_equal_dien_score(redis_server, tmp_path):
    """The model is trained on impressions alone. The last rows are posted, and ranked at once."""
    simulated = simulate_conversions(12_000, mean_delay_hours=6, days=4, user_count=60)
    log, items = simulated.tables["impressions"].drop(columns="slot"), simulated.tables["items"]
    log = log.assign(user_id=log.user_id.astype(str).where(log.index % 7 > 0, ""), impression_id=log.index.astype(str))
    dien_ctr.train(impressions=log, items=items, out=tmp_path, model="mean", epochs=1, max_history=20)
    dien_ctr.load(impressions=log[:-1500], items=items, redis_url=redis_server.url)
    now, tables = int(log.timestamp.max()), {"impressions": log, "items": items}
    with ServiceProcess(tmp_path, redis_server.url, *NO_TIMEOUTS) as service:
        post_impressions(service, *json.loads(log[-1500:].to_json(orient="records")))
        wait_until(lambda: not service.rank("1", ["1"], timestamp=now)["degraded"])
        for user_id in ("1", "2", ""):
            ranking = service.rank(user_id, list(range(40)), timestamp=now)
            scores = pd.DataFrame(ranking["scores"])
            pairs = pd.DataFrame({"user_id": user_id, "item_id": scores.ad_id, "timestamp": now})
            expected = dien_ctr.Model(tmp_path).score(pairs=pairs, **tables, with_cvr=True)
            assert ranking["live_counts"] and ranking["history_length"] == (20 if user_id else 0)
            np.testing.assert_allclose(scores[["ctr", "cvr"]], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "bad", [{"timestamp": None}, {"timestamp": time.time() + 3 * 86_400}, {"ctr": 1.5}, {"position": -1}, {"seen": 1}]
)
def test_batch_with_one_invalid_impression_stores_nothing(service, bad):
    good = {"user_id": "half", "item_id": "1", "timestamp": get_now_ms()}
    reply = service.http.post("/v1/impressions", json={"impressions": [good, good | bad]})
    assert (reply.status_code, reply.json()["field"]) == (422, f"impressions[1].{next(iter(bad))}")
    assert "impressions" not in service.http.get("/v1/users/half").json()


@pytest.mark.parametrize(("length", "counted"), [(0, True), (1, True), (20, True), (26, True), (21, False)])
def test_effect_equals_the_difference_between_rankings_with_and_without_the_event(ads, log, service, length, counted):
    def create_user(name, history):
        events = [event | {"user_id": f"{name} of {length}"} for event in history]
        service.http.post("/v1/events", json={"events": events}).raise_for_status()
        post_impressions(service, {"user_id": f"{name} of {length}", "item_id": "11", "timestamp": now - 70 * MINUTE})
        return f"{name} of {length}"

    now = get_now_ms() - (0 if counted else 60 * MINUTE)
    history = [{"item_id": ADS[n % 9], "timestamp": now - 1000 * (length - n) ** 2} for n in range(length)]
    full_user, *others = [create_user(n, history[:n] + history[n + 1 :]) for n in [length, *range(length)[-20:]]]
    fields = {"timestamp": now, "context": CONTEXT, "timeout_ms": 20_000}
    with dien_ctr.Client(service.url) as client:

        def effects_match():  # once every worker has the counts of these writes
            ranking = client.rank(full_user, ADS, effects=True, top_k=9, **fields)
            plain, without = (
                service.get_ctrs(full_user, ADS, **fields),
                [service.get_ctrs(each, ADS, **fields) for each in others],
            )
            return ranking.history == history[-20:] and all(
                score.effects == pytest.approx([plain[score.ad_id] - each[score.ad_id] for each in without], abs=1e-5)
                for score in ranking.scores
            )

        wait_until(effects_match)
        ranking = client.rank(full_user, ADS, effects=True, **fields)
    assert ranking.live_counts == counted and ranking.scores[0].attention is None
    if counted:
        events = (
            pd.concat([log["events"], pd.DataFrame(history).assign(user_id=full_user)]) if history else log["events"]
        )
        scores = {"timestamp": now, "scores": [vars(score) for score in ranking.scores]}
        tables = log | {"events": events, "impressions": None}
        uncounted = [score.ctr - score.counts_effect for score in ranking.scores]
        assert uncounted == score_offline(ads.directory / "models", tables, full_user, scores)
    else:
        assert ranking.scores[0].counts_effect is None
