# Records each dollar once. increase() cannot: it misses the first sample of a series, which is
# all that a one-send process has, and a rule over the last minute misses what arrives late.
#
# These rules compare each process's running total with the total that they last saw, and record
# the difference at the time that they notice it. Spend over any range is then a plain sum:
#
#   sum(sum_over_time(agent_spend:books{agent_spend_added="cost"}[30d]))
#
# agent_spend_added is one of cost, cost_confirmed, sends, send_cost, tokens, phases and phase_cost.
# Those series keep every label but `instance`, and have a sample only when something was added.
# Grafana Cloud repeats that label as `service_instance_id`.
#
# In every file here, a rule that reads another must stay right if it gets that rule's previous
# result, as it does under vmalert. Only agent_spend:books must see its own last result.

groups:
  - name: agent-spend-books
    rules:
      # The totals that changed since they were recorded, copied for the rules below. 25h is the limit
      # of lateness, and must exceed Prometheus's out_of_order_time_window. A total that is
      # still exported unchanged comes up again every 25h, so that it is not forgotten.
      # A session must not come up again, or it would raise its alert a second time.
      # Mimir adds no _total to a counter's name. VictoriaMetrics rounds what it stores, so a total
      # that differs by less than half a nanodollar is the same.
      - record: agent_spend:unbooked
        expr: |
          max without () (label_replace(
            last_over_time({__name__=~"agent_spend_((cost|cost_confirmed|sends|tokens|phases|phase_cost)(_total)?|send_cost_sum|session_cost)"}[25h]),
            "agent_spend_seen", "$1", "__name__", "agent_spend_(.+?)(_total|_sum)?"
          ))
          unless
          abs(
            max without () (label_replace(
              last_over_time({__name__=~"agent_spend_((cost|cost_confirmed|sends|tokens|phases|phase_cost)(_total)?|send_cost_sum|session_cost)"}[25h]),
              "agent_spend_seen", "$1", "__name__", "agent_spend_(.+?)(_total|_sum)?"
            )) - (
              last_over_time(agent_spend:books{agent_spend_seen!="", agent_spend_seen!="session_cost"}[25h])
              or last_over_time(agent_spend:books{agent_spend_seen="session_cost"}[2d])
            )
          ) < 5e-10

      # Only sessions that could top a chart, so that a month's query skips all the others.
      # Several processes may report one session, each with its whole cost.
      - record: agent_spend:session_cost:dearest
        expr: |
          max without (instance, service_instance_id, agent_spend_seen) (agent_spend:unbooked{agent_spend_seen="session_cost"})
          and
          topk by (job, team, agent_spend_runtime) (10,
            max without (instance, service_instance_id, agent_spend_seen) (
              max_over_time(agent_spend:unbooked{agent_spend_seen="session_cost"}[1h])
            )
          )

      # What was added, and the totals now seen. They are one rule so that Prometheus commits
      # both or neither: it can stop between any two rules. A total that is new, or has fallen
      # by more than rounding, is added whole. 4d less 25h is how long a live process may go
      # without exporting.
      - record: agent_spend:books
        expr: |
          sum without (instance, service_instance_id, agent_spend_seen) (
            label_replace(
              agent_spend:unbooked - last_over_time(agent_spend:books{agent_spend_seen!="", agent_spend_seen!="session_cost"}[4d]) > -1e-6
              or
              agent_spend:unbooked{agent_spend_seen!="session_cost"},
              "agent_spend_added", "$1", "agent_spend_seen", "(.*)"
            )
          ) > 0
          or
          agent_spend:unbooked

      # Whatever Prometheus had at this time has been recorded.
      - record: agent_spend:books_as_of
        expr: time()
