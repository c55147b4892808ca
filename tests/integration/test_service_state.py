"""After any posts, loads, deletions and losses, a ranking equals `dien score` or is flagged.

Each worker runs in this process, with caches and connections of its own.
"""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from random import Random

import httpx
import pandas as pd
import pytest

import dien_ctr
from dien_core.cores import get_usable_cores
from dien_core.limits import DAY_MS
from dien_core.timestamps import get_now_ms
from dien_engine.registry import ModelRegistry
from dien_service import service
from dien_service.catalogue import count_cache
from dien_service.monitoring import metrics
from dien_service.settings import Settings
from dien_service.web.app import create_app
from dien_store import aggregator, counts, keys
from dien_store.connection import connect
from dien_store.store import Store
from tests.support.store import count_pending, make_row

USERS, ITEMS, ACTIONS = ["u1", "u2", "u3", "é/4"], [str(n) for n in range(8)] + ["new"], ["view", "cart"]
MINUTE = 60_000


@asynccontextmanager
async def start_worker(models, url):
    settings = Settings(model=models, timeout_ms=30_000, max_queue_ms=30_000)
    async with connect(url, 10) as connection, service.start_service(settings, Store(connection)) as running:
        transport = httpx.ASGITransport(create_app(running))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            http.service = running
            yield http


async def wait_for_poll(http):
    """Return once the worker has completed a poll of Redis that began after this call."""
    models, ends = http.service.models, asyncio.Queue()
    check = models.check_store

    async def check_and_signal():
        await check()
        ends.put_nowait(None)

    models.check_store = check_and_signal
    async with asyncio.timeout(30):
        await ends.get(), await ends.get()
    del models.check_store


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(service, "CATALOGUE_POLL_SECONDS", 0.03)
    monkeypatch.setattr(count_cache, "_MAX_TTL_SECONDS", 0)
    monkeypatch.setattr(counts, "MAX_LAG_SECONDS", 0)
    monkeypatch.setattr(aggregator, "HEARTBEAT_SECONDS", 0.1)


def load_rows(url, **options):
    tables = {
        name: pd.DataFrame(rows)
        for name, rows in options.items()
        if name in ("events", "items", "users", "impressions")
    }
    return asyncio.to_thread(dien_ctr.load, redis_url=url, **options | tables)


async def post_rank(http, user_id="u1", **fields):
    return await http.post("/v1/rank", json={"user_id": user_id, "candidates": ITEMS, **fields})


class ReferenceState:
    """Random operations on the service, and the tables whose `dien score` it must equal.

    A field's counts follow the current catalogue. A deleted user's rows that were counted, or that are loaded again,
    stay in the ads' counts, as if they were another user's.
    """

    def __init__(self, rng, models, redis, workers, fields):
        self.rng, self.models, self.redis, self.workers, self.fields = rng, models, redis, workers, fields
        self.logs, self.items, self.users = {"events": [], "impressions": []}, {}, {}
        self.deletions, self.batches, self.start = {}, [], get_now_ms()

    def pick_worker(self):
        return self.rng.choice(self.workers)

    def draw_batch(self, kind, user, count):
        rng, rows = self.rng, []
        for _ in range(count):
            time = self.start + rng.choice([-9000, -3000, -600, -30, -4, -4, 600]) * MINUTE + 7 * rng.randrange(40)
            row = {"user_id": user, "item_id": rng.choice(ITEMS), "timestamp": time}
            if kind == "events":
                row["action"] = ACTIONS[time % 2]
            else:
                row["clicked"] = rng.random() < 0.2
                if user in ("", "u2"):
                    row["impression_id"] = f"{user}{time}-{rng.randrange(3)}"
            rows.append(row)
        self.batches.append((kind, rows))
        return kind, rows

    def pick_batch(self, is_repeat):
        if is_repeat and self.batches:
            return self.rng.choice(self.batches)
        return self.draw_batch(*map(self.rng.choice, (list(self.logs), [*USERS, ""], [1, 5, 200])))

    def is_retained(self, row):
        deleted_at, future_times = self.deletions.get(row["user_id"], (0, ()))
        return row["timestamp"] >= deleted_at and row["timestamp"] not in future_times

    def build_tables(self):
        tables = {
            kind: [row if self.is_retained(row) else row | {"user_id": f"was {row['user_id']}"} for row in rows]
            for kind, rows in self.logs.items()
        }
        tables["items"] = [{"item_id": item} | features for item, features in self.items.items()]
        return tables | {"users": [{"user_id": user} | profile for user, profile in self.users.items()]}

    async def post_batch(self, is_repeat=False):
        kind, rows = self.pick_batch(is_repeat)
        unread = {"features": {"category": self.rng.randrange(2)}} if kind == "events" and not is_repeat else {}
        reply = await self.pick_worker().post(f"/v1/{kind}", json={kind: [row | unread for row in rows]})
        self.logs[kind] += (accepted := list(filter(self.is_retained, rows)))
        assert reply.json()["stored"] == len(accepted)

    async def repeat_batch(self):
        await self.post_batch(is_repeat=True)

    async def load_batch(self):
        kind, rows = self.pick_batch(is_repeat=self.rng.random() < 0.5)
        rows = rows + self.draw_batch(kind, "u1", 1)[1]  # the reader rejects a table of guests alone
        await load_rows(self.redis.url, **{kind: rows}, event_fields=self.fields)
        self.logs[kind] += rows

    async def delete_user(self):
        user = self.rng.choice(USERS[1:])
        (await self.pick_worker().delete(f"/v1/users/{user}")).raise_for_status()
        times = {row["timestamp"] for rows in self.logs.values() for row in rows if row["user_id"] == user}
        self.deletions[user] = get_now_ms(), times
        self.users.pop(user, None)

    async def put_user(self, user=None):
        user, profile = user or self.rng.choice(USERS), {"age": f"band-{self.rng.randrange(3)}"}
        (await self.pick_worker().put(f"/v1/users/{user}", json={"features": profile})).raise_for_status()
        self.users[user] = profile

    async def put_item(self, item=None):
        item, features = item or self.rng.choice(ITEMS), {"category": str(self.rng.randrange(3))}
        body = {"items": [{"item_id": item, "features": features}]}
        (await self.pick_worker().post("/v1/items", json=body)).raise_for_status()
        self.items[item] = features

    async def delete_item(self):
        (await self.pick_worker().delete(f"/v1/items/{(item := self.rng.choice(ITEMS[1:]))}")).raise_for_status()
        self.items.pop(item, None)

    async def swap_model(self):
        ModelRegistry(self.models).promote(self.rng.choice(ModelRegistry(self.models).list_versions()))
        for http in self.workers:
            await http.service.models.update()

    async def stall_aggregators(self):
        """Members whose heartbeats have stopped own most partitions until they time out."""
        self.redis.client.zadd(keys.AGGREGATORS, {f"dead-{n}": self.redis.client.time()[0] + 600 for n in range(50)})
        await asyncio.sleep(3 * aggregator.HEARTBEAT_SECONDS)
        for _ in range(3):
            await self.post_batch()
        await self.compare_scores(allow_degraded=True)
        self.redis.client.zadd(keys.AGGREGATORS, {f"dead-{n}": 0 for n in range(50)})

    async def flush_and_reload(self):
        tables = self.build_tables()
        self.redis.client.flushall()
        self.logs, self.deletions, self.batches = {kind: tables[kind] for kind in self.logs}, {}, []
        await load_rows(self.redis.url, events=tables.pop("events"), event_fields=self.fields, change_fields=True)
        await asyncio.gather(*map(wait_for_poll, self.workers))
        assert (await post_rank(self.pick_worker())).json()["degraded"]
        await load_rows(self.redis.url, **tables)

    async def compare_scores(self, allow_degraded=False):
        """Return how many rankings had live counts and a full history."""
        async with asyncio.timeout(120):
            while True:
                await asyncio.gather(*map(wait_for_poll, self.workers))
                views = [http.service.store.counts for http in self.workers]
                if allow_degraded or all(not each.is_lagging and each.ready_fields >= {*each.fields} for each in views):
                    break
        config = ModelRegistry(self.models).open_live().manifest.config
        context = {"slot": "home"} if config.context else {}
        requests = [(http, user, when) for http in self.workers for user in USERS for when in (None, get_now_ms())]
        rankings = [
            (user, (await post_rank(http, user, timestamp=when, context=context)).json())
            for http, user, when in requests
        ]
        pairs = pd.DataFrame(
            {"user_id": user, "item_id": score["ad_id"], "timestamp": ranking["timestamp"], "served": score["ctr"]}
            | {"degraded": ranking["degraded"]}
            | context
            for user, ranking in rankings
            for score in ranking["scores"]
        )
        tables = {name: pd.DataFrame(rows) for name, rows in self.build_tables().items()}
        expected = dien_ctr.Model(self.models).score(pairs=pairs.drop(columns=["served", "degraded"]), **tables)
        assert allow_degraded or not pairs.degraded.any()
        assert pairs.served[~pairs.degraded].tolist() == pytest.approx(expected[~pairs.degraded].tolist(), abs=1e-5)
        return sum(each["live_counts"] and each["history_length"] == config.max_history for _, each in rankings)


@pytest.mark.parametrize("fields", [["action"], []], ids=["action loaded", "action only posted"])
def test_random_operations_on_two_workers_equal_dien_score_or_are_flagged(ads, models, redis_server, fields):
    if fields:  # the model of the ads, besides the shop's, which reads no action
        version = ModelRegistry(ads.directory / "models").open_live()
        ModelRegistry(models).promote(shutil.copytree(version.path, models / version.name).name)

    async def main():
        await load_rows(url := redis_server.url)
        async with start_worker(models, url) as first, start_worker(models, url) as second:
            state, full_count = ReferenceState(Random(len(fields)), models, redis_server, [first, second], fields), 0
            for item in ITEMS[:-1]:
                await state.put_item(item)
            await state.put_user("u1")
            for kind in state.logs:
                state.batches.clear()
                state.draw_batch(kind, "u1", 200)  # over the cap
                await state.repeat_batch()
            steps = [state.post_batch] * 5 + [state.repeat_batch, state.load_batch, state.put_item] * 2
            steps += state.delete_user, state.put_user, state.delete_item, state.swap_model
            for fault in (state.post_batch, state.stall_aggregators, state.flush_and_reload, state.post_batch):
                for step in state.rng.sample(steps * 2, 20):
                    await step()
                await fault()
                full_count += await state.compare_scores()
            assert full_count

    asyncio.run(main())


def test_ranking_is_degraded_while_redis_lacks_what_the_model_reads(ads, redis_server, caplog):
    url, events = redis_server.url, [{"user_id": "u1", "item_id": "1", "timestamp": get_now_ms() - 1, "action": "view"}]

    async def main():
        async with start_worker(ads.directory / "models", url) as http:

            async def get_state():
                await wait_for_poll(http)
                return (reply := await post_rank(http)).json().get("degraded", reply.status_code)

            assert (await post_rank(http)).json()["degraded"] and "`dien load` alone" in caplog.text
            with pytest.raises(dien_ctr.Error, match="change_fields"):
                await load_rows(url, events=events, event_fields=[])
            await load_rows(url, events=events)  # the served model's event fields are the default
            assert await get_state() is True and "the users' age" in caplog.text
            with pytest.raises(dien_ctr.Error, match="the users' age"):
                await load_rows(url, users=[{"user_id": "u1", "town": "x"}])
            await load_rows(url, users=[{"user_id": "u1", "age": "band-1"}])
            assert await get_state() is False

            for fields, degraded in (([], True), (["action"], False)):
                await load_rows(url, events=events, event_fields=fields, change_fields=True)
                assert await get_state() is degraded
                [event] = (await http.get("/v1/users/u1")).json()["events"]
                assert ("action" in event) == bool(fields)

            redis_server.client.flushall()
            assert (await post_rank(http)).status_code == await get_state() == 503
            await load_rows(url)
            assert await get_state() is False

    asyncio.run(main())


def test_ranking_is_degraded_for_ads_with_a_row_too_old_to_verify(shop, redis_server):
    start = (get_now_ms() // DAY_MS - 7) * DAY_MS
    old_day = [make_row("u1", "1", start + n * MINUTE + 1) for n in (0, 2)]
    others = pd.DataFrame({"user_id": "u2", "item_id": "2", "timestamp": get_now_ms() - 3 * MINUTE, "clicked": [0]})

    async def main():
        await load_rows(url := redis_server.url)
        async with start_worker(shop / "models", url) as http:

            async def list_degraded_ads(events=()):
                await http.post("/v1/events", json={"events": events})
                await count_pending(http.service.store)
                await wait_for_poll(http)
                replies = {ad: (await post_rank(http, candidates=[ad])).json() for ad in "12"}
                return [ad for ad, reply in replies.items() if reply["degraded"] and reply["live_counts"]]

            await load_rows(url, impressions=others.assign(weight=10**6))
            await list_degraded_ads(old_day)
            for time in (start + 3 * DAY_MS, get_now_ms() - 3 * MINUTE):
                await list_degraded_ads([make_row("u1", "1", time)])
            await load_rows(url, events=old_day)
            assert await list_degraded_ads() == []
            assert await list_degraded_ads([make_row("u3", "1", start + MINUTE)]) == ["1"]
            await load_rows(url)
            assert await list_degraded_ads() == []

    asyncio.run(main())


def test_history_truncated_by_a_lower_cap_is_degraded_until_its_events_are_loaded(shop, redis_server):
    url = redis_server.url
    events = [{"user_id": "u1" if n < 9 else "u2", "item_id": "1", "timestamp": 10**9 + n} for n in range(11)]

    async def main():
        await load_rows(url, events=events, history_cap=5)
        await load_rows(url, history_cap=100)
        async with start_worker(shop / "models", url) as http:

            async def get_state(user):
                await wait_for_poll(http)
                return (reply := (await post_rank(http, user)).json())["history_length"], reply["degraded"]

            assert (await get_state("u1"), await get_state("u2")) == ((5, True), (2, False))
            await load_rows(url, events=events)
            assert await get_state("u1") == (9, False)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
    ids=json.dumps,
)
def test_cgroup_quota_limits_usable_cores(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert get_usable_cores(tmp_path) == (1 if limited else 64)


@pytest.mark.parametrize("time_gaps", [True, False])
def test_clamped_metric_counts_only_models_with_time_gaps(shop, redis_server, time_gaps):
    def count_clamped(model):
        metrics.flush_buffers()
        return metrics.CLAMPED.labels(model.name)._value.get()

    async def main():
        async with start_worker(shop / "models", redis_server.url) as http:
            live = http.service.models.live
            live.config, before = live.config.model_copy(update={"time_gaps": time_gaps}), count_clamped(live)
            await http.post("/v1/events", json={"events": [{"user_id": "u1", "item_id": "1", "timestamp": 10**9}]})
            assert (await post_rank(http)).json()["history_length"] == 1
            assert count_clamped(live) - before == time_gaps

    asyncio.run(main())
