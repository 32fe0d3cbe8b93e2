# For VictoriaMetrics's -relabelConfig. It makes a label of every resource attribute, where
# Prometheus makes `job` and `instance`, which the rules and the dashboard read.
# Only agent-spend's metrics are changed.

- if: &ours '{__name__=~"agent_spend_.+"}'
  source_labels: [service_namespace, service_name]
  separator: /
  regex: /?(.+)
  target_label: job

- if: *ours
  source_labels: [service_instance_id]
  regex: (.+)
  target_label: instance

# Add any other resource attribute that differs between the processes of one service. Each would
# split the recorded totals, and a shared budget's alert, by process.
- if: *ours
  action: labeldrop
  regex: service_(name|namespace|version|instance_id)|telemetry_(sdk|auto|distro)_.+|process_(pid|parent_pid)|host_(name|id)|container_id|k8s_pod_(name|uid)
