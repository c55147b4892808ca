# For docker-compose.yml, which writes the rule file from alerts.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [/tmp/alerts.yaml]
scrape_configs:
  - job_name: dien
    static_configs:
      - targets: ["dien:8000"]
