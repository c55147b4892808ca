# CPU: docker compose up --build
# GPU: docker compose --profile gpu up --build --scale dien=0
name: dien

x-hardened: &hardened
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-serving: &serving
  <<: *hardened
  environment:
    DIEN_REDIS_URL: redis://redis:6379
    # Without keys the API is unauthenticated, on loopback only. Keys that are set are enforced.
    DIEN_OPEN: "true"
    DIEN_RANK_KEYS: ${DIEN_RANK_KEYS:-}
    DIEN_ADMIN_KEYS: ${DIEN_ADMIN_KEYS:-}
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["models:/models:ro"]
  stop_grace_period: 20s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 10s
    start_period: 2m
  depends_on:
    redis: {condition: service_healthy}
    demo: {condition: service_completed_successfully}

x-job: &job
  <<: *hardened
  build: {context: ., target: train}
  init: true
  entrypoint: [sh, -ec]
  environment:
    DIEN_REDIS_URL: redis://redis:6379
    COLLECT_SECONDS: ${DIEN_COLLECT_SECONDS:-600}
    TRAIN_SECONDS: ${DIEN_TRAIN_SECONDS:-86400}
  volumes: ["models:/models", "logs:/logs"]
  depends_on:
    demo: {condition: service_completed_successfully}

services:
  redis:
    <<: *hardened
    image: redis:8.8
    user: "999:999"
    command: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 2m

  # Loads and trains on the directory DIEN_LOGS, or on the simulated shop. If a model exists, it only loads an empty Redis.
  demo:
    <<: *job
    restart: "no"
    command:
      - |
        if [ -e /models/live.json ]; then
          keys=$$(python -c "import redis; print(redis.from_url('$$DIEN_REDIS_URL').dbsize())")
          if [ "$$keys" = 0 ] && [ -d /logs/events ]; then dien load --logs /logs; fi
          exit 0
        fi
        if [ -n "$$(ls /initial)" ]; then
          cp -R --no-preserve=mode /initial/. /logs
        else
          dien demo --write /tmp/shop
          for table in events items; do install -D -m 644 /tmp/shop/$$table.csv /logs/$$table/shop.csv; done
          set -- --epochs 3
        fi
        dien load --logs /logs
        dien train --logs /logs --out /models "$$@"
    volumes: ["models:/models", "logs:/logs", "${DIEN_LOGS:-empty}:/initial:ro"]
    depends_on:
      redis: {condition: service_healthy}

  collect:
    <<: *job
    command:
      - |
        while sleep $$COLLECT_SECONDS; do dien collect --out /logs || true; done

  # Runs at midnight UTC. A version that fails the gate is not promoted, and the log gives the reason.
  train:
    <<: *job
    command:
      - |
        while sleep $$((TRAIN_SECONDS - $$(date +%s) % TRAIN_SECONDS)); do
          dien train --logs /logs --from /models --out /models || true
          dien prune --model /models --keep 7
        done

  dien:
    <<: *serving
    build: {context: ., target: cpu}

  dien-gpu:
    <<: *serving
    build: {context: ., target: gpu}
    profiles: [gpu]
    networks:
      default: {aliases: [dien]}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.17.0
    user: "65534:65534"
    entrypoint: [sh, -ec]
    # The alerts are defined once, as a PrometheusRule, whose spec is a plain rule file.
    command:
      - |
        sed '1,/^spec:/d' /monitoring/alerts.yaml > /tmp/alerts.yaml
        exec prometheus --config.file=/monitoring/prometheus.yaml --storage.tsdb.path=/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/monitoring:ro", "prometheus:/prometheus"]

  grafana:
    <<: *hardened
    image: grafana/grafana:13.4.0
    user: "472:0"
    environment:
      # Anonymous read-only access, and no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/dien.json
      # Disable telemetry and update checks.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/dien.yaml:ro
      - ./monitoring/grafana/provider.yaml:/etc/grafana/provisioning/dashboards/dien.yaml:ro
      - ./monitoring/grafana/dashboard.json:/dashboards/dien.json:ro
      - grafana:/var/lib/grafana

volumes:
  grafana:
  logs:
  models:
  empty:
  prometheus:
  redis:
