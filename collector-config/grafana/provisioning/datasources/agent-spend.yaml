apiVersion: 1

datasources:
  - name: Prometheus
    uid: agent-spend-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      exemplarTraceIdDestinations:
        - name: trace_id
          datasourceUid: agent-spend-jaeger
  - name: Jaeger
    uid: agent-spend-jaeger
    type: jaeger
    access: proxy
    url: $JAEGER_URL
