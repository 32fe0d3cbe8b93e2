# What must be seen while a send still runs. These rules read only the last few minutes, so
# they can run more often than books.yaml. `agent-spend doctor` counts on this interval.

groups:
  - name: agent-spend-live
    interval: 5s
    rules:
      # The gauge itself is quickest; `unbooked` adds sessions that were delivered late.
      # A series with no session id is the most expensive recent send that has no session.
      # Sessions under every limit are left out, or each would cost two more series.
      - record: agent_spend:level
        labels: {check: session_usd}
        expr: |
          max by (team, job, agent_spend_runtime, gen_ai_conversation_id) (
            agent_spend_session_cost
            or max_over_time(agent_spend:unbooked{agent_spend_seen="session_cost"}[15m])
          ) >= scalar(min(agent_spend:limit{check="session_usd"}))

      # Against the team's own limit if it has one, or else the default.
      - record: agent_spend:limit_used
        labels: {check: session_usd}
        expr: |
          agent_spend:level{check="session_usd"} / on (check, team) group_left () agent_spend:limit
          or
          agent_spend:level{check="session_usd"} / on (check) group_left () agent_spend:limit{team=""}

      - alert: AgentSpendSessionOverLimit
        expr: agent_spend:level{check="session_usd"} and agent_spend:limit_used >= 1
        labels: {severity: critical}
        annotations:
          summary: One session has cost more than its limit.
          description: >-
            {{ with $labels.gen_ai_conversation_id }}Session {{ . }}{{ else }}A send with no session{{ end }}
            of {{ $labels.job }} has cost ${{ printf "%.2f" $value }}.

      # Nothing marks the end of a pushed series, so a killed process's last value would stand for
      # five minutes. The window must exceed the longest export interval: 60 s is the SDK's default.
      - record: agent_spend:sends_open:sum
        expr: sum without (instance, service_instance_id) (last_over_time(agent_spend_sends_open[90s]))
