"""Fit the scales of a log's live counts, and the silence after which a stream is stale."""

from dataclasses import replace

import numpy as np

from dien_model.config import Config
from dien_model.counts.decay import EVENT, FIRST, IMPRESSION, LAST
from dien_model.counts.features import CountFeatures
from dien_model.data.dataset import Dataset
from dien_model.data.timeline import Targets
from dien_model.evaluation.eval_set import EvalSet
from dien_model.features.count_stats import CountFeatureStats
from dien_model.features.encoder import Encoder

_SAMPLE_SIZE = 20_000
_MIN_SILENCE_MINUTES = 15


def build_initial_stats(targets: Targets, config: Config) -> CountFeatureStats | None:
    if not config.live_counts:
        return None
    click_rate, converted_share = (
        0 if label_N is None else float(np.average(label_N, weights=targets.weight))
        for label_N in (targets.clicked, targets.converted)
    )
    weight_N = np.ones(0) if targets.weight is None else targets.weight[targets.weight > 1]
    return CountFeatureStats(
        sampling_rate=1 / float(weight_N.mean()) if len(weight_N) else 1,
        click_rate=min(click_rate, 0.99),
        conversion_rate=converted_share and min(converted_share / click_rate, 0.99),
        positions=targets.position is not None,
        pair_recency=True,
    )


def fit_counts(data: Dataset, parent: CountFeatureStats | None) -> Dataset:
    """Return `data` with fitted statistics in place of those of `build_initial_stats`."""
    if not (counts := data.counts):
        return data

    def with_stats(counting: CountFeatureStats) -> Dataset:
        old = data.encoder
        encoder = Encoder(old.schema.with_count_stats(counting), old.catalogue, old.item_ids, old.last_used)
        return replace(data, encoder=encoder, counts=replace(counts, features=CountFeatures(encoder.schema)))

    if parent and parent.is_compatible(counts.features.counting):  # the inherited weights expect its scales
        sampling_rate = min(parent.sampling_rate, counts.features.counting.sampling_rate)
        return with_stats(parent.model_copy(update={"sampling_rate": sampling_rate}))
    sample = EvalSet.draw(data, data.targets.time >= 0, _SAMPLE_SIZE)
    total_UKH = counts.compute_totals(data.targets.time[sample.target_U])

    def fit_max_silence(kind: int) -> int:
        """Return a limit well above the gaps that the log has at night and on holidays."""
        gap_U = total_UKH[:, kind, LAST]
        return max(_MIN_SILENCE_MINUTES, round(3 * np.quantile(gap_U, 0.999))) if gap_U.any() else 0

    counting = counts.features.counting.model_copy(
        update={
            "impressions_silence": fit_max_silence(IMPRESSION),
            "events_silence": 0 if data.encoder.schema.clicks_are_events else fit_max_silence(EVENT),
            "most_traffic": total_UKH[..., :FIRST].max(0).clip(min=1).ravel().tolist(),
        }
    )
    values_UCK, _ = with_stats(counting).compute_count_values(sample.target_U, sample.item_UC)
    values_NK = values_UCK.reshape(sample.item_UC.size, -1)[:, 1:]
    mean_K, deviation_K = values_NK.mean(0), values_NK.std(0).clip(min=0.1)
    # A user's counts with an ad are rarely non-zero, so their deviation alone would make one row an outlier.
    user = slice(-counts.features.user_width, None)
    deviation_K[user] = np.maximum(deviation_K, np.abs(values_NK - mean_K).max(0) / 3)[user]
    ranges = values_NK.min(0), values_NK.max(0), mean_K, deviation_K
    # The first value is always 1, and stays so: it tells the network that there are counts.
    scales = [(1.0, 1.0, 0.0, 1.0), *map(tuple, np.column_stack(ranges).tolist())]
    return with_stats(counting.model_copy(update={"scales": scales}))
