"""Simulated days through a real service: rank, report, collect, train from the live version, and swap."""

import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

import dien_ctr
from dien_engine.version import Version
from harness.processes import wait_until
from harness.synthetic_ad_log import SyntheticAdLog, compute_oracle_auc

CANDIDATES, SHOWN = 10, 5
_CLICK_MS = 5000


@dataclass
class DayResult:
    calibration: float  # predicted over true clicks
    live_count_share: float  # of the rankings
    outcome: str
    training_cpu_seconds: float
    id_count: int  # of the items with an embedding
    version_bytes: int
    registry_bytes: int
    redis_bytes: int
    fingerprint_bytes: int  # a part of `redis_bytes`


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _post_feedback(client, rows):
    client.add_impressions(rows)
    clicks = (row for row in rows if row["clicked"])
    client.add_events(
        {"user_id": row["user_id"], "item_id": row["item_id"], "timestamp": row["timestamp"] + _CLICK_MS}
        for row in clicks
    )
    rows.clear()


class DailyLoopSimulation:
    """Each visit ranks a sample of the day's ads and shows the best. The first `first_days` show random ads."""

    report_ms = 60_000  # rows are posted at this age, which is no later than they would count anyway
    kept_version_count = 3

    def __init__(self, directory, redis, first_days, days, visits, users, seed=0, **settings):
        self.log = SyntheticAdLog(first_days + days + 1, visits, users, seed, jitter=0)
        self.logs, self.models, self.redis, self.settings = directory / "logs", directory / "models", redis, settings
        self.rng, self.today = np.random.default_rng(seed), first_days
        shown = pd.concat(self.draw_candidates(day, SHOWN) for day in range(first_days))
        for name, table in self._draw_outcomes(shown).items():
            (self.logs / name).mkdir(parents=True)
            table.to_parquet(self.logs / name / "first.parquet", index=False)
        self._export_items()
        dien_ctr.load(logs=self.logs, redis_url=redis.url)
        self.train(self.models, start=self.models)

    def draw_candidates(self, day, ads):
        """Some of the day's ads for each of its visits, with their true click rates."""
        visit = np.repeat(np.flatnonzero(self.log.day == day), ads)
        ad = self.rng.permuted(np.tile(self.log.get_active_ads(day), (len(visit) // ads, 1)), axis=1)[:, :ads].ravel()
        return self.log.shown.iloc[visit].assign(item_id=ad, rate=self.log.compute_true_ctr(visit, ad))

    def train(self, out, **options):
        return dien_ctr.train(logs=self.logs, out=out, context=["slot"], **self.settings, **options)

    def _draw_outcomes(self, shown):
        shown = shown.drop(columns="rate").assign(clicked=self.rng.random(len(shown)) < shown.rate)
        clicks = shown.loc[shown.clicked, ["user_id", "item_id", "timestamp"]]
        return {"impressions": shown, "events": clicks.assign(timestamp=clicks.timestamp + _CLICK_MS)}

    def _export_items(self):
        """Only today's ads, as an ad server's export has them."""
        items = self.log.items.iloc[self.log.get_active_ads(self.today)]
        items.to_parquet(self.logs / "items.parquet", index=False)
        return items

    def _serve_day(self, client):
        candidates, shown = self.draw_candidates(self.today, CANDIDATES).to_dict("records"), []
        unreported = []
        for first in range(0, len(candidates), CANDIDATES):
            ads = {str(row["item_id"]): row for row in candidates[first : first + CANDIDATES]}
            user, now, context = (
                candidates[first]["user_id"],
                candidates[first]["timestamp"],
                {"slot": candidates[first]["slot"]},
            )
            if unreported and now - unreported[0]["timestamp"] > self.report_ms:
                _post_feedback(client, unreported)
            ranking = client.rank(user, ads, context=context, timestamp=now)
            for score in sorted(ranking.scores, key=lambda score: -score.ctr)[:SHOWN]:
                row = {"user_id": user, "item_id": score.ad_id, "timestamp": now, "context": context, "ctr": score.ctr}
                rate = ads[score.ad_id]["rate"]
                unreported.append(
                    row | {"model_version": ranking.model_version, "clicked": bool(self.rng.random() < rate)}
                )
                shown.append(unreported[-1] | {"rate": rate, "counted": ranking.live_counts})
        _post_feedback(client, unreported)
        return pd.DataFrame(shown)

    def run_day(self, service):
        """Serve one day, then collect, train from the live version and wait for the swap."""
        with dien_ctr.Client(service.url) as client:
            items = self._export_items().to_dict("records")
            client.put_items({"item_id": item.pop("item_id"), "features": item} for item in items)
            shown = self._serve_day(client)
        dien_ctr.collect(out=self.logs, redis_url=self.redis.url)
        started = time.process_time()
        with suppress(dien_ctr.Error):  # the verdict says why
            self.train(self.models, start=self.models)
        seconds = time.process_time() - started
        dien_ctr.prune(self.models, self.kept_version_count)
        model, latest = dien_ctr.Model(self.models), dien_ctr.versions(self.models)[-1]
        wait_until(lambda: service.rank("", ["0"])["model_version"] == model.version)
        self.today += 1

        keys = list(self.redis.client.scan_iter(count=10_000))
        with self.redis.client.pipeline(transaction=False) as pipe:
            for key in keys:
                pipe.memory_usage(key, samples=0)
            used = pd.Series([size or 0 for size in pipe.execute()], keys)
        fingerprint_bytes = used[used.index.str.contains(":seen:")].sum()
        return DayResult(
            calibration=shown.ctr.sum() / shown.rate.sum(),
            live_count_share=shown.counted.mean(),
            outcome=latest.verdict.outcome if latest.version != shown.model_version.iloc[0] else "no version",
            training_cpu_seconds=seconds,
            id_count=Version.open(model.path).load_schema().fields[0].size,
            version_bytes=get_directory_size(model.path),
            registry_bytes=get_directory_size(self.models),
            redis_bytes=used.sum(),
            fingerprint_bytes=fingerprint_bytes,
        )

    def compute_aucs(self, *models):
        """Return each model's AUC on one more day of random ads, and last that of the true rates."""
        pairs = self.draw_candidates(self.today, SHOWN)
        for name, table in self._draw_outcomes(pairs).items():
            table.to_parquet(self.logs / name / "last.parquet", index=False)
        tables = {name: self.logs / name for name in ("events", "impressions")}
        ctrs = [model.score(pairs=pairs, items=self.log.items, **tables) for model in models]
        return [compute_oracle_auc(pairs.rate.to_numpy(), ctr) for ctr in (*ctrs, pairs.rate)]
