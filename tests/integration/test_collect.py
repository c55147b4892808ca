"""The journal, on one server and on a cluster, and the files that `collect` writes."""

import asyncio
import multiprocessing
import os
import signal

import duckdb
import pytest

import dien_ctr
from dien_ctr import collecting
from dien_model.config import Config
from dien_model.data.index import build_index
from dien_model.data.logs import Logs, Sources
from dien_service import ingestion
from dien_store import journal, keys, metrics
from dien_tables import Tables
from tests.support.cli import run_cli
from tests.support.store import T0, make_row, run_scenario, start_each_topology  # noqa: F401


def make_nth_row(user_id, n, **fields):
    return make_row(user_id, f"0{n}", T0 + 1 + n, **fields)


def read_rows(directory, columns="user_id, item_id"):
    with duckdb.connect() as db:
        query = f"SELECT {columns} FROM read_parquet('{directory}/[!.]*', union_by_name = 1) ORDER BY ALL"
        return db.execute(query).fetchall()


def run_collect(url, out):
    return asyncio.to_thread(dien_ctr.collect, out=out, redis_url=url)


def test_rows_are_journalled_from_the_first_write_and_collected_once(url, tmp_path):
    context = {"slot": "home", "a \"b'": "x", "ctr": "high", "weight": "heavy"}
    served = {"context": context, "features": {"slot": "ad's", "colour": "red"}, "model_version": "v", "ctr": 0.5}
    rows = [make_nth_row("007", n, position=n, bid=0.25, **served) for n in (1, 2, 3)]
    guests = [{"item_id": "g", "timestamp": T0, "impression_id": f"r{n}"} for n in range(10)]
    events = [
        make_nth_row("007", 1, action="cart", features={"brand": "é"}),
        make_nth_row("007", 1),
        make_nth_row("", 2),
    ]
    conversion = make_nth_row("007", 1, clicked=True, converted=True, conversion_timestamp=T0 + 10**8)

    async def run_steps(store, client):
        for expected in ({"events": 3, "impressions": 13}, {"events": 0, "impressions": 0}):
            await ingestion.add_impressions(store, [make_nth_row("007", 3, clicked=True)])
            await ingestion.add_impressions(store, [*rows, *guests, *rows])
            await ingestion.add_events(store, events)
            assert await run_collect(url, tmp_path) == expected
        await ingestion.add_impressions(store, [conversion])
        assert await run_collect(url, tmp_path) == {"events": 0, "impressions": 1}
        assert not any([await client.xlen(f"{prefix}:journal") for prefix in keys.get_partition_prefixes()])

    run_scenario(url, run_steps)
    columns = 'position, ctr, bid, context_ctr, context_weight, "a ""b\'", slot, features_slot, colour'
    assert (2, 0.5, 0.25, "high", "heavy", "x", "home", "ad's", "red") in read_rows(tmp_path / "impressions", columns)
    assert ("007", "01", "cart", "é") in read_rows(tmp_path / "events", "user_id, item_id, action, brand")
    assert dien_ctr.load(logs=tmp_path, redis_url=url, event_fields=["action"]) == {"events": 3, "impressions": 13}
    with Tables() as tables:
        sources = Sources(tmp_path / "events", impressions=tmp_path / "impressions")
        targets = build_index(Logs.read(tables, sources, Config(event_fields=["action"]), ["slot"])).targets
    assert (targets.clicked[10:].tolist(), targets.position[10:].tolist()) == ([True, False, True], [1, 2, 3])
    assert targets.conversion_time[10:].tolist() == [T0 + 10**8, -1, -1]


def test_deleted_users_earlier_rows_are_not_collected(url, tmp_path, monkeypatch):
    async def run_steps(store, _):
        for n in range(100):
            await ingestion.add_events(store, [make_nth_row("deleted", n), make_nth_row("kept", n)])
        await ingestion.add_impressions(store, [make_nth_row("deleted", 1)])
        await store.users.delete("deleted")
        await ingestion.add_events(store, [make_nth_row("deleted", 999) | {"timestamp": None}])
        assert await run_collect(url, tmp_path) == {"events": 101, "impressions": 0}

    monkeypatch.setattr(journal, "CLAIM_BYTES", 2000)
    run_scenario(url, run_steps)
    assert [item for user, item in read_rows(tmp_path / "events") if user == "deleted"] == ["0999"]
    assert len(list((tmp_path / "events").iterdir())) > 1
    assert len(read_rows(tmp_path / "events", "*")[0]) == 3  # no empty `action` column


def test_full_or_expired_journal_reports_its_lost_rows(redis_server, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BYTES", keys.PARTITION_COUNT)
    monkeypatch.setattr(journal, "choice", min)
    drops_before = metrics.JOURNAL_DROPS._value.get()

    async def run_steps(store, client):
        for n in range(3):
            await ingestion.add_events(store, [make_nth_row("u", n), make_nth_row("v", n)])
        [stream] = await client.keys("*:journal")
        assert await client.xlen(stream) == 1 and 0 < await client.ttl(stream) <= journal.IDLE_SECONDS
        await client.delete(stream)  # as on expiry
        await ingestion.add_events(store, [make_nth_row("u", 9)])
        assert len((await store.get_user("u")).events) == 4

    run_scenario(redis_server.url, run_steps)
    result = run_cli("collect", "--out", tmp_path, "--redis-url", redis_server.url)
    assert "Collected 1 events" in result.stdout and "6 rows were lost" in result.stderr
    assert metrics.JOURNAL_DROPS._value.get() - drops_before == 6


def test_collect_frees_a_redis_at_maxmemory(redis_server, tmp_path):
    run_scenario(redis_server.url, lambda store, _: ingestion.add_events(store, [make_nth_row("u", 1)]))
    redis_server.client.config_set("maxmemory", 1)
    assert [dien_ctr.collect(out=tmp_path, redis_url=redis_server.url)["events"] for _ in range(2)] == [1, 0]


def test_feature_columns_are_bounded_and_no_value_is_lost(redis_server, tmp_path):
    rows = [make_nth_row("u", n, context={"slot": "home", f"name{n % 1000}": "x"}) for n in range(3000)]
    run_scenario(redis_server.url, lambda store, _: ingestion.add_impressions(store, rows))
    dien_ctr.collect(out=tmp_path, redis_url=redis_server.url)
    assert len(read_rows(tmp_path / "impressions", "*")[0]) < collecting.MAX_FEATURE_COLUMNS + 10
    assert read_rows(tmp_path / "impressions", "count(slot), count(other_features)") == [(3000, 3000 - 3 * 99)]


def test_files_are_merged_in_levels_and_other_files_stay(redis_server, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "MERGE_FILE_COUNT", 2)
    (tmp_path / "events").mkdir()
    duckdb.sql("SELECT 'old' AS user_id, '0' AS item_id").write_parquet(str(tmp_path / "events" / "history.parquet"))

    async def run_steps(store, _):
        for n in range(9):
            await ingestion.add_events(store, [make_nth_row("u", n, features={f"name{n}": "x"})])
            await run_collect(redis_server.url, tmp_path)

    run_scenario(redis_server.url, run_steps)
    assert read_rows(tmp_path / "events") == [("old", "0"), *(("u", f"0{n}") for n in range(9))]
    names = [path.name for path in tmp_path.rglob("*.*")]
    assert len(names) == 5 and "history.parquet" in names and any("level2" in name for name in names)


def test_unwritable_output_is_named_and_loses_nothing(redis_server, tmp_path):
    run_scenario(redis_server.url, lambda store, _: ingestion.add_events(store, [make_nth_row("u", 1)]))
    (tmp_path / "events").touch()
    with pytest.raises(dien_ctr.Error, match="Cannot write to `out="):
        dien_ctr.collect(out=tmp_path, redis_url=redis_server.url)
    assert dien_ctr.collect(out=tmp_path / "other", redis_url=redis_server.url)["events"] == 1


def collect_until_killed(url, out, nth_fsync):
    """Each file has one fsync before it is renamed, and one after."""
    fsync_numbers = iter(range(1, 1000))
    os.fsync = lambda _: next(fsync_numbers) == nth_fsync and os.kill(os.getpid(), signal.SIGKILL)
    collecting.MERGE_FILE_COUNT = 2
    dien_ctr.collect(out=out, redis_url=url)


@pytest.mark.parametrize("nth_fsync", [1, 4, 7, 8], ids=["first file", "second file", "merged file", "before deletion"])
def test_killed_collector_loses_and_duplicates_nothing(redis_server, tmp_path, nth_fsync):
    async def run_steps(store, _):
        for n in range(4):
            await ingestion.add_events(store, [make_nth_row("u", n)])
            await ingestion.add_impressions(store, [make_nth_row("u", n)])
            if n != 2:
                await run_collect(redis_server.url, tmp_path)
                continue
            arguments = redis_server.url, tmp_path, nth_fsync
            collector = multiprocessing.get_context("spawn").Process(target=collect_until_killed, args=arguments)
            collector.start()
            collector.join(120)
            assert collector.exitcode == -signal.SIGKILL

    run_scenario(redis_server.url, run_steps)
    expected = [("u", f"0{n}") for n in range(4)]
    assert read_rows(tmp_path / "events") == read_rows(tmp_path / "impressions") == expected
    assert not [*tmp_path.rglob(".*"), *tmp_path.rglob("_*")]
