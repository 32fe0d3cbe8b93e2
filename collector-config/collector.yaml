# OTLP in; traces to Jaeger, metrics to Prometheus. Runs on the stock contrib distribution.
#
# Leave batching out. A batch processor acknowledges data that it holds only in memory, and
# Prometheus refuses a whole request for one sample that is too old, so a batch would let one
# late process cost the others their spend.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_GRPC_ADDRESS:-127.0.0.1:4317}
      http:
        endpoint: ${env:OTLP_HTTP_ADDRESS:-127.0.0.1:4318}

processors:
  # Over the limit the Collector refuses data, and senders try again.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-512}

exporters:
  # Metrics pass through as each process's running totals, with their own timestamps.
  # One that is delivered twice is the same sample, so it cannot count twice.
  otlp_http/prometheus:
    endpoint: ${env:PROMETHEUS_OTLP_URL:-http://127.0.0.1:9090/api/v1/otlp}
    sending_queue: &on_disk
      storage: file_storage
      queue_size: ${env:COLLECTOR_QUEUE_REQUESTS:-500000}
    retry_on_failure: &until_delivered
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s
  otlp_http/jaeger:
    endpoint: ${env:JAEGER_OTLP_URL:-http://127.0.0.1:14318}
    sending_queue: *on_disk
    retry_on_failure: *until_delivered

extensions:
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-./collector-queue}
    create_directory: true
    fsync: true
    compaction: # gives the disk back after an outage
      directory: ${env:COLLECTOR_QUEUE_DIR:-./collector-queue}
      on_rebound: true

service:
  extensions: [file_storage]
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/prometheus]
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/jaeger]
  telemetry:
    metrics: # the Collector's own, such as otelcol_exporter_queue_size
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:COLLECTOR_METRICS_HOST:-127.0.0.1}
                port: ${env:COLLECTOR_METRICS_PORT:-8888}
