"""Daily warm-start training."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dien_ctr
from dien_core.errors import UserError
from dien_model.config import Config
from dien_model.data.increment import select_increment
from dien_model.training.trainer import Trainer
from dien_model.training.warm_start import inherit_config
from harness.daily_loop import DailyLoopSimulation
from harness.processes import NO_TIMEOUTS, ServiceProcess
from harness.synthetic_ad_log import DAY_MS, START_MS, SyntheticAdLog, compute_oracle_auc
from harness.training import CPU, predict_pairs, prepare_dataset, train_checkpoint

CONFIG = Config(model="mean", epochs=1, max_history=10, context=["slot"])
FIRST_DAYS = 10
AD_LOG = SyntheticAdLog(days=FIRST_DAYS + 7, daily=4000, jitter=0)
ITEMS = AD_LOG.items.assign(price=AD_LOG.items.item_id * 0.37, tags=[f"t{n % 5}|u{n % 3}" for n in AD_LOG.items.index])


def get_one_day_tables(day):
    """Return all the events, but only that day's impressions and ads."""
    tables = AD_LOG.build_tables(day + 1)
    shown = tables["impressions"]
    return tables | {
        "impressions": shown[shown.timestamp >= START_MS + day * DAY_MS],
        "items": ITEMS.iloc[AD_LOG.get_active_ads(day)],
    }


def decode_item(encoder, item_id):
    """Return the value, or the offset from the unknown row, of each of an item's slots."""
    fields = [field for field in encoder.schema.item_fields for _ in range(field.width)]
    codes = zip(fields[1:], encoder.items([item_id])[0, 1:], strict=True)
    return [
        field.values[code - field.unknown - 1]
        if field.values and code > field.unknown
        else code - field.unknown * (code > 0)
        for field, code in codes
    ]


@pytest.fixture(scope="module")
def first():
    return train_checkpoint(AD_LOG.build_tables(FIRST_DAYS) | {"items": ITEMS}, CONFIG)


def test_daily_increments_improve_auc_and_keep_vocabulary(first):
    def evaluate_last_day(checkpoint):
        last_day = AD_LOG.day == FIRST_DAYS + 6
        ctr = predict_pairs(checkpoint, AD_LOG.build_tables(FIRST_DAYS + 7) | {"items": ITEMS}, AD_LOG.shown[last_day])
        return compute_oracle_auc(AD_LOG.rates[last_day], ctr), ctr.sum() / AD_LOG.rates[last_day].sum()

    last = first
    for day in range(FIRST_DAYS, FIRST_DAYS + 6):
        tables = get_one_day_tables(day)
        last = train_checkpoint(
            tables | {"impressions": tables["impressions"].replace({"slot": {"footer": None}})}, CONFIG, last
        )
    auc, ratio = evaluate_last_day(last)
    assert auc > evaluate_last_day(first)[0] and ratio == pytest.approx(1, abs=0.15)  # a day has about 350 clicks
    old, new = first.encoder.schema, last.encoder.schema
    assert [(each.values, each.edges) for each in new.fields[1:-1]] == [(f.values, f.edges) for f in old.fields[1:-1]]
    assert new.counting == old.counting and new.clock.merge(old.clock) == new.clock
    assert decode_item(last.encoder, "0") == decode_item(first.encoder, "0")


@pytest.mark.parametrize("column", ["position", "converted"])
def test_warm_start_keeps_count_weights_when_log_gains_count_inputs(first, column):
    tables = AD_LOG.build_tables(FIRST_DAYS) | {"items": ITEMS}
    shown = tables["impressions"]
    tables["impressions"] = shown.assign(
        **{column: (shown.clicked & (shown.index % 5 == 0)).astype(int) * (column == "converted")}
    )
    data = prepare_dataset(tables, CONFIG, first.encoder)
    counting = data.encoder.schema.counting
    assert len(data.counts.features.list_input_keys()) == counting.width > first.encoder.schema.counting.width
    network = Trainer(data, CONFIG, CPU, parent=first)._build_learner(data.targets.time > 0).network
    child, pairs = replace(first, encoder=data.encoder, weights=network.state_dict()), shown[-500:]
    np.testing.assert_allclose(predict_pairs(child, tables, pairs), predict_pairs(first, tables, pairs), rtol=0.01)


def test_warm_start_rejects_truncated_events(first):
    tables = get_one_day_tables(FIRST_DAYS)
    events = tables["events"]
    with pytest.raises(UserError, match="--from needs the earlier events too"):
        train_checkpoint(tables | {"events": events[events.timestamp >= START_MS + FIRST_DAYS * DAY_MS]}, CONFIG, first)


def test_increment_size_depends_on_new_rows_not_log_length(first):
    for days in (6, 20):
        data = prepare_dataset(SyntheticAdLog(days, daily=16_000).build_tables(days), CONFIG)
        yesterday = START_MS + (days - 1) * DAY_MS
        parent = first.summary.model_copy(update={"last_time": yesterday - 1, "tail_start": yesterday})
        selected_N = select_increment(data, parent)
        assert selected_N[data.targets.time >= yesterday].all() and selected_N.sum() == pytest.approx(
            4 * 16_000, rel=0.03
        )
    assert select_increment(data, parent.model_copy(update={"last_time": data.targets.last_time})) is None


def test_idle_ids_expire_unless_ids_often_return():
    def build_period(number, ids):
        """Return 40 days of events on 20 ads, each with a unique brand."""
        row = np.arange(2000)
        time = START_MS + number * 40 * DAY_MS + row * (40 * DAY_MS // 2000)
        events = pd.DataFrame({"user_id": row % 50, "item_id": ids + row % 20, "timestamp": time})
        return {"events": events, "items": pd.DataFrame({"item_id": ids + row[:20], "brand": ids + row[:20]})}

    encoder, sizes = None, []
    for number in range(4):
        encoder = prepare_dataset(build_period(number, 20 * number), Config(live_counts=False), encoder).encoder
        sizes.append([len(encoder.catalogue), *(field.size for field in encoder.schema.item_fields)])
    assert sizes == [[20] * 3] * 4
    returned = prepare_dataset(build_period(12, 60), Config(live_counts=False), encoder).encoder
    assert set(returned.item_ids) == set(encoder.item_ids)


def test_warm_start_inherits_settings_and_ignores_new_column(first, capsys):
    config = inherit_config(Config(max_history=5), first.config)
    assert (config.model, config.context, config.max_history) == ("mean", ("slot",), 5)
    tables = get_one_day_tables(FIRST_DAYS)
    items = tables["items"].assign(size=lambda rows: rows.item_id % 2).iloc[:, ::-1]
    schema = prepare_dataset(tables | {"items": items}, config, first.encoder).encoder.schema
    assert [field.name for field in schema.fields] == [field.name for field in first.encoder.schema.fields]
    assert "the earlier version lacks them: size" in capsys.readouterr().err


def test_warm_start_accepts_log_trimmed_to_weeks(first):
    data = prepare_dataset(SyntheticAdLog(30, daily=500).build_tables(30), CONFIG)
    long_lived = first.summary.model_copy(update={"last_time": START_MS + 29 * DAY_MS, "events": 10**6})
    assert select_increment(data, long_lived).any()


def test_daily_loop_promotes_calibrated_versions(tmp_path, redis_server):
    run = DailyLoopSimulation(
        tmp_path, redis_server, first_days=8, days=2, visits=500, users=200, model="mean", epochs=1, max_history=10
    )
    run.report_ms, run.kept_version_count = 15 * 60_000, 2
    with ServiceProcess(run.models, redis_server.url, *NO_TIMEOUTS) as served:
        days = [run.run_day(served) for _ in range(2)]
    assert all(day.outcome in ("passed", "undecided") and day.live_count_share > 0.9 for day in days)
    assert np.mean([day.calibration for day in days]) == pytest.approx(1, abs=0.15)
    versions = dien_ctr.versions(run.models)
    assert [each.verdict.parent for each in versions[1:]] == [each.version for each in versions[:-1]]
    assert len(versions) == 2 and days[-1].id_count > days[0].id_count
