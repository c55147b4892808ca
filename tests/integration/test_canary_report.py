"""A canary from promotion to its report, through the service and Redis."""

import numpy as np

import dien_ctr
from dien_engine.registry import ModelRegistry
from harness.processes import NO_TIMEOUTS, ServiceProcess, wait_until
from tests.support.versions import copy_version

OLDER, NEWER = "20240101-030000-0000", "20240102-030000-0000"


def test_canary_older_than_the_live_version_is_identified_and_rolled_back(ads, redis_server, tmp_path):
    rng, models, logs = np.random.default_rng(0), tmp_path / "models", tmp_path / "logs"
    for name in (OLDER, NEWER):
        copy_version(ModelRegistry(ads.directory / "models").open_live(), models / name)
    dien_ctr.promote(OLDER, models)

    def serve_users(client, user_count, expected_versions):
        """Both versions get the predicted clicks, but the older one is shown ads with half the bid."""
        wait_until(lambda: {client.rank(f"u{n}", [1]).model_version for n in range(20)} == expected_versions, 60)
        for user in range(user_count):
            bid = 0.5 if client.rank(f"u{user}", [1]).model_version == OLDER else 1
            ranking = client.rank(f"u{user}", [{"ad_id": ad, "bid": bid} for ad in range(20)])
            client.shown(ranking)
            for score in ranking.scores:
                if rng.random() < score.ctr:
                    client.clicked(ranking, score.ad_id)

    with (
        ServiceProcess(models, redis_server.url, *NO_TIMEOUTS) as service,
        dien_ctr.Client(service.url, timeout=60) as client,
    ):
        serve_users(client, 100, {OLDER})
        dien_ctr.promote(NEWER, models)
        serve_users(client, 150, {NEWER})
        dien_ctr.promote(OLDER, models, canary=0.6)
        serve_users(client, 400, {OLDER, NEWER})
    dien_ctr.collect(out=logs, redis_url=redis_server.url)

    result = dien_ctr.report(logs / "impressions")
    [comparison] = result.comparisons
    assert result.verdict[0].startswith("Roll back.")
    assert (comparison.canary, comparison.live, comparison.outcome) == (OLDER, NEWER, "worse")
    assert comparison.metric == "revenue_per_impression" and comparison.lift.low < -0.5 < comparison.lift.high
    assert sum(version.impressions for version in result.versions.values()) == 650 * 20
