# For `promtool test rules`. In each test no alert fires at first, and then exactly one does.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="dien"}', values: 1 1 1 0+0x10}
    promql_expr_test:
      - {expr: &firing 'group by (alertname) (ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="DienDown"}', value: 1}]}

  - interval: 1m
    input_series:
      - &up {series: 'up{job="dien"}', values: 1+0x1700}
      - {series: 'dien_request_duration_seconds_count{job="dien", route="rank", status="200"}', values: 0+1000x30}
      - {series: 'dien_problems_total{job="dien", reason="overloaded"}', values: 0+5x10 100+50x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="DienShedding"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_request_duration_seconds_count{job="dien", route="rank", status="200"}', values: 0+1000x30}
      - {series: 'dien_problems_total{job="dien", reason="late"}', values: 0+5x10 100+50x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="DienLate"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - series: 'dien_request_duration_seconds_bucket{job="dien", route="rank", status="200", le="0.05"}'
        values: 0+1000x15 15900+900x20
      - series: 'dien_request_duration_seconds_bucket{job="dien", route="rank", status="200", le="0.25"}'
        values: 0+1000x36
      - series: 'dien_request_duration_seconds_bucket{job="dien", route="rank", status="200", le="+Inf"}'
        values: 0+1000x36
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="DienSlow"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_problems_total{job="dien", reason="internal"}', values: 1+0x10 2+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="DienInternalErrors"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_redis_errors_total{job="dien"}', values: 0 0 3+0x8 4+9x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="DienRedisErrors"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x60}
      - {series: 'dien_rankings_total{job="dien", history="empty"}', values: 0+500x20 13000+3000x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 50m, exp_samples: [{labels: '{alertname="DienEmptyHistories"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x70}
      - {series: 'dien_events_total{job="dien"}', values: 0+100x30 3000+0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 65m, exp_samples: [{labels: '{alertname="DienEventsStopped"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_candidates_total{job="dien"}', values: 0+1000x60}
      - {series: 'dien_unknown_ads_total{job="dien"}', values: 0+50x20 1300+300x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 50m, exp_samples: [{labels: '{alertname="DienUnknownAds"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x1700}
      - {series: 'dien_missing_features_total{job="dien", field="brand"}', values: 0+200x1560 312900+900x140}
    promql_expr_test:
      - {expr: *firing, eval_time: 26h, exp_samples: []}
      - {expr: *firing, eval_time: 28h, exp_samples: [{labels: '{alertname="DienMissingFeatures"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x90}
      - {series: 'dien_clamped_rankings_total{job="dien"}', values: 0+300x40 12900+900x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}
      - {expr: *firing, eval_time: 85m, exp_samples: [{labels: '{alertname="DienClampedTimes"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_score_count{job="dien"}', values: 0+1000x1700}
      - {series: 'dien_score_sum{job="dien"}', values: 0+30x1560 46810+10x140}
    promql_expr_test:
      - {expr: *firing, eval_time: 26h, exp_samples: []}
      - {expr: *firing, eval_time: 28h, exp_samples: [{labels: '{alertname="DienScoresShifted"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_model_created_timestamp_seconds{job="dien"}', values: -255600+0x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - {expr: *firing, eval_time: 95m, exp_samples: [{labels: '{alertname="DienModelStale"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_model_loads_total{job="dien", outcome="rejected"}', values: _x10 1+0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="DienModelRejected"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x70}
      - {series: 'dien_impressions_total{job="dien", version="a"}', values: 0+500x30 15000+0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 45m, exp_samples: []}
      - {expr: *firing, eval_time: 65m, exp_samples: [{labels: '{alertname="DienImpressionsStopped"}', value: 1}]}

  # No rows are reported for 30 minutes. Then the stream starts, and later stops.
  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x100}
      - {series: 'dien_rankings_without_counts_total{job="dien"}', values: 0+1000x30 30000+0x30 31000+1000x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - {expr: *firing, eval_time: 90m, exp_samples: [{labels: '{alertname="DienWithoutCounts"}', value: 1}]}

  # Version b is equally miscalibrated from the start, but has too few clicks to alert.
  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_predicted_clicks_total{job="dien", version="a"}', values: 0+11x400}
      - {series: 'dien_clicks_total{job="dien", version="a"}', values: 0+10x200 2000+2x200}
      - {series: 'dien_predicted_clicks_total{job="dien", version="b"}', values: 0+1x400}
      - {series: 'dien_clicks_total{job="dien", version="b"}', values: 0+0.2x400}
    promql_expr_test:
      - {expr: *firing, eval_time: 200m, exp_samples: []}
      - {expr: *firing, eval_time: 280m, exp_samples: [{labels: '{alertname="DienClicksMispredicted"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_journal_drops_total{job="dien"}', values: 0+0x10 5+5x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 13m, exp_samples: [{labels: '{alertname="DienJournalFull"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x30}
      - {series: 'dien_rankings_total{job="dien", history="degraded"}', values: 0+10x10 400+300x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 22m, exp_samples: [{labels: '{alertname="DienDegraded"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_count_lag_seconds{job="dien"}', values: 1 1 90 1+0x7 60+60x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 18m, exp_samples: [{labels: '{alertname="DienCountsLagging"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_uncollected_seconds{job="dien"}', values: 0+60x10 0+60x80}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - {expr: *firing, eval_time: 85m, exp_samples: [{labels: '{alertname="DienNothingCollected"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_impressions_total{job="dien", version="a"}', values: 0+500x120}
      - {series: 'dien_clicks_total{job="dien", version="a"}', values: 0+10x60 600+0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 80m, exp_samples: []}
      - {expr: *firing, eval_time: 110m, exp_samples: [{labels: '{alertname="DienClicksStopped"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_clicks_total{job="dien", version="a"}', values: 0+10x620}
      - {series: 'dien_conversions_total{job="dien", version="a"}', values: 0+1x200 200+0x420}
    promql_expr_test:
      - {expr: *firing, eval_time: 500m, exp_samples: []}
      - {expr: *firing, eval_time: 610m, exp_samples: [{labels: '{alertname="DienConversionsStopped"}', value: 1}]}

  - interval: 1m
    input_series:
      - *up
      - {series: 'dien_rankings_total{job="dien", history="whole"}', values: 0+1000x60}
      - {series: 'dien_unknown_context_total{job="dien", field="slot"}', values: 0+50x20 1300+300x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 50m, exp_samples: [{labels: '{alertname="DienUnknownContext"}', value: 1}]}
