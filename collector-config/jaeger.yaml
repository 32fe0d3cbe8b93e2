# Jaeger 2 on one machine, with its traces on disk. A span is stored before it is acknowledged,
# and under its own id, so one that is delivered twice is kept once.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-127.0.0.1:14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories:
            keys: ${env:JAEGER_DATA_DIR:-./jaeger-data}
            values: ${env:JAEGER_DATA_DIR:-./jaeger-data}
          ttl:
            spans: 744h # 31 days, so that a month's most expensive sessions still have their traces
  jaeger_query:
    storage:
      traces: disk
    http:
      endpoint: ${env:JAEGER_HTTP_ADDRESS:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_GRPC_ADDRESS:-127.0.0.1:16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
