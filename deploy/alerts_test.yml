# Run with: promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a run stalls at minute 10, and another loses 5 s a minute
    interval: 1m
    input_series:
      - series: 'envpool_mgr_seconds_lost_total{pool="sim",kind="hang"}'
        values: 0+0x10 30+0x20
      - series: 'envpool_mgr_seconds_lost_total{pool="sim",kind="wait"}'
        values: 0+0x10 30+60x5 330+0x15
      - series: 'envpool_mgr_seconds_lost_total{pool="spare",kind="replacement"}'
        values: 0+5x30
    alert_rule_test:
      - {eval_time: 12m, alertname: EnvpoolLosingTime}
      - eval_time: 14m
        alertname: EnvpoolLosingTime
        exp_alerts:
          - exp_labels: {severity: critical, pool: sim}
            exp_annotations:
              summary: "Callers of sim stood still for over a quarter of 10 minutes. Run: envpool-mgr status"
      - {eval_time: 26m, alertname: EnvpoolLosingTime}

  - name: an env is forgotten, and another pauses for 20 minutes
    interval: 1m
    input_series:
      - series: 'envpool_mgr_lease_idle_seconds{pool="sim",slot="0"}'
        values: 0+60x40
      - series: 'envpool_mgr_lease_idle_seconds{pool="sim",slot="1"}'
        values: 0+60x20 0+60x20
    alert_rule_test:
      - {eval_time: 29m, alertname: EnvpoolIdleLease}
      - eval_time: 31m
        alertname: EnvpoolIdleLease
        exp_alerts:
          - exp_labels: {severity: warning, pool: sim, slot: "0"}
            exp_annotations:
              summary: "An env holds slot 0 of sim, and has made no step for 30 minutes."

  - name: a pool is down, but not one that is drained or briefly restarting
    interval: 1m
    input_series:
      - series: 'envpool_mgr_simulator_up{pool="sim",slot="0"}'
        values: 1 0 1 0+0x10
      - series: 'envpool_mgr_instances_desired{pool="sim"}'
        values: 1+0x13
      - series: 'envpool_mgr_simulator_up{pool="drained",slot="0"}'
        values: 0+0x13
      - series: 'envpool_mgr_instances_desired{pool="drained"}'
        values: 0+0x13
    alert_rule_test:
      - {eval_time: 4m, alertname: EnvpoolDown}
      - eval_time: 6m
        alertname: EnvpoolDown
        exp_alerts:
          - exp_labels: {severity: critical, pool: sim}
            exp_annotations:
              summary: "Pool sim has no ready instance. Run: envpool-mgr incidents"

  - name: a pool is degraded, but not by a drained slot
    interval: 1m
    input_series:
      - series: 'envpool_mgr_simulator_up{pool="sim",slot="0"}'
        values: 1+0x15
      - series: 'envpool_mgr_simulator_up{pool="sim",slot="1"}'
        values: 0+0x15
      - series: 'envpool_mgr_instances_desired{pool="sim"}'
        values: 2+0x15
      - series: 'envpool_mgr_simulator_up{pool="drained",slot="0"}'
        values: 1+0x15
      - series: 'envpool_mgr_simulator_up{pool="drained",slot="1"}'
        values: 0+0x15
      - series: 'envpool_mgr_instances_desired{pool="drained"}'
        values: 1+0x15
    alert_rule_test:
      - {eval_time: 9m, alertname: EnvpoolDegraded}
      - eval_time: 11m
        alertname: EnvpoolDegraded
        exp_alerts:
          - exp_labels: {severity: warning, pool: sim}
            exp_annotations:
              summary: "Pool sim has had slots down for 10 minutes."

  - name: a slot crashes again and again, and another is only used up
    interval: 1m
    input_series:
      - series: 'envpool_mgr_restarts_total{pool="sim",slot="0",reason="exited"}'
        values: 0+1x15
      - series: 'envpool_mgr_restarts_total{pool="sim",slot="1",reason="used"}'
        values: 0+9x15
    alert_rule_test:
      - {eval_time: 2m, alertname: EnvpoolCrashLoop}
      - eval_time: 8m
        alertname: EnvpoolCrashLoop
        exp_alerts:
          - exp_labels: {severity: warning, pool: sim, slot: "0"}
            exp_annotations:
              summary: "Slot 0 of sim failed 5 times in 15 minutes."

  - name: calls hang, which is neither work nor a pause
    interval: 1m
    input_series:
      - series: 'envpool_mgr_calls_in_flight{pool="sim"}'
        values: 2+0x30
      - series: 'envpool_mgr_call_duration_seconds_count{pool="sim",operation="step"}'
        values: 0+9x5 45+0x25
      - series: 'envpool_mgr_calls_in_flight{pool="busy"}'
        values: 2+0x30
      - series: 'envpool_mgr_call_duration_seconds_count{pool="busy",operation="step"}'
        values: 0+9x30
      - series: 'envpool_mgr_calls_in_flight{pool="paused"}'
        values: 0+0x30
      - series: 'envpool_mgr_call_duration_seconds_count{pool="paused",operation="step"}'
        values: 9+0x30
    alert_rule_test:
      - {eval_time: 14m, alertname: EnvpoolNoProgress}
      - eval_time: 25m
        alertname: EnvpoolNoProgress
        exp_alerts:
          - exp_labels: {severity: critical, pool: sim}
            exp_annotations:
              summary: "Pool sim has calls in flight, and none has ended."

  - name: a fifth of the episodes are cut, and elsewhere a hundredth
    interval: 1m
    input_series:
      - series: 'envpool_mgr_episodes_total{pool="sim",outcome="fault"}'
        values: 0+1x30
      - series: 'envpool_mgr_episodes_total{pool="sim",outcome="terminated"}'
        values: 0+4x30
      - series: 'envpool_mgr_episodes_total{pool="fine",outcome="fault"}'
        values: 0+1x30
      - series: 'envpool_mgr_episodes_total{pool="fine",outcome="terminated"}'
        values: 0+99x30
    alert_rule_test:
      - {eval_time: 2m, alertname: EnvpoolManyCutEpisodes}
      - eval_time: 20m
        alertname: EnvpoolManyCutEpisodes
        exp_alerts:
          - exp_labels: {severity: warning, pool: sim}
            exp_annotations:
              summary: "Faults cut more than a tenth of the episodes on sim."

  - name: waiters starve, and elsewhere they are served
    interval: 1m
    input_series:
      - series: 'envpool_mgr_waiters{pool="sim"}'
        values: 0 0 1+0x15
      - series: 'envpool_mgr_acquire_duration_seconds_count{pool="sim"}'
        values: 3+0x17
      - series: 'envpool_mgr_waiters{pool="busy"}'
        values: 9+0x17
      - series: 'envpool_mgr_acquire_duration_seconds_count{pool="busy"}'
        values: 0+50x17
    alert_rule_test:
      - {eval_time: 5m, alertname: EnvpoolStarvedWaiters}
      - eval_time: 10m
        alertname: EnvpoolStarvedWaiters
        exp_alerts:
          - exp_labels: {severity: warning, pool: sim}
            exp_annotations:
              summary: "Requests wait for sim, and none has been served for 5 minutes."

  - name: the scrape fails
    interval: 1m
    input_series:
      - series: 'up{job="envpool-mgr"}'
        values: 1 1 0+0x10
    alert_rule_test:
      - {eval_time: 3m, alertname: EnvpoolScrapeDown}
      - eval_time: 6m
        alertname: EnvpoolScrapeDown
        exp_alerts:
          - exp_labels: {severity: critical, job: envpool-mgr}
            exp_annotations:
              summary: "Prometheus cannot scrape envpool-mgr."
