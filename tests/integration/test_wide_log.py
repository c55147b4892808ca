"""One weighted wide table of impressions, from training to the service."""

import numpy as np
import pandas as pd
import pytest

import dien_ctr
from harness.processes import ServiceProcess, wait_until

START_MS = 1_700_000_000_123
CTR_BY_BRAND = np.array([0.01, 0.03, 0.08])


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    user, item = rng.integers(500, size=40_000), rng.integers(30, size=40_000)
    columns = {"user_id": user.astype(str), "item_id": item.astype(str), "brand": item % 3, "gender": user % 2}
    time_ms, clicked = START_MS + 10_001 * np.arange(len(user)), rng.random(len(user)) < CTR_BY_BRAND[item % 3]
    return pd.DataFrame(columns | {"timestamp": time_ms, "clicked": clicked})


@pytest.fixture(scope="module")
def directory(log, tmp_path_factory):
    """Has logs/, with a tenth of the non-clicks at weight 10, and models/ trained on it."""
    directory = tmp_path_factory.mktemp("wide")
    (directory / "logs").mkdir()
    sample = log[log.clicked | (log.index % 10 == 0)]
    sample.assign(weight=np.where(sample.clicked, 1, 10)).to_csv(directory / "logs/impressions.csv", index=False)
    settings = {"ad_fields": ["brand"], "context": ["gender"], "max_history": 4, "epochs": 3, "batch_size": 128}
    dien_ctr.train(logs=directory / "logs", out=directory / "models", **settings)
    return directory


def test_model_of_a_sampled_log_is_calibrated_on_the_full_log(log, directory):
    model, pairs = dien_ctr.Model(directory / "models"), log[-4000:]
    predicted = pd.Series(model.score(pairs=pairs, impressions=log)).groupby(pairs.brand.to_numpy()).mean()
    assert predicted.is_monotonic_increasing and predicted.mean() == pytest.approx(CTR_BY_BRAND.mean(), rel=0.15)
    assert np.isfinite(model.score(pairs=pairs[:5], impressions=log[~log.clicked][:100])).all()
    with pytest.raises(dien_ctr.Error, match="histories come from the impressions"):
        model.evaluate(events=log)


def test_service_matches_score_for_loaded_and_posted_clicks(log, directory, redis_server):
    sample = pd.read_csv(directory / "logs/impressions.csv", dtype={"user_id": str, "item_id": str})
    log = pd.concat([sample[sample.timestamp < log.timestamp[20_000]], log[20_000:]], ignore_index=True)
    dien_ctr.load(impressions=log, redis_url=redis_server.url)
    user_id, now_ms = log[log.clicked].user_id.mode()[0], int(log.timestamp.max()) + 200_000
    click = {"user_id": user_id, "item_id": "7", "timestamp": now_ms - 150_000, "clicked": True}
    ad_ids = [str(n) for n in range(30)]
    pairs = pd.DataFrame({"user_id": user_id, "item_id": ad_ids, "timestamp": now_ms, "gender": 1})
    expected = dien_ctr.Model(directory / "models").score(
        pairs=pairs, impressions=pd.concat([log, pd.DataFrame([click])])
    )
    with ServiceProcess(directory / "models", redis_server.url, "--workers", 1) as service:
        service.http.post("/v1/impressions", json={"impressions": [click]}).raise_for_status()

        def scores_match():
            actual = service.get_ctrs(user_id, ad_ids, timestamp=now_ms, context={"gender": 1})
            return [actual[ad_id] for ad_id in ad_ids] == pytest.approx(expected.tolist(), abs=1e-5)

        wait_until(scores_match, 30)  # posted rows are counted asynchronously
