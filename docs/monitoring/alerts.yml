# Prometheus alert rules for asyncstreams. The thresholds are a starting point.
groups:
  - name: asyncstreams
    rules:
      - alert: FallingBehind
        expr: >
          sum by (group) (asyncstreams_backlog_records)
          > 300 * sum by (group) (rate(asyncstreams_finished_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} has more than five minutes of work to do. Its verdict says what limits it."

      - alert: RecordStuck
        expr: max by (group, topic, partition) (asyncstreams_oldest_unfinished_age_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "A record of {{ $labels.topic }}[{{ $labels.partition }}] is stuck. The dashboard names its key."

      - alert: RecordsGivenUp
        expr: sum by (group, step) (increase(asyncstreams_step_given_up_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Step {{ $labels.step }} of {{ $labels.group }} gives up records. The log has the error."

      - alert: WorkerHeldUp
        expr: >
          max by (group, kind) (
            asyncstreams_verdict{kind=~"blocked_loop|broker|breaker|paused_tenant|failing_step|giving_up|late"}
          ) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.group }} has the verdict {{ $labels.kind }}. The dashboard has the remedy."

      - alert: LeftPaused
        expr: max by (group) (asyncstreams_verdict{kind="paused"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A pause has held records of {{ $labels.group }} for an hour. The dashboard shows how to lift it."

      - alert: StandbyBehind
        expr: max by (group, topic, partition) (asyncstreams_standby_lag_records) > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The standby of {{ $labels.topic }}[{{ $labels.partition }}] is behind, so a takeover would be slow."

      - alert: RebalancingOften
        expr: max by (group) (increase(asyncstreams_rebalances_total[15m])) > 50
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} keeps rebalancing. Look for a worker that keeps restarting."

      # With no worker there are no metrics, and none of the above can fire.
      - alert: NoWorkerReady
        expr: >
          max by (group) (max_over_time(asyncstreams_ready[1d]))
          unless max by (group) (asyncstreams_ready) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.group }} is ready."
