"""The counters of distinct impressions, clicks and conversions, by the version that served them."""

from collections.abc import Mapping

import numpy as np

from dien_model.calibration import Calibration
from dien_model.counts.decay import CLICK, CONVERSION, IMPRESSION
from dien_model.counts.incremental import Rows
from dien_service.monitoring import metrics
from dien_store.feedback import hash_version

_OTHER_VERSION = "other"  # the label of a version that this worker has not served, as a label holds no user's text


class FeedbackMetrics:
    def __init__(self, calibrations: Mapping[str, Calibration]) -> None:
        self._calibrations = calibrations
        self._first_position = 1  # until a row shows that positions count from 0

    def record(self, rows: Rows) -> None:
        """Add the rows that were counted for the first time."""
        labels = {hash_version(name): name for name in self._calibrations}
        rows = rows.compress(np.isin(rows["kind"], (IMPRESSION, CLICK, CONVERSION)))
        version_N = np.where(np.isin(rows["version"], list(labels)), rows["version"], 0)
        for version in np.unique(version_N).tolist():
            label, served = labels.get(version, _OTHER_VERSION), rows.compress(version_N == version)
            shown, clicks = (served.compress(served["kind"] == kind) for kind in (IMPRESSION, CLICK))
            ctr_N, position_N = shown["prediction"], shown["position"].astype(np.int64) - 1
            self._first_position = int(position_N.min(initial=self._first_position, where=position_N >= 0))
            if label in self._calibrations:
                index_N = np.maximum(position_N - self._first_position, -1)
                ctr_N = np.where(ctr_N > 0, self._calibrations[label].apply_position(ctr_N, index_N), 0)
            metrics.IMPRESSIONS.labels(label).inc(len(shown))
            metrics.PREDICTED_CLICKS.labels(label).inc(float(ctr_N.sum(dtype=float)))
            metrics.CLICKS.labels(label).inc(len(clicks))
            metrics.PREDICTED_CONVERSIONS.labels(label).inc(float(clicks["prediction"].sum(dtype=float)))
            metrics.CONVERSIONS.labels(label).inc(len(served) - len(shown) - len(clicks))
            metrics.REVENUE.labels(label).inc(float(served["revenue"].sum(dtype=float)))
