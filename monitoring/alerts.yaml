# `spec` comes last: docker-compose.yml takes all that follows it as a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: dien
spec:
  groups:
    - name: dien-service
      rules:
        - alert: DienDown
          expr: absent(up{job="dien"} == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Prometheus cannot scrape any replica.
            description: >-
              Read the last line of a replica's log. It does not start without keys, a live model and Redis.
              If the replicas are ready, check that the NetworkPolicy admits Prometheus.

        - alert: DienShedding
          expr: >-
            sum(rate(dien_problems_total{job="dien", reason="overloaded"}[5m]))
            / sum(rate(dien_request_duration_seconds_count{job="dien", route="rank"}[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of rank requests are rejected because of overload.
            description: >-
              Add replicas, and see whether the autoscaler is at its maximum.
              If traffic has not grown, look for more ads per request or a new model with longer histories.

        - alert: DienLate
          expr: >-
            sum(rate(dien_problems_total{job="dien", reason="late"}[5m]))
            / sum(rate(dien_request_duration_seconds_count{job="dien", route="rank"}[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of rank requests miss their deadline.
            description: >-
              See which stage has grown. For queue, add replicas. For redis, look at its latency and the network.
              If none has, a client has set a timeout_ms too short for its number of ads.

        - alert: DienSlow
          expr: >-
            histogram_quantile(0.99, sum by (le) (
            rate(dien_request_duration_seconds_bucket{job="dien", route="rank", status="200"}[5m]))) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The p99 of ranking is over 100 ms.
            description: >-
              See which stage has grown. For queue, add replicas. For inference, look for CPU throttling,
              more ads per request, or a model that runs on the CPU instead of a GPU.

        - alert: DienInternalErrors
          expr: sum(rate(dien_problems_total{job="dien", reason="internal"}[5m])) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Requests fail with 500.
            description: >-
              The log has each traceback under its request id.
              If they began with a new image or model version, roll that back.

        - alert: DienRedisErrors
          expr: sum(rate(dien_redis_errors_total{job="dien"}[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: Calls to Redis fail.
            description: >-
              The log says whether Redis is unreachable or full. If it is full, raise maxmemory, and do not turn on
              eviction. Do not restart the replicas: they reconnect, and a new one cannot start without Redis.

        - alert: DienCountsLagging
          expr: max(dien_count_lag_seconds{job="dien"}) > 30
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The aggregator is over 30 s behind the accepted events and impressions.
            description: >-
              The live counts are stale. The serving workers share the aggregation, so add replicas.
              If their CPU is not saturated, check Redis's latency and the workers' logs.

        - alert: DienNothingCollected
          expr: max(dien_uncollected_seconds{job="dien"}) > 3600
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Accepted events or impressions have not been collected for over an hour.
            description: >-
              Training does not see them, and they are lost once the journal is full. Check that `dien collect`
              is scheduled, and that it can reach Redis and write its output directory.

        - alert: DienJournalFull
          expr: sum(rate(dien_journal_drops_total{job="dien"}[5m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Events and impressions are accepted, but will never be collected.
            description: >-
              The journal in Redis is full. Read the log of the last `dien collect`, and run it more often.

    - name: dien-data
      rules:
        - alert: DienEmptyHistories
          expr: >-
            sum(rate(dien_rankings_total{job="dien", history!="whole"}[10m]))
            / sum(rate(dien_rankings_total{job="dien"}[10m])) > 0.5
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Most rankings have an empty or incomplete history.
            description: >-
              Check that ranking and events use the same user ids. If Redis has lost its data, run `dien load` again.
              Where most visitors really are new, raise the threshold.

        - alert: DienDegraded
          expr: >-
            sum(rate(dien_rankings_total{job="dien", history="degraded"}[5m]))
            / sum(rate(dien_rankings_total{job="dien"}[5m])) > 0.1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Over 10% of the rankings are degraded.
            description: >-
              Redis fails, was never loaded, or lacks what the model reads. The log names the fix.

        - alert: DienEventsStopped
          expr: >-
            sum(rate(dien_events_total{job="dien"}[15m])) == 0
            and sum(rate(dien_events_total{job="dien"}[1d])) > 0
            and sum(rate(dien_rankings_total{job="dien"}[15m])) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Rankings continue, but events have stopped.
            description: >-
              Histories are going stale. Check what posts to /v1/events, and its admin key.
              Send the missed events with their own timestamps: duplicates are ignored.

        - alert: DienImpressionsStopped
          expr: >-
            sum(rate(dien_impressions_total{job="dien"}[15m])) == 0
            and sum(rate(dien_impressions_total{job="dien"}[1d])) > 0
            and sum(rate(dien_rankings_total{job="dien"}[15m])) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Rankings continue, but impressions have stopped.
            description: >-
              New ads no longer learn from their clicks, and the next training lacks this period. Check what posts to
              /v1/impressions, and its key. Send the missed ones with their own timestamps: duplicates are ignored.

        - alert: DienClicksStopped
          # The second condition is the number of clicks expected at the last week's CTR.
          expr: >-
            sum(increase(dien_clicks_total{job="dien"}[30m])) == 0
            and sum(increase(dien_impressions_total{job="dien"}[30m]))
            * sum(rate(dien_clicks_total{job="dien"}[7d])) / sum(rate(dien_impressions_total{job="dien"}[7d])) > 20
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Impressions continue, but clicks have stopped.
            description: >-
              Rankings fall back to the model without counts, and the next training would learn these impressions
              as non-clicks. Check what reports the clicks, and send the missed ones: duplicates are ignored.

        - alert: DienConversionsStopped
          expr: >-
            sum(increase(dien_conversions_total{job="dien"}[6h])) == 0
            and sum(increase(dien_clicks_total{job="dien"}[6h]))
            * sum(rate(dien_conversions_total{job="dien"}[7d])) / sum(rate(dien_clicks_total{job="dien"}[7d])) > 20
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Clicks continue, but conversions have stopped.
            description: >-
              Predicted conversion rates will fall, and ads with a cpa_bid will lose auctions. Check what reports
              the conversions. If they arrive in daily batches, widen this rule's 6h windows.

        - alert: DienWithoutCounts
          # The second condition excludes a deployment that has never received events or impressions.
          expr: >-
            sum(rate(dien_rankings_without_counts_total{job="dien"}[10m]))
            / sum(rate(dien_rankings_total{job="dien"}[10m])) > 0.5
            and sum(rate(dien_rankings_without_counts_total{job="dien"}[7d]))
            / sum(rate(dien_rankings_total{job="dien"}[7d])) < 0.9
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Most rankings have lost their live counts.
            description: >-
              The model ranks without them, which is worse for new ads. The stream of events, impressions or clicks has
              stopped or lags, or clients rank with a past timestamp. Compare the rows' timestamps with the clock.

        - alert: DienUnknownAds
          expr: >-
            sum(rate(dien_unknown_ads_total{job="dien"}[10m]))
            / sum(rate(dien_candidates_total{job="dien"}[10m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Over 10% of the scored ads are in neither the model nor the catalogue.
            description: >-
              Replies list them in unknown_ads. Post new ads to /v1/items, or send their features with the request.
              Ids are text, so check for lost leading zeros.

        - alert: DienUnknownContext
          expr: >-
            sum by (field) (rate(dien_unknown_context_total{job="dien"}[10m]))
            / scalar(sum(rate(dien_rankings_total{job="dien"}[10m]))) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Over 10% of the rankings have a value of {{ $labels.field }} that was not in the training data."
            description: >-
              Replies list the field in unknown_context. Values are case-sensitive, so check the clients' spelling.
              If the value is new, retrain once its impressions are collected.

        - alert: DienMissingFeatures
          expr: >-
            (sum by (field) (rate(dien_missing_features_total{job="dien"}[30m]))
            / scalar(sum(rate(dien_rankings_total{job="dien"}[30m]))) > 0.1)
            unless 2 * sum by (field) (rate(dien_missing_features_total{job="dien"}[30m] offset 1d))
            / scalar(sum(rate(dien_rankings_total{job="dien"}[30m] offset 1d)))
            > sum by (field) (rate(dien_missing_features_total{job="dien"}[30m]))
            / scalar(sum(rate(dien_rankings_total{job="dien"}[30m])))
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.field }} is missing at least twice as often as a day ago."
            description: >-
              GET /v1/model says whether the field is an ad's, a user's or the context's.
              Fix the catalogue feed, the profile feed or the client that has stopped sending it.

        - alert: DienClampedTimes
          expr: >-
            sum(rate(dien_clamped_rankings_total{job="dien"}[10m]))
            / sum(rate(dien_rankings_total{job="dien"}[10m])) > 0.5
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Most histories hold an event older or newer than any in training.
            description: >-
              Check the clients' clocks and timestamps. If they are right, train on a log that spans as long
              as the stored histories do, or set max_age_days.

    - name: dien-model
      rules:
        - alert: DienScoresShifted
          expr: >-
            abs(log2(
            (sum(rate(dien_score_sum{job="dien"}[30m])) / sum(rate(dien_score_count{job="dien"}[30m])))
            / (sum(rate(dien_score_sum{job="dien"}[30m] offset 1d))
            / sum(rate(dien_score_count{job="dien"}[30m] offset 1d))))) > 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The mean score has doubled or halved in a day.
            description: >-
              If it moved with a new version, run `dien rollback`.
              If not, the inputs have changed: look at empty histories, unknown ads and missing features.

        - alert: DienClicksMispredicted
          expr: >-
            abs(log2(sum by (version) (increase(dien_predicted_clicks_total{job="dien"}[3h]))
            / sum by (version) (increase(dien_clicks_total{job="dien"}[3h])))) > 0.32
            and sum by (version) (increase(dien_predicted_clicks_total{job="dien"}[3h])) > 300
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The clicks that {{ $labels.version }} predicts are over 1.25 times or under 0.8 of the observed ones."
            description: >-
              If it began with this version, run `dien rollback`. If the clicks fell at once, check that they are
              still reported, before the next training.

        - alert: DienModelStale
          expr: time() - min(dien_model_created_timestamp_seconds{job="dien"}) > 3 * 86400
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The live model is over three days old.
            description: >-
              `dien versions` says why newer ones were not promoted, and whether a canary or a rollback is active.
              If there are none, read the log of the last training job.

        - alert: DienModelRejected
          # The counter first appears at 1, which increase() does not see.
          expr: >-
            increase(dien_model_loads_total{job="dien", outcome="rejected"}[1h]) > 0
            or (dien_model_loads_total{job="dien", outcome="rejected"}
            unless dien_model_loads_total{job="dien", outcome="rejected"} offset 1h)
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} has rejected a model version, and serves the old one."
            description: >-
              Its log has the reason. Fix the version or its object store, or promote a good one soon:
              a replica that starts now has no old version to fall back on.
