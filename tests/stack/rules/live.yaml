rule_files:
  - ../../../collector-config/prometheus/rules/limits.yaml
  - ../../../collector-config/prometheus/rules/live.yaml
group_eval_order: [agent-spend-limits, agent-spend-live]
evaluation_interval: 5s

# The books and the other alerts are not loaded, so nothing here can be waiting for them.
tests:
  - name: a session's alert fires at the first evaluation after the export that crosses the limit
    interval: 5s
    input_series:
      - series: agent_spend_session_cost{job="bot", instance="a", gen_ai_conversation_id="loop"}
        values: 23 24 25 26
    alert_rule_test:
      - {alertname: AgentSpendSessionOverLimit, eval_time: 5s}
      - alertname: AgentSpendSessionOverLimit
        eval_time: 10s
        exp_alerts:
          - exp_labels: &loop {check: session_usd, severity: critical, job: bot, gen_ai_conversation_id: loop}
            exp_annotations:
              summary: &session One session has cost more than its limit.
              description: Session loop of bot has cost $25.00.

  - name: the process that finishes a killed one's send raises no second alert
    interval: 5s
    input_series:
      - {series: 'agent_spend_session_cost{job="bot", instance="killed", gen_ai_conversation_id="loop"}', values: '26'}
      - {series: 'agent_spend_session_cost{job="bot", instance="flush", gen_ai_conversation_id="loop"}', values: _x5 27}
    alert_rule_test:
      - alertname: AgentSpendSessionOverLimit
        eval_time: 1m
        exp_alerts:
          - exp_labels: *loop
            exp_annotations:
              summary: *session
              description: Session loop of bot has cost $27.00.

  - name: a send with no session is held to the same limit
    interval: 5s
    input_series:
      - {series: 'agent_spend_session_cost{job="bot", instance="a", team="search"}', values: 24 26}
    alert_rule_test:
      - {alertname: AgentSpendSessionOverLimit, eval_time: 0s}
      - alertname: AgentSpendSessionOverLimit
        eval_time: 5s
        exp_alerts:
          - exp_labels: {check: session_usd, severity: critical, job: bot, team: search}
            exp_annotations:
              summary: *session
              description: A send with no session of bot has cost $26.00.

  - name: open sends add up over processes, and those of a killed one leave after 90 s
    interval: 5s
    input_series:
      - {series: 'agent_spend_sends_open{job="bot", instance="ends"}', values: 1 1 0}
      - {series: 'agent_spend_sends_open{job="bot", instance="killed"}', values: 2 2 2}
      - {series: 'agent_spend_sends_open{job="bot", instance="each-minute"}', values: 4 _x11 4 _x11 4}
    promql_expr_test:
      - {expr: &open sum by (job) (agent_spend:sends_open:sum), eval_time: 5s, exp_samples: [{labels: '{job="bot"}', value: 7}]}
      - {expr: *open, eval_time: 10s, exp_samples: [{labels: '{job="bot"}', value: 6}]}
      - {expr: *open, eval_time: 55s, exp_samples: [{labels: '{job="bot"}', value: 6}]}
      - {expr: *open, eval_time: 105s, exp_samples: [{labels: '{job="bot"}', value: 4}]}
      - {expr: *open, eval_time: 4m}
