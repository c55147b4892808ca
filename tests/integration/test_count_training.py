"""Models trained with live counts: their robustness to one user, and the position term."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.positions import simulate_position_log
from harness.synthetic_ad_log import DAY_MS, START_MS, SyntheticAdLog
from harness.training import CPU


# With impressions, one ad's CTR is noisy between trainings, so that case averages over several.
@pytest.mark.parametrize(("tables", "ad_count"), [(["events"], 1), (["events", "impressions"], 6)])
def test_one_user_with_2000_clicks_on_an_ad_barely_changes_other_users_scores(tables, ad_count):
    baseline, end = SyntheticAdLog(days=3, daily=8000).build_tables(3), START_MS + 3 * DAY_MS
    ad_ids, index = 30 + np.arange(ad_count), np.arange(ad_count * 2000)
    click_time = end - 200_000 - index * (1700 // ad_count)
    clicks = pd.DataFrame({"user_id": "robot", "item_id": ad_ids[index % ad_count], "timestamp": click_time})
    robot = {"events": clicks, "impressions": clicks.assign(timestamp=clicks.timestamp - 500, clicked=True)}

    def train_and_score(*logs):
        joined = {name: pd.concat([each[name].astype({"user_id": str}) for each in logs]) for name in tables}
        config = Config(model="mean", epochs=2)
        [data] = prepare_datasets(Sources(**joined, items=baseline["items"]), ReadOptions(), config)
        network = Trainer(data, config, CPU).run().build_network()
        others_U = np.flatnonzero((data.targets.time > end - 3_600_000) & (data.targets.user < 600))
        ctr_UC = network.predict(
            data.build_inputs(others_U, np.tile(np.arange(len(data.items_NS)), (len(others_U), 1)))
        )
        clicked_C = np.isin(data.items_NS[:, 0], data.encoder.items([*map(str, ad_ids)])[:, 0])
        return ctr_UC[:, clicked_C].mean(), ctr_UC.mean()

    (ad_ctr, mean_ctr), (moved_ad_ctr, moved_mean_ctr) = train_and_score(baseline), train_and_score(baseline, robot)
    assert moved_ad_ctr == pytest.approx(ad_ctr, rel=0.35) and moved_mean_ctr == pytest.approx(mean_ctr, rel=0.1)


def test_position_term_removes_the_bias_of_a_logging_policy():
    events, shown, merit = simulate_position_log(slates=8000)

    def compute_rank_correlation(impressions):
        config = Config(model="mean", epochs=3)
        [data] = prepare_datasets(Sources(events, impressions=impressions), ReadOptions(), config)
        network, last = (
            Trainer(data, config, CPU).run().build_network(),
            data.targets.time.argmax()[None],
        )
        by_code = {code: row for row, code in enumerate(data.items_NS[:, 0])}
        ads = [by_code[code] for code in data.encoder.items([str(ad) for ad in range(len(merit))])[:, 0]]
        return spearmanr(network.predict(data.build_inputs(last, np.array([ads])))[0], merit).statistic

    assert compute_rank_correlation(shown) > max(0.8, compute_rank_correlation(shown.drop(columns="position")) + 0.1)
