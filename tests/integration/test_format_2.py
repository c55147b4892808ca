"""What users stored with release 52c5c35 gives the same scores and totals. fixtures/make_format_2.py created it."""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import dien_ctr
from dien_model.counts.decay import CLICK, EVENT, IMPRESSION
from harness.feedback import read_counts
from harness.processes import ServiceProcess
from harness.simulate import read_csv


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "format-2.zip", tmp_path / "stored")
    return tmp_path / "stored"


@pytest.fixture
def restored_redis(stored, redis_server):
    for key, payload in json.loads((stored / "redis.json").read_text()).items():
        redis_server.client.restore(key, 0, bytes.fromhex(payload))
    return redis_server


def assert_scores_match(model, stored, name):
    tables = {table: stored / f"{table}.csv" for table in ("items", "users", "pairs")}
    tables |= {table: stored / f"all-{table}.csv" for table in ("events", "impressions")}
    expected = [float(row["ctr"]) for row in read_csv(stored / f"{name}.csv")]
    np.testing.assert_allclose(model.score(**tables), expected, atol=1e-5, rtol=0)


def test_model_version_gives_the_released_scores(stored):
    assert_scores_match(dien_ctr.Model(stored / "models", "cpu"), stored, "finished")


@pytest.mark.parametrize("name", ["finished", "mid-run"])
def test_checkpoint_exports_with_the_released_scores(stored, name, tmp_path):
    assert_scores_match(dien_ctr.export(stored / f"{name}.npz", tmp_path / "exported"), stored, name)


def test_service_gives_the_released_scores_from_the_released_keys(stored, restored_redis):
    with ServiceProcess(stored / "models", restored_redis.url) as service:
        for row in read_csv(stored / "finished.csv"):
            fields = {"timestamp": int(row["timestamp"]), "context": {"slot": row["slot"]}}
            ranking = service.rank(row["user_id"], [row["item_id"]], **fields)
            assert ranking["live_counts"] and not ranking["degraded"]
            assert ranking["scores"][0]["ctr"] == pytest.approx(float(row["ctr"]), abs=1e-5)


def test_reloading_after_the_migration_doubles_nothing_and_a_late_click_counts(stored, restored_redis):
    def read_totals():
        return read_counts(restored_redis.url, item_ids, int(rows[-1]["timestamp"]))[:, [IMPRESSION, CLICK, EVENT]].sum(
            0
        )

    rows, item_ids = read_csv(stored / "all-impressions.csv"), list(map(str, range(30)))
    dien_ctr.load(items=stored / "items.csv", redis_url=restored_redis.url)
    migrated, late_click = read_totals(), next(row for row in rows[::-1][10:] if row["clicked"] == "False")
    assert migrated[0] == pytest.approx(len(rows), rel=0.01)
    impressions = pd.DataFrame([*rows, late_click | {"clicked": "True"}])
    dien_ctr.load(events=stored / "all-events.csv", impressions=impressions, redis_url=restored_redis.url)
    assert read_totals() - migrated == pytest.approx([0, 1, 0], abs=1e-3)


def test_collect_adds_the_pending_journal_to_the_collected_logs(stored, restored_redis):
    dien_ctr.collect(out=stored / "logs", redis_url=restored_redis.url)
    for table, columns in (("events", "1"), ("impressions", "bool_or(clicked), max(position), max(slot)")):
        query = f"SELECT user_id, item_id::VARCHAR, timestamp, {columns} FROM {{}} GROUP BY ALL"
        posted = (
            f"{query.format(repr(f'{stored}/all-{table}.csv'))} EXCEPT {query.format(repr(f'{stored}/{table}.csv'))}"
        )
        collected = query.format(f"read_parquet('{stored}/logs/{table}/[!.]*', union_by_name = true)")
        assert sorted(duckdb.sql(collected).fetchall()) == sorted(duckdb.sql(posted).fetchall()) != []


def test_report_reads_the_collected_logs(stored):
    posted = read_csv(stored / "all-impressions.csv")[3000:3100]
    version = dien_ctr.report(stored / "logs" / "impressions").versions["v1"]
    assert (version.impressions, version.clicks) == (100, sum(row["clicked"] == "True" for row in posted))
