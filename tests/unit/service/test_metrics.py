"""Buffered histograms, against prometheus_client's own `observe`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram

from dien_service.monitoring import metrics


@given(st.lists(st.floats(0, 5) | st.sampled_from([1, 2])))
def test_flushed_buffer_equals_observing_each_value(values):
    buffered, expected = (Histogram("h", "", buckets=(1, 2), registry=None) for _ in range(2))
    for value in values:
        metrics.get_buffer(buffered).append(value)
        expected.observe(value)
    metrics.flush_buffers()
    metrics.flush_buffers()
    actual_values, expected_values = ([s.value for s in each.collect()[0].samples] for each in (buffered, expected))
    assert actual_values == pytest.approx(expected_values)
