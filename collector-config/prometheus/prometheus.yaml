# Prometheus 3, started with --web.enable-otlp-receiver. It scrapes nothing: a one-send process
# is gone before any scrape.

global:
  evaluation_interval: 15s

storage:
  tsdb:
    # How late spend may arrive. rules/books.yaml looks back as far, plus an hour.
    out_of_order_time_window: 24h
    retention:
      time: 45d # the forecast needs a whole month

rule_files:
  - rules/*.yaml

alerting:
  alertmanagers:
    # In a file of its own, because Prometheus takes no address from a variable.
    - file_sd_configs:
        - files: [alertmanagers.yaml]
