# Prometheus alerts for envpool-mgr. They expect its scrape job to be named "envpool-mgr".
groups:
  - name: envpool-mgr
    rules:
      # A run that stands still fires this within 5 minutes.
      - alert: EnvpoolLosingTime
        expr: sum without (kind) (increase(envpool_mgr_seconds_lost_total[10m])) > 150
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Callers of {{ $labels.pool }} stood still for over a quarter of 10 minutes. Run: envpool-mgr status"

      - alert: EnvpoolIdleLease
        expr: envpool_mgr_lease_idle_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: "An env holds slot {{ $labels.slot }} of {{ $labels.pool }}, and has made no step for 30 minutes."

      - alert: EnvpoolDown
        expr: >-
          sum without (slot) (envpool_mgr_simulator_up) == 0
          and envpool_mgr_instances_desired > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has no ready instance. Run: envpool-mgr incidents"

      - alert: EnvpoolDegraded
        expr: 0 < sum without (slot) (envpool_mgr_simulator_up) < envpool_mgr_instances_desired
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has had slots down for 10 minutes."

      - alert: EnvpoolCrashLoop
        expr: >-
          sum without (reason) (
            increase(envpool_mgr_restarts_total{reason!~"recycled|used|requested"}[15m])
          ) >= 5
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.pool }} failed 5 times in 15 minutes."

      # A pause for learning has no call in flight, so it does not count.
      - alert: EnvpoolNoProgress
        expr: >-
          min_over_time(envpool_mgr_calls_in_flight[10m]) > 0
          and sum without (operation) (increase(envpool_mgr_call_duration_seconds_count[10m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has calls in flight, and none has ended."

      - alert: EnvpoolManyCutEpisodes
        expr: >-
          sum without (outcome) (increase(envpool_mgr_episodes_total{outcome="fault"}[30m])) >= 3
          and sum without (outcome) (increase(envpool_mgr_episodes_total{outcome="fault"}[30m]))
            / sum without (outcome) (increase(envpool_mgr_episodes_total[30m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Faults cut more than a tenth of the episodes on {{ $labels.pool }}."

      # A busy service always has waiters, but they are served.
      - alert: EnvpoolStarvedWaiters
        expr: >-
          min_over_time(envpool_mgr_waiters[5m]) > 0
          and increase(envpool_mgr_acquire_duration_seconds_count[5m]) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for {{ $labels.pool }}, and none has been served for 5 minutes."

      - alert: EnvpoolScrapeDown
        expr: up{job="envpool-mgr"} == 0 or absent(up{job="envpool-mgr"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape envpool-mgr."
