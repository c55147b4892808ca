"""One suite for the store on a plain server, on one with TLS and a password, and on a cluster."""

import asyncio
import re
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from redis.asyncio import RedisCluster

import dien_ctr
from dien_core.errors import UserError
from dien_core.timestamps import get_now_ms
from dien_ctr.loading import load_tables
from dien_model.data.logs import Sources
from dien_model.features.text import pack_features
from dien_service import ingestion
from dien_store import impression_history, keys
from dien_store.aggregator import Aggregator
from dien_store.connection import RedisStoreError, connect
from dien_store.store import Store, UserRecord
from dien_tables import ReadOptions
from harness.processes import RedisServer, find_free_port, start_redis_cluster, start_replicated_redis
from harness.simulate import START, write_csv
from tests.support.store import count_pending, make_row, run_scenario


@pytest.fixture(scope="module", params=["plain", "tls and password", "cluster"])
def url(request, tmp_path_factory):
    with ExitStack() as stack:
        if request.param == "plain":
            yield stack.enter_context(RedisServer()).url
        elif request.param == "cluster":
            yield stack.enter_context(start_redis_cluster())[0].url
        else:
            directory, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), find_free_port()
            authority.cert_pem.write_to_path(directory / "ca.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
                pem := directory / "server.pem"
            )
            tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
            stack.enter_context(RedisServer(*tls, "--requirepass", "s3cret"))
            yield f"rediss://:s3cret@127.0.0.1:{port}?ssl_ca_certs={directory / 'ca.pem'}"


def encode_events(times, item="a"):
    return [keys.encode_event(time, item) for time in times]


events = st.tuples(st.integers(0, 30), st.sampled_from(["a", "ab", "B", "é", "a b", "%s"]))


@given(
    st.lists(st.dictionaries(st.sampled_from(["u", "}{", "{u}", "v:events"]), st.lists(events, min_size=1)), max_size=4)
)
def test_history_has_the_latest_distinct_events_for_any_order_and_repeats(url, batches):
    async def run_steps(store, _):
        await store.contents.read(cap=7)
        sent = {}
        for batch in batches + batches[:1]:
            rows = [{"user_id": user, "timestamp": at, "item_id": item} for user in batch for at, item in batch[user]]
            await ingestion.add_events(store, rows)
            for user, each in batch.items():
                sent.setdefault(user, set()).update(each)
        for user, each in sent.items():
            stored = (await store.get_user(user)).events
            assert list(zip(keys.parse_timestamps(stored), keys.item_ids(stored), strict=True)) == sorted(each)[-7:]

    run_scenario(url, run_steps)


def test_failed_read_leaves_no_reply_for_the_next_reader(url):
    async def run_steps(store, client):
        await store.add_events({user: encode_events([1], user) for user in ("first", "second")})
        await client.set(keys.get_user_key("broken", "events"), "not a set")
        failed, _ = await asyncio.gather(store.get_user("broken"), store.get_user("first"), return_exceptions=True)
        assert isinstance(failed, RedisStoreError) and "rejected" in str(failed)
        assert keys.item_ids((await store.get_user("second"))[0]) == ["second"]

    run_scenario(url, run_steps)


def test_history_keeps_its_compact_encoding_after_a_large_batch(url):
    async def run_steps(store, client):
        await store.add_events({"u": encode_events(range(START * 1000, START * 1000 + 5000), "B00TLEMSVK")})
        assert len((await store.get_user("u"))[0]) == 100
        assert await client.memory_usage(keys.get_user_key("u", "events")) <= 4000

    run_scenario(url, run_steps)


def test_each_write_renews_the_user_ttl_and_the_catalogue_has_none(url):
    async def run_steps(store, client):
        await store.put_items({"a": ""})
        await store.users.put_profiles({"u": "p"})
        user_keys = [keys.get_user_key("u", name) for name in ("events", "profile")]
        for write in (store.add_events({"u": encode_events([1])}), store.users.put_profiles({"u": "p"})):
            for key in user_keys:
                await client.expire(key, 100)
            await write
            assert [await client.ttl(key) // 86_400 in (399, 400) for key in user_keys] == [True, True]
        assert await client.ttl(keys.ITEMS) == -1
        await store.users.delete("u")
        assert await store.get_user("u") == UserRecord([])

    run_scenario(url, run_steps)


def test_concurrent_reads_get_their_replies_when_some_are_cancelled(url):
    async def run_steps(store, _):
        await store.add_events({f"u{n}": encode_events([n]) for n in range(300)})
        reads = [asyncio.create_task(store.get_user(f"u{n}")) for n in range(300)]
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        for read in reads[::2]:
            read.cancel()
        assert [keys.parse_timestamps(each) for each, *_ in await asyncio.gather(*reads[1::2])] == [
            [n] for n in range(1, 300, 2)
        ]

    run_scenario(url, run_steps)


def test_catalogue_changes_are_listed_until_the_stream_is_trimmed(url):
    async def run_steps(store, _):
        await store.put_items({"a": "1"})
        cursor, _ = await store.catalogue.read_changes(None)
        assert await store.catalogue.read_changes(cursor) == (cursor, [])
        await store.put_items({"b": "", "c": "3"})
        assert (await store.catalogue.read_changes(cursor))[1] == ["b", "c"]
        assert await store.catalogue.read(["a", "b", "z"]) == ["1", "", None]
        for _ in range(250):
            await store.put_items({"a": "2"})
        assert (await store.catalogue.read_changes(cursor))[1] is None

    run_scenario(url, run_steps)


def test_repeated_load_during_writes_is_idempotent_and_keeps_newer_events(url, tmp_path):
    rows = [(f"u{n % 30}", f"i{n}", START + n, "view") for n in range(4500)]
    sources = Sources(write_csv(tmp_path / "events.csv", "user_id,item_id,timestamp,action", rows + rows[-5:]))

    async def run_steps(store, _):
        await store.add_events({"u0": encode_events([(START + 9000) * 1000], "before")})
        for _ in range(2):
            live = store.add_events({"u0": encode_events([(START + 9001) * 1000], "during")})
            await asyncio.gather(load_tables(store, sources, ReadOptions(), ["action"]), live)
        stored = (await store.get_user("u0")).events
        assert keys.item_ids(stored) == [*(f"i{n}" for n in range(1560, 4500, 30)), "before", "during"]
        assert keys.describe(stored[-3]) == {"item_id": "i4470", "timestamp": (START + 4470) * 1000, "action": "view"}

    run_scenario(url, run_steps)


def test_redis_at_maxmemory_rejects_writes_and_serves_reads(url):
    async def run_steps(store, client):
        await store.add_events({"u": encode_events([1])})
        all_nodes = {"target_nodes": "primaries"} if isinstance(client, RedisCluster) else {}
        await client.config_set("maxmemory", 1, **all_nodes)
        try:
            for write in (
                store.add_events({"u": encode_events([2])}),
                store.put_items({"a": ""}),
                store.users.append_rows("shown", {"u": impression_history.encode_impression(2, "a", False)}),
                ingestion.add_impressions(store, [make_row("", "a", 2, impression_id="r")]),
                store.users.put_profiles({"u": ""}),
            ):
                with pytest.raises(RedisStoreError, match="Redis is full"):
                    await write
            assert keys.parse_timestamps((await store.get_user("u"))[0]) == [1]
            assert await store.catalogue.read(["a"]) == [None] and await store.catalogue.read_changes(None) == (
                None,
                [],
            )
            await store.users.delete("u")
            assert await store.get_user("u") == UserRecord([]) and await client.exists(
                keys.get_user_key("u", "deleted")
            )
        finally:
            await client.config_set("maxmemory", 0, **all_nodes)

    run_scenario(url, run_steps)


def test_concurrent_writes_beyond_the_pool_size_succeed(url):
    async def run_steps(store, _):
        await asyncio.gather(*(store.add_events({f"u{n}": encode_events([n])}) for n in range(400)))
        assert keys.parse_timestamps((await store.get_user("u399")).events) == [399]

    run_scenario(url, run_steps)


def test_future_rows_do_not_evict_past_rows(url, tmp_path):
    now = get_now_ms()
    times = [now - 1000, *range(now + 23 * 3_600_000, now + 23 * 3_600_000 + 3100)]
    log = write_csv(tmp_path / "log.csv", "user_id,item_id,timestamp,clicked", (("loaded", "a", t, 0) for t in times))

    async def run_steps(store, _):
        await load_tables(store, Sources(log, impressions=log), ReadOptions())
        for batch in (times[1:], times[:1], times[1:]):
            rows = [{"user_id": "posted", "item_id": "a", "timestamp": time} for time in batch]
            await ingestion.add_events(store, rows)
            await ingestion.add_impressions(store, rows)
        for user in [await store.get_user(name) for name in ("loaded", "posted")]:
            assert keys.parse_timestamps(user.events) == times[:1] + times[-keys.FUTURE_KEPT :]
            _, found, _, is_complete = impression_history.parse_recent_impressions(user.shown, now, 10)
            assert is_complete and found.tolist() == times[:1]

    run_scenario(url, run_steps)


def test_rows_from_before_a_deletion_are_never_stored_again(url, tmp_path):
    ahead = get_now_ms() + 3_600_000
    rows = [(user, "a", time, 0) for user in ("gone", "stays") for time in (START * 1000, ahead)]
    impressions = write_csv(
        tmp_path / "impressions.csv", "user_id,item_id,timestamp,clicked", [*rows, ("gone", "a", ahead + 1, 1)]
    )
    log = write_csv(tmp_path / "log.csv", "user_id,item_id,timestamp,clicked", rows)
    sources = Sources(
        log, None, write_csv(tmp_path / "users.csv", "user_id,age", [("gone", 1), ("stays", 2)]), impressions
    )

    async def run_steps(store, _):
        await load_tables(store, sources, ReadOptions())
        for _ in range(2):
            await store.users.delete("gone")
        await load_tables(store, sources, ReadOptions())
        assert await store.get_user("gone") == UserRecord([]) and all((await store.get_user("stays"))[:3])
        now = get_now_ms()
        sent = [{"user_id": "gone", "item_id": "b", "timestamp": time} for time in (START * 1000, now, ahead)]
        assert (await ingestion.add_events(store, sent), await ingestion.add_impressions(store, sent)) == (1, [1])
        await store.users.put_profiles({"gone": "new"})
        await load_tables(store, sources, ReadOptions())
        assert await store.get_user("gone") == UserRecord(
            [keys.encode_event(now, "b")],
            "new",
            impression_history.encode_impression(now, "b", False).encode(),
        )

    run_scenario(url, run_steps)


def test_events_without_times_keep_their_order_within_and_between_batches(url):
    async def run_steps(store, _):
        batches = [["tent", "axe", "tent"], ["axe"], ["axe"], list("zyx" * 50), ["c", "b", "a"]]
        for n, batch in enumerate(batches, 1):
            await ingestion.add_events(store, [{"user_id": "u", "item_id": item} for item in batch])
            stored = (await store.get_user("u")).events
            assert keys.item_ids(stored) == [item for each in batches[:n] for item in each][-100:]
            assert keys.parse_timestamps(stored)[-1] < get_now_ms()

    run_scenario(url, run_steps)


def test_flushed_server_fails_reads_until_events_are_reloaded(url, tmp_path):
    log = write_csv(tmp_path / "log.csv", "user_id,item_id,timestamp", [("u", "a", START)])

    async def run_steps(store, client):
        nodes = client.get_primaries() if isinstance(client, RedisCluster) else [None]
        for node in nodes:
            await load_tables(store, Sources(log), ReadOptions())
            assert (await store.get_user("u")).events and not store.contents.find_missing_data(100, (), ())
            await client.flushall(**({"target_nodes": node} if node else {}))
            await store.contents.check()
            await store.add_events({"u": encode_events([1])})
            await load_tables(store, Sources(None, items=log), ReadOptions())
            with pytest.raises(RedisStoreError, match="dien load"):
                await store.get_user("u")

    run_scenario(url, run_steps)


@pytest.mark.parametrize("acl", ["+info", "-info"])
def test_evictions_mark_the_store_as_lost(redis_server, acl):
    admin = redis_server.client
    admin.execute_command(f"ACL SETUSER dien on >pw ~* +@all {acl}")

    async def run_steps(store, _):
        await load_tables(store, Sources(None), ReadOptions())
        await store.add_events({f"u{n}": encode_events(range(100)) for n in range(300)})
        await store.contents.check()
        assert store.contents.loaded
        admin.config_set("maxmemory-policy", "volatile-lru")
        admin.config_set("maxmemory", admin.info()["used_memory"] - 300_000)
        admin.ping()
        await store.contents.check()
        assert store.contents.lost

    run_scenario(redis_server.url.replace("//", "//dien:pw@"), run_steps)


def test_redis_without_a_load_record_counts_as_loaded(url):
    async def run_steps(store, client):
        await client.set(keys.CAP, 120)
        await client.set(keys.EVENT_FIELDS, "")
        for _ in range(2):
            await store.contents.check()
        assert not store.contents.find_missing_data(120, (), ["age"])

    run_scenario(url, run_steps)


def test_writes_follow_a_failover_behind_one_address():
    async def run_steps(store, _):
        await asyncio.gather(*(store.add_events({f"u{n}": encode_events([1])}) for n in range(8)), store.get_user("u0"))
        await asyncio.to_thread(address.fail_over, replica)
        for n in range(8):
            await store.add_events({f"u{n}": encode_events([2])})
            await store.put_items({"a": ""})
        replica.client.zadd(keys.get_user_key("u0", "events"), {keys.encode_event(3, "a"): 0})
        assert keys.parse_timestamps((await store.get_user("u0")).events) == [1, 2, 3]

    with start_replicated_redis() as (address, replica):
        run_scenario(address.url, run_steps)


@pytest.mark.parametrize("listed", [False, True], ids=["all but dangerous", "those of the docs"])
def test_documented_acl_allows_every_command(redis_server, tmp_path, listed):
    rules = re.search(r"ACL SETUSER dien on >PASSWORD (.*?)\n\n", Path("docs/redis.md").read_text(), re.DOTALL)[1]
    redis_server.client.execute_command(f"ACL SETUSER dien on >pw {rules if listed else '~* +@all -@dangerous'}")
    url = redis_server.url.replace("//", "//dien:pw@") + "/1"
    log = write_csv(tmp_path / "log.csv", "user_id,item_id,timestamp,clicked", [("u", "a", START, 1)])

    async def main():
        async with connect(url, timeout=5) as connection:
            store = Store(connection)
            await store.contents.read()
            await store.contents.declare_counted_fields(["clicked"])
            aggregator = asyncio.create_task(Aggregator(store.counts).run())
            await load_tables(store, Sources(log, log, log, log), ReadOptions())
            cursor, _ = await store.catalogue.read_changes(None)
            await asyncio.to_thread(dien_ctr.collect, out=tmp_path, redis_url=url)
            for first in range(0, 600, 200):
                rows = [
                    {"user_id": "u", "item_id": "a", "timestamp": (START + 60 * n) * 1000} for n in range(first, 600)
                ]
                await ingestion.add_events(store, rows)
                await ingestion.add_impressions(store, rows)
                await count_pending(store)
            for days in (3, 6, 9):  # so that fingerprints expire
                await ingestion.add_events(store, [make_row("u", "a", (START + days * 86_400) * 1000)])
                await count_pending(store)
            aggregator.cancel()
            await asyncio.wait([aggregator])
            assert (await store.get_user("u")).shown and len((await store.counts.read_records(["a"]))[0])
            await store.users.delete("u")
            await store.delete_item("a")
            assert (await store.catalogue.read_changes(cursor))[1] == ["a"] and not any(await store.get_user("u"))
            await asyncio.to_thread(dien_ctr.collect, out=tmp_path, redis_url=url)

    asyncio.run(main())
    denied = {entry["object"].partition("|")[0] for entry in redis_server.client.acl_log()}
    assert denied <= ({"client"} if listed else {"client", "info"})  # the library names itself, if it may


def test_connection_error_names_its_cause(redis_server, tmp_path):
    (config := tmp_path / "sentinel.conf").touch()
    sentinel = RedisServer("--sentinel")
    sentinel._command.insert(1, str(config))
    with sentinel:
        wrong_password = redis_server.url.replace("//", "//nobody:hunter2@")
        causes = {sentinel.url: "Sentinel", f"{redis_server.url}?ssl=true": "rediss://", wrong_password: "password"}
        for url, cause in causes.items():
            with pytest.raises(UserError, match=cause) as raised:
                run_scenario(url, None)
            assert "Cannot reach" not in str(raised.value) and "hunter2" not in str(raised.value)


def test_server_without_the_commands_of_6_2_is_rejected_by_version():
    with RedisServer("--rename-command", "HELLO", "") as server, pytest.raises(UserError, match=r"older than 6\.2"):
        run_scenario(server.url, None)


def test_load_takes_event_fields_from_a_model_and_then_from_redis(ads, redis_server):
    for n, options in enumerate([{"model": ads.directory / "models"}, {}]):
        events = pd.DataFrame([make_row("u", "a", START + n, action="cart")])
        dien_ctr.load(events=events, redis_url=redis_server.url, **options)
    stored = redis_server.client.zrange(keys.get_user_key("u", "events"), 0, -1)
    assert [keys.describe(event)["action"] for event in stored] == ["cart", "cart"]


def test_large_items_are_read_in_small_batches_and_an_idle_poll_reads_none(redis_server):
    async def run_steps(store, client):
        await store.put_items({f"large {n}": pack_features({"text": "x" * 100_000}) for n in range(20)})
        await store.put_items({f"item number {n}": "" for n in range(10_000)})
        assert len(await store.catalogue.read([f"large {n}" for n in range(20)])) < 10
        assert await store.catalogue.read([f"item number {n}" for n in range(500)]) == [""] * 500
        cursor, before = (await store.catalogue.read_changes(None))[0], (await client.info())["total_net_output_bytes"]
        assert [await store.catalogue.read_changes(cursor) for _ in range(50)] == [(cursor, [])] * 50
        assert (await client.info())["total_net_output_bytes"] - before < 10_000

    run_scenario(redis_server.url, run_steps)
