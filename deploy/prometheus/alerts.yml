# `stagemesh deploy` overwrites this file.
groups:
  - name: stagemesh
    rules:
      - alert: StagemeshCoordinatorDown
        # The second half is for a coordinator that never got as far as being discovered.
        expr: up{job="stagemesh", stage=""} == 0 or absent(up{job="stagemesh", stage=""})
        for: 1m
        labels: {severity: critical}
        annotations: {summary: A coordinator does not answer.}

      - alert: StagemeshStageDown
        expr: max by (pipeline, stage) (stagemesh_stage_replicas{state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.stage }} has no ready replica."}

      - alert: StagemeshReplicaLost
        expr: >-
          max by (pipeline, stage, state)
          (stagemesh_stage_replicas{state=~"unreachable|incompatible"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A replica of {{ $labels.stage }} is {{ $labels.state }}."}

      - alert: StagemeshRequestsFailing
        # Not the codes that a caller's mistake or change of mind gives.
        expr: >-
          sum by (pipeline) (rate(stagemesh_requests_total{
          code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"}[5m]))
          / sum by (pipeline) (rate(stagemesh_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of requests fail.}

      - alert: StagemeshStageOverloaded
        expr: >-
          sum by (pipeline, stage) (rate(stagemesh_stage_queue_seconds_sum[5m]))
          / sum by (pipeline, stage) (rate(stagemesh_stage_queue_seconds_count[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests queue for over a second at {{ $labels.stage }}."}

      - alert: StagemeshAudioStutters
        expr: >-
          sum by (pipeline, stage) (rate(stagemesh_stage_audio_underruns_total[5m]))
          / sum by (pipeline, stage) (rate(stagemesh_stage_audio_seconds_total[5m])) * 60 > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }} runs dry more than once a minute of audio."}

      - alert: StagemeshNoSpareCapacity
        expr: avg by (pipeline) (avg_over_time(stagemesh_spare_capacity[5m])) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: There is hardly any room for more listeners.}

      - alert: StagemeshCoordinatorBusy
        expr: rate(process_cpu_seconds_total{job="stagemesh", stage=""}[5m]) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: A coordinator uses over 80% of a core.}
