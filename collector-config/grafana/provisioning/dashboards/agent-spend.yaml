apiVersion: 1

providers:
  - name: agent-spend
    type: file
    options:
      path: /etc/grafana/dashboards
