"""The store's Prometheus metrics. The service exports them with its own."""

from prometheus_client import Counter, Gauge

REDIS_ERRORS = Counter("dien_redis_errors", "Calls to Redis that failed.")
JOURNAL_DROPS = Counter("dien_journal_drops", "Rows that will not be collected, as the journal was full.")
UNCOUNTED_ROWS = Counter("dien_uncounted_rows", "Rows too old to be told from repeats, and so not counted.", ["kind"])
COUNT_LAG = Gauge("dien_count_lag_seconds", "The age of the oldest row not yet counted.", multiprocess_mode="livemax")
COLLECT_LAG = Gauge(
    "dien_uncollected_seconds", "The age of the oldest row not yet collected.", multiprocess_mode="livemax"
)
