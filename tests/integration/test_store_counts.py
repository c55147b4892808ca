"""The counts in Redis, on one server and on a cluster, against sums computed row by row."""

import asyncio
from collections import Counter
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_cli.demo.private_redis import create_fake_connection
from dien_core.ids import split_ids
from dien_core.limits import DAY_MS
from dien_core.timestamps import get_now_ms
from dien_ctr.loading import load_tables
from dien_model.counts.daily_cap import DAILY_CAPS
from dien_model.counts.decay import (
    CLICK,
    CONVERSION,
    EVENT,
    FIRST,
    HALF_LIVES,
    IMPRESSION,
    KINDS,
    LOG_POSITION,
    MINUTE_MS,
    UNVERIFIED,
    sum_records,
)
from dien_model.counts.user import MAX_USER_IMPRESSIONS
from dien_model.data.logs import Sources
from dien_model.features.fields import compute_count_key
from dien_model.features.text import pack_features
from dien_service import ingestion
from dien_store import counts, keys, partition, sums
from dien_store.connection import RedisStoreError
from dien_store.impression_history import parse_recent_impressions
from dien_store.store import Store
from dien_store.sums import format_field
from dien_tables import ReadOptions
from harness.writers import run_reshard
from tests.support.store import T0, count_pending, make_row, read_sums, run_scenario, start_each_topology  # noqa: F401

ITEMS = ["a", "a b", "é%s", "{c}"]
MINUTE_0 = T0 // MINUTE_MS


def compute_expected_sums(rows, cutoff):
    """`rows` are (kind, time, weight)."""
    sums_KH = np.zeros((KINDS, FIRST))
    for kind, time, weight in rows:
        sums_KH[kind] += weight * 0.5 ** ((cutoff - time // MINUTE_MS) / HALF_LIVES)
    return sums_KH


def format_brand(brand):
    return format_field("brand", compute_count_key(brand))


def draw_rows(rng, count, minutes):
    """Return distinct, sorted (user, item, time) triples."""
    users, items = rng.choice(["u", "}{", ""], count).tolist(), rng.choice(ITEMS, count).tolist()
    times = (T0 + rng.integers(minutes * 2, size=count) * 30_001).tolist()
    return sorted(set(zip(users, items, times, strict=True)))


def apply_cap(rows, kind):
    days = groupby(sorted(rows), lambda row: (*row[:2], row[2] // DAY_MS))
    return [row for (user, *_), group in days for row in list(group)[: DAILY_CAPS[kind] if user else None]]


def load_frames(store, **tables):
    frames = {name: pd.DataFrame(rows) for name, rows in tables.items()}
    return load_tables(store, Sources(**{"events": None} | frames), ReadOptions())


async def read_totals(store, *item_ids):
    """Return the row counts [N, KINDS] of all rows and of each item, for rows within days of T0."""
    await count_pending(store)
    return (await read_sums(store, MINUTE_0 + 1440, item_ids))[..., -1] * 2 ** (1 / 180)


@settings(max_examples=3)
@given(st.integers(0, 10**6))
def test_sums_are_independent_of_order_repeats_loads_and_catalogue_changes(url, seed):
    rng, brands = np.random.default_rng(seed), {}
    events, shown = draw_rows(rng, 400, 3000), draw_rows(rng, 1300, 300)
    positions = {row: int(rng.integers(4)) for row in shown}
    clicks = [row for row in shown if rng.random() < (0.3 if row[0] else 0.03)]
    conversion_times = {row: row[2] + 20 * 3_600_000 for row in clicks[::3]}

    def build_report(row, **fields):
        return make_row(*row, **fields) | ({} if row[0] else {"impression_id": str(row[2])})

    # A click may lack its position, and may be the only report of its impression.
    reports = [build_report(row, clicked=True, position=positions[row] * (n % 2)) for n, row in enumerate(clicks)]
    reports += [build_report(row, clicked=False, position=positions[row]) for row in shown if row not in clicks[1::4]]
    reports += [
        build_report(row, clicked=True, converted=True, conversion_timestamp=time)
        for row, time in conversion_times.items()
    ]

    def shuffle_into_batches(rows):
        order = np.concatenate([rng.permutation(len(rows)), rng.integers(len(rows), size=200)])
        return [[rows[n] for n in part] for part in np.array_split(rng.permutation(order), 8)]

    async def change_brand(store, item):
        brands[item] = str(rng.choice(["x", "y|x", ""]))
        await store.put_items({item: pack_features({"brand": brands[item]})})

    async def run_steps(store, _):
        other_store, event_rows = Store(store.counts.connection), [make_row(*row) for row in events]
        batches = zip(shuffle_into_batches(reports), shuffle_into_batches(event_rows), strict=True)
        for n, (impression_batch, event_batch) in enumerate(batches):
            if n == seed % 5:
                await store.contents.read()
                await store.contents.declare_counted_fields(["brand"])
            await asyncio.gather(
                *(ingestion.add_impressions(store, impression_batch) for _ in range(2)),
                ingestion.add_events(store, event_batch),
                change_brand(store, ITEMS[n % 3]),
                count_pending(store),
                count_pending(other_store),  # a second owner of every partition
                *(
                    [load_frames(other_store, events=event_rows[::2], impressions=reports[::3])]
                    if n == seed % 8
                    else []
                ),
            )
        await count_pending(store)

        conversions = [(*row[:2], time) for row, time in conversion_times.items()]
        by_kind = {IMPRESSION: shown, CLICK: clicks, EVENT: events, CONVERSION: conversions}
        weighted = [(kind, row, 1) for kind, rows in by_kind.items() for row in apply_cap(rows, kind)]
        weighted += [(LOG_POSITION, row, np.log2(1 + positions[row])) for row in apply_cap(shown, IMPRESSION)]
        groups = [ITEMS, *([item for item in brands if brands[item][:1] == brand] for brand in "xy"), *zip(ITEMS)]
        sums_NKH = await read_sums(store, cutoff := MINUTE_0 + 3001, ITEMS, list(map(format_brand, "xy")))
        for actual_KH, items in zip(sums_NKH, groups, strict=True):
            rows = [(kind, row[2], weight) for kind, row, weight in weighted if row[1] in items]
            np.testing.assert_allclose(actual_KH, compute_expected_sums(rows, cutoff), atol=1e-9)
        for user in ("u", "}{"):
            ids, times, clicked, is_complete = parse_recent_impressions(
                (await store.get_user(user)).shown, limit=MAX_USER_IMPRESSIONS
            )
            expected = sorted((time, item, (who, item, time) in clicks) for who, item, time in shown if who == user)
            assert (
                is_complete
                and list(zip(times, split_ids(ids), clicked, strict=True)) == expected[-MAX_USER_IMPRESSIONS:]
            )

    run_scenario(url, run_steps)


def test_guests_with_one_ad_and_time_count_separately_when_posted_or_loaded_repeatedly(redis_server):
    async def run_steps(store, _):
        for _ in range(2):
            await ingestion.add_impressions(
                store, [make_row("", "a", T0 + 1, impression_id=f"r{n}") for n in range(10)]
            )
            await load_frames(store, impressions=[make_row("", "b", T0 + 1, clicked=n == 0) for n in range(10)])
            await load_frames(store, impressions=[make_row("", "c", T0, clicked=n, weight=90 - 80 * n) for n in (0, 1)])
        totals = await read_totals(store, "a", "b", "c")
        np.testing.assert_allclose(totals[1:, [IMPRESSION, CLICK]], [[10, 0], [10, 1], [100, 10]], 1e-3)

    run_scenario(redis_server.url, run_steps)


@pytest.mark.parametrize(("interval_ms", "unclicked_count", "expected"), [(1, 0, 3), (10_000, 0, 3), (1, 20, 23)])
def test_guest_clicks_beyond_their_unclicked_impressions_are_bounded(
    redis_server, interval_ms, unclicked_count, expected
):
    start = T0 // 3_600_000 * 3_600_000 + 3_600_000
    rows = [make_row("", "a", start + n * interval_ms, impression_id=f"c{n}", clicked=True) for n in range(100)]
    rows += [make_row("", "a", start + n, impression_id=f"i{n}") for n in range(unclicked_count)]

    async def run_steps(store, _):
        for first in (*range(0, 120, 40), 0):
            await ingestion.add_impressions(store, rows[first : first + 40])
            totals = await read_totals(store)
        assert totals[0, CLICK] == pytest.approx(expected, 1e-3)

    run_scenario(redis_server.url, run_steps)


def test_rows_from_the_future_do_not_expire_the_present(redis_server):
    now = get_now_ms()

    async def run_steps(store, _):
        for hours in range(24):
            rows = [make_row(f"u{hours}", "a", now - 3_600_000 + offset) for offset in (0, hours * 3_600_000 + 1)]
            await ingestion.add_impressions(store, rows * 2)
            assert len(await count_pending(store)) == 2

    run_scenario(redis_server.url, run_steps)


def test_memory_levels_off_and_an_expired_period_takes_only_late_outcomes(redis_server):
    def build_day(day):
        return [make_row(f"u{n % 4}", f"i{n % 50}", T0 + day * DAY_MS + n * 43_000) for n in range(2000)]

    async def run_steps(store, client):
        sizes = []
        for day in range(12):
            await ingestion.add_impressions(store, build_day(day))
            assert len(await count_pending(store)) == 2000
            sizes.append(sum([await client.memory_usage(key) async for key in client.scan_iter("*:seen:*")]))
        assert sizes[-1] < 1.1 * sizes[5]
        old_row = build_day(5)[1000]
        await ingestion.add_impressions(store, [*build_day(1), old_row | {"clicked": True, "converted": True}])
        assert sorted((await count_pending(store))["kind"]) == [CLICK, CONVERSION]
        await ingestion.add_impressions(store, build_day(-3))  # a period that was never counted
        assert len(await count_pending(store)) == 2000

    run_scenario(redis_server.url, run_steps)


def test_rows_of_an_expired_day_are_verified_as_repeats_or_marked_unverified(url, capsys):
    log = [make_row(f"u{n}", "a", T0 // DAY_MS * DAY_MS + n * 9001, clicked=n % 10 == 0) for n in range(1, 200)]
    extra_row = make_row("late", "a", log[50]["timestamp"], clicked=False)

    async def run_steps(store, _):
        async def read_item():
            await count_pending(store)
            sums_K = sum_records(*await store.counts.read_records(["a"]), MINUTE_0 + 6 * 1440)[-1, :, FIRST - 1]
            return (sums_K * 2 ** (7 / 180)).round()  # without the row of day 6

        for rows in (log[:150], *([make_row("u", "a", T0 + days * DAY_MS)] for days in (3, 6))):
            await ingestion.add_impressions(store, rows)
            await count_pending(store)
        await load_frames(store, impressions=log)  # the day's expired rows, and later ones
        await ingestion.add_impressions(store, [log[0] | {"clicked": True}])
        assert (await read_item())[[IMPRESSION, UNVERIFIED]].tolist() == [200, 0]
        await ingestion.add_impressions(store, [extra_row])
        assert (await read_item())[[IMPRESSION, UNVERIFIED]].tolist() == [200, 1]
        assert "Warning" not in capsys.readouterr().err
        await load_frames(store, impressions=[*log, extra_row])
        assert "136 impressions were not counted" in capsys.readouterr().err
        await load_frames(store)
        assert (await read_item())[[IMPRESSION, UNVERIFIED]].tolist() == [200, 0]

    run_scenario(url, run_steps)


def test_guest_clicks_count_after_their_impressions_have_expired(redis_server):
    shown = [make_row("", "a", T0 + n, impression_id=f"r{n}") for n in range(50)]
    later = ([make_row("u", "a", T0 + days * DAY_MS)] for days in (3, 6))

    async def run_steps(store, _):
        for rows in (shown, *later, [row | {"clicked": True} for row in shown[:10]]):
            await ingestion.add_impressions(store, rows)
            await count_pending(store)
        assert (await read_sums(store, MINUTE_0 + 1))[0, [IMPRESSION, CLICK], -1] == pytest.approx([50, 10], 1e-3)

    run_scenario(redis_server.url, run_steps)


def test_sums_of_idle_ads_and_field_values_expire(redis_server, monkeypatch):
    async def run_steps(store, client):
        await store.contents.read()
        await store.contents.declare_counted_fields(["brand"])
        item_ids, now = [f"i{n}" for n in range(200)], get_now_ms()
        await store.put_items({item_id: pack_features({"brand": item_id}) for item_id in item_ids})
        for days, active_count, expected_count in ((0, 200, 200), (399, 100, 200), (402, 100, 100)):
            for module in (partition, sums):
                monkeypatch.setattr(module, "get_now_ms", lambda days=days: now + days * DAY_MS)
            await ingestion.add_events(store, [make_row("", item, T0 + days) for item in item_ids[:active_count]])
            await count_pending(store)
            names = [name for each in store.counts.partitions for name in await client.hkeys(each.sums.key)]
            assert Counter(name[:4] for name in names) == {"item": expected_count, "fiel": expected_count, "all": 16}
        assert (await read_totals(store, "i0", "i199"))[:, EVENT] == pytest.approx([400, 3, 0], 1e-3)

    run_scenario(redis_server.url, run_steps)


def test_writes_are_rejected_whole_while_counting_is_far_behind(redis_server, monkeypatch):
    monkeypatch.setattr(counts, "MAX_PENDING_SECONDS", 0)

    async def run_steps(store, _):
        for n in range(counts.MAX_PENDING_ENTRIES + 1):
            await store.counts.poll()
            await ingestion.add_events(store, [make_row("", "a", T0 + n)])
        await store.counts.poll()
        for add_rows in (ingestion.add_events, ingestion.add_impressions):
            with pytest.raises(RedisStoreError, match="Counting is over 0 seconds behind"):
                await add_rows(store, [make_row("u", "b", T0)])
        assert not any(await store.get_user("u")) and len(await count_pending(store)) == n + 1
        await store.counts.poll()
        assert await ingestion.add_events(store, [make_row("u", "b", T0)]) == 1

    run_scenario(redis_server.url, run_steps)


def test_reloading_a_log_and_a_changing_catalogue_adds_no_memory(redis_server):
    log = [make_row(f"u{n % 30}", f"i{n % 41}", T0 + 9001 * n, clicked=n % 9 == 0) for n in range(600)]

    async def run_steps(store, client):
        await store.contents.read()
        await store.contents.declare_counted_fields(["brand"])
        sizes = []
        for reload in range(20):
            items = [{"item_id": f"i{n}", "brand": n % 3, "updated_at": f"t{reload:02}-{n}"} for n in range(41)]
            await load_frames(store, items=items, **dict.fromkeys(("events", "impressions")[: 2 * (reload < 4)], log))
            found = [key async for key in client.scan_iter() if key != keys.ITEM_CHANGES and "state" not in key]
            sizes.append({key: await client.memory_usage(key, samples=0) for key in found})
        assert sizes[-1] == sizes[0]

    run_scenario(redis_server.url, run_steps)


def test_commit_whose_reply_is_lost_counts_once(redis_server, monkeypatch):
    async def run_steps(store, _):
        run = store.counts.connection.run

        async def lose_commit_replies(*commands):
            replies = await run(*commands)
            if "RPUSH" in commands[0]:
                monkeypatch.undo()
                raise RedisStoreError("lost")
            return replies

        for step in (ingestion.add_impressions, lambda _, rows: load_frames(store, impressions=rows)):
            rows = [make_row("u", "a", T0 + get_now_ms() % 1000 + 1, clicked=False, impression_id=repr(step))]
            monkeypatch.setattr(store.counts.connection, "run", lose_commit_replies)
            with pytest.raises(RedisStoreError, match="lost"):
                await step(store, rows)
                await count_pending(store)
            await step(store, rows)
        assert (await read_totals(store))[0, IMPRESSION] == pytest.approx(2, 1e-3)

    run_scenario(redis_server.url, run_steps)


def test_sums_and_user_lists_stay_small_and_deletion_keeps_the_counts(url):
    async def run_steps(store, client):
        for first in range(0, 6000, 500):
            await ingestion.add_impressions(
                store, [make_row("u", "a", T0 + n * MINUTE_MS) for n in range(first, first + 500)]
            )
            await count_pending(store)
        assert 0 < await client.strlen(key := keys.get_user_key("u", "shown")) < 20 * MAX_USER_IMPRESSIONS
        assert await client.ttl(key) > 0 and np.diff((await store.counts.read_records(["a"]))[1]).max() < 30
        await store.users.delete("u")
        assert not await client.exists(key) and (await read_sums(store, MINUTE_0 + 6000))[0, IMPRESSION, -1] > 98

    run_scenario(url, run_steps)


def test_field_sums_follow_the_catalogue_and_a_newly_counted_field(url):
    async def run_steps(store, _):
        async def read_brand_events():
            await count_pending(store)
            return (await read_sums(store, MINUTE_0 + 1, (), [format_brand("x")]))[1, EVENT, -1]

        await store.put_items(dict.fromkeys("ab", pack_features({"brand": "x"})))
        await ingestion.add_events(store, [make_row("u", "a", T0), make_row("v", "a", T0), make_row("u", "b", T0)])
        assert await read_brand_events() == 0
        await store.contents.declare_counted_fields(["brand"])
        await store.counts.prepare()
        assert store.counts.ready_fields == {"brand"} and await read_brand_events() == pytest.approx(3, 1e-4)
        for _ in range(2):
            await store.delete_item("a")
            assert await read_brand_events() == pytest.approx(1, 1e-4)
        await store.put_items({"a": pack_features({"brand": "x"})})
        assert await read_brand_events() == pytest.approx(3, 1e-4)

    run_scenario(url, run_steps)


def test_fakeredis_gives_the_same_sums_as_redis(redis_server):
    rows = draw_rows(np.random.default_rng(0), 1500, 200)
    rows = [make_row(*row, clicked=n % 5 == 0, position=n % 9, impression_id=str(n)) for n, row in enumerate(rows)]

    async def run_steps(store, _=None):
        await store.put_items({"a": pack_features({"brand": "x"})})
        await ingestion.add_events(store, [make_row("u", "a", T0)])
        await ingestion.add_impressions(store, rows[::-1])
        await store.contents.declare_counted_fields(["brand"])
        await count_pending(store)
        await store.counts.prepare()
        ids = parse_recent_impressions((await store.get_user("u")).shown, limit=MAX_USER_IMPRESSIONS)[0]
        return await read_sums(store, MINUTE_0 + 201, ITEMS, [format_brand("x")]), ids

    fake_sums, fake_ids = asyncio.run(run_steps(Store(create_fake_connection())))
    real_sums, ids = run_scenario(redis_server.url, run_steps)
    np.testing.assert_allclose(fake_sums, real_sums)
    assert real_sums[1].any() and fake_ids == ids and ids.count(b"\n") == MAX_USER_IMPRESSIONS


def test_reshard_and_a_killed_replica_lose_and_duplicate_no_row(shop):
    audit = run_reshard(shop / "models", slot_count=1500)
    assert audit["acknowledged"] > 500 and (audit["lost"], audit["doubled"]) == (0, 0)
