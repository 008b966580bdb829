# Scrapes one daemon on this host. The alerts and the dashboard require the job name ivrasv.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ivrasv
    # For a daemon on another host, add `scheme: https`, and list Prometheus in monitoring.scrapers.
    static_configs:
      - targets: ["127.0.0.1:8470"]
