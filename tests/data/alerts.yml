# promtool test rules tests/data/alerts.yml. Each alert fires for `bad` and spares `good`.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="stagemesh", instance="bad"}', values: 0x20}
      - {series: 'up{job="stagemesh", instance="good"}', values: 1x20}
      - {series: 'up{job="stagemesh", instance="worker", stage="good"}', values: 0x20}
      - {series: 'process_cpu_seconds_total{job="stagemesh", instance="bad"}', values: 0+55x20}
      - {series: 'process_cpu_seconds_total{job="stagemesh", instance="good"}', values: 0+30x20}
      - {series: 'process_cpu_seconds_total{job="stagemesh", stage="good"}', values: 0+240x20}
      - {series: 'stagemesh_stage_replicas{stage="bad", state="ready"}', values: 0x20}
      - {series: 'stagemesh_stage_replicas{stage="bad", state="incompatible"}', values: 1x20}
      - {series: 'stagemesh_stage_replicas{stage="good", state="ready"}', values: 1 0 0 1x17}
      - {series: 'stagemesh_stage_replicas{stage="good", state="unreachable"}', values: 0 1 1 0x17}
      - {series: 'stagemesh_stage_replicas{stage="good", state="loading"}', values: 1x20}
      - {series: 'stagemesh_requests_total{pipeline="bad", code="OK"}', values: 0+90x20}
      - {series: 'stagemesh_requests_total{pipeline="bad", code="INTERNAL"}', values: 0+10x20}
      - {series: 'stagemesh_requests_total{pipeline="good", code="CANCELLED"}', values: 0+99x20}
      - {series: 'stagemesh_requests_total{pipeline="good", code="INTERNAL"}', values: 0+1x20}
      - {series: 'stagemesh_stage_queue_seconds_sum{stage="bad"}', values: 0+20x20}
      - {series: 'stagemesh_stage_queue_seconds_count{stage="bad"}', values: 0+10x20}
      - {series: 'stagemesh_stage_queue_seconds_sum{stage="good"}', values: 0+200x20}
      - {series: 'stagemesh_stage_queue_seconds_count{stage="good"}', values: 0+1000x20}
      - {series: 'stagemesh_stage_audio_underruns_total{stage="bad"}', values: 0+2x20}
      - {series: 'stagemesh_stage_audio_seconds_total{stage="bad"}', values: 0+60x20}
      - {series: 'stagemesh_stage_audio_underruns_total{stage="good"}', values: 0+2x20}
      - {series: 'stagemesh_stage_audio_seconds_total{stage="good"}', values: 0+600x20}
      - {series: 'stagemesh_spare_capacity{pipeline="bad"}', values: 0.05+0x20}
      - {series: 'stagemesh_spare_capacity{pipeline="good"}', values: 0.8+0x13 0 0 0.8+0x4}
    alert_rule_test:
      - alertname: StagemeshNoSpareCapacity
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pipeline: bad, severity: warning}
            exp_annotations: {summary: There is hardly any room for more listeners.}
      - alertname: StagemeshCoordinatorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: stagemesh, instance: bad, severity: critical}
            exp_annotations: {summary: A coordinator does not answer.}
      - alertname: StagemeshStageDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {stage: bad, severity: critical}
            exp_annotations: {summary: bad has no ready replica.}
      - {alertname: StagemeshReplicaLost, eval_time: 2m, exp_alerts: []}
      - alertname: StagemeshReplicaLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {stage: bad, state: incompatible, severity: warning}
            exp_annotations: {summary: A replica of bad is incompatible.}
      - alertname: StagemeshRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pipeline: bad, severity: critical}
            exp_annotations: {summary: Over 5% of requests fail.}
      - alertname: StagemeshStageOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {stage: bad, severity: warning}
            exp_annotations: {summary: Requests queue for over a second at bad.}
      - alertname: StagemeshAudioStutters
        eval_time: 15m
        exp_alerts:
          - exp_labels: {stage: bad, severity: warning}
            exp_annotations: {summary: bad runs dry more than once a minute of audio.}
      - alertname: StagemeshCoordinatorBusy
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: stagemesh, instance: bad, severity: warning}
            exp_annotations: {summary: A coordinator uses over 80% of a core.}

  - interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x5}
    alert_rule_test:
      - alertname: StagemeshCoordinatorDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: stagemesh, severity: critical}
            exp_annotations: {summary: A coordinator does not answer.}
