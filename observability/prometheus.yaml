global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tectum
    static_configs:
      - targets: ["127.0.0.1:8000"]
