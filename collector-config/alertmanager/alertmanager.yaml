route:
  receiver: webhook
  group_by: [alertname, team]
  group_wait: 5s # spend goes on while an alert waits for company
  group_interval: 1m
  repeat_interval: 12h

# A budget at 100% silences its own warning at 80%.
inhibit_rules:
  - source_matchers: [severity="critical"]
    target_matchers: [severity="warning"]
    equal: [alertname, team, budget, agent_spend_budget_period]

receivers:
  - name: webhook
    webhook_configs:
      # A file in Alertmanager's working folder that holds the URL, which is often a secret.
      # compose.yaml writes it from ALERT_WEBHOOK_URL.
      - url_file: webhook-url
