"""The counters of impressions and their predictions."""

import numpy as np
import pytest

from dien_model.calibration import Calibration
from dien_model.counts.incremental import ROW
from dien_service.monitoring import metrics
from dien_service.monitoring.feedback import FeedbackMetrics
from dien_store.feedback import hash_version


@pytest.mark.parametrize("first_position", [0, 1])
def test_predicted_clicks_are_summed_at_the_logged_position(first_position):
    version, rows = f"from-{first_position}", np.zeros(3, ROW)
    calibration = Calibration.model_construct(position_offsets=[0, -np.log(3)], missing_position_offset=-np.log(9))
    rows["version"], rows["prediction"] = hash_version(version), 0.5
    rows["position"] = [first_position + 1, first_position + 2, 0]
    FeedbackMetrics({version: calibration}).record(rows)
    assert metrics.PREDICTED_CLICKS.labels(version)._value.get() == pytest.approx(0.5 + 0.25 + 0.1)
