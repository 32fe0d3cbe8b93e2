# docker compose up -d, then open http://localhost:3000. Needs Compose 2.23.1 or later.
# Nothing here asks for a password to read or to send, so every port is on loopback.

name: agent-spend

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/agent-spend/collector.yaml]
    environment:
      OTLP_GRPC_ADDRESS: 0.0.0.0:4317
      OTLP_HTTP_ADDRESS: 0.0.0.0:4318
      PROMETHEUS_OTLP_URL: http://prometheus:9090/api/v1/otlp
      JAEGER_OTLP_URL: http://jaeger:4318
      COLLECTOR_QUEUE_DIR: /data
    volumes:
      - ./collector.yaml:/etc/agent-spend/collector.yaml:ro
      - collector:/data
    ports:
      - ${OTLP_BIND_IP:-127.0.0.1}:4317:4317
      - ${OTLP_BIND_IP:-127.0.0.1}:4318:4318
    depends_on: &volumes_ready
      own-volumes:
        condition: service_completed_successfully
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/agent-spend/jaeger.yaml]
    environment:
      JAEGER_OTLP_ADDRESS: 0.0.0.0:4318
      JAEGER_HTTP_ADDRESS: 0.0.0.0:16686
      JAEGER_DATA_DIR: /data
    volumes:
      - ./jaeger.yaml:/etc/agent-spend/jaeger.yaml:ro
      - jaeger:/data
    ports:
      - 127.0.0.1:16686:16686
    depends_on: *volumes_ready
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/agent-spend/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus:/etc/agent-spend:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.35.0
    command:
      - --config.file=/etc/agent-spend/alertmanager.yaml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    working_dir: /etc/alertmanager
    configs:
      - source: webhook-url
        target: /etc/alertmanager/webhook-url
    volumes:
      - ./alertmanager:/etc/agent-spend:ro
      - alertmanager:/alertmanager
    ports:
      - 127.0.0.1:9093:9093
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      JAEGER_URL: http://jaeger:16686
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/agent-spend.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    restart: unless-stopped

  # A new volume belongs to root, and the Collector and Jaeger run as user 10001.
  own-volumes:
    image: busybox:1.37.0
    command: [chown, "10001", /collector, /jaeger]
    volumes:
      - collector:/collector
      - jaeger:/jaeger

configs:
  webhook-url:
    # Until it is set, nothing answers here, and alerts show only at http://localhost:9093.
    content: ${ALERT_WEBHOOK_URL:-http://127.0.0.1:5001/}

volumes:
  alertmanager:
  collector:
  grafana:
  jaeger:
  prometheus:
