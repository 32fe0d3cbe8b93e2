# Every threshold of the alerts. A limit applies to each value of the `team` label on its own,
# and spend without that label counts as one more team. A limit of +Inf is never reached.
# group_by.py makes a copy of these files for another label.

groups:
  - name: agent-spend-limits
    rules:
      # One session's whole cost. Set it above your most expensive ordinary task.
      - record: agent_spend:limit
        labels: {check: session_usd}
        expr: 25

      # The last hour's spend. Catches many cheap sessions in a loop.
      - record: agent_spend:limit
        labels: {check: hourly_usd}
        expr: 50

      # Spend since midnight UTC.
      - record: agent_spend:limit
        labels: {check: daily_usd}
        expr: 200

      # The forecast for the calendar month.
      - record: agent_spend:limit
        labels: {check: monthly_usd}
        expr: 3000

      # The share of the last hour's sends whose cost is only a lower bound.
      # Raise it for a service that often cancels its agents.
      - record: agent_spend:limit
        labels: {check: unmetered_share}
        expr: 0.1

      # Sends in the last hour that used a model with no price.
      - record: agent_spend:limit
        labels: {check: unpriced_sends}
        expr: 1

      # Sends in the last 30 minutes, with no cost at all beside them.
      - record: agent_spend:limit
        labels: {check: costless_sends}
        expr: 10

      # To give a team its own limit, repeat the rule with its name:
      #
      # - record: agent_spend:limit
      #   labels: {check: daily_usd, team: search}
      #   expr: 500

      # For every team: the share of a daily limit, or of a budget, that earns an early warning.
      - record: agent_spend:warning_share
        expr: 0.8

      # For every team: below this many sends in an hour, the unmetered share is noise.
      - record: agent_spend:fewest_sends
        expr: 20
