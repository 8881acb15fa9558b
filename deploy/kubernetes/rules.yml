# The rule to add to that Prometheus for a pipeline with `limits.max_wait`. Its autoscalers read it.
groups:
  - name: stagemesh-autoscaling
    rules:
      # Spare capacity belongs to the whole pipeline, so each pod answers for it only as far as its
      # own engines are busy. A pod that reports no steps has 0, since a gap would stop scaling down.
      - record: stagemesh_worker_playback_load
        expr: >-
          clamp_max(sum by (namespace, pipeline, stage, pod)
          (rate(stagemesh_engine_step_seconds_sum[1m])), 1)
          * on (namespace, pipeline) group_left ()
          (1 - avg by (namespace, pipeline) (avg_over_time(stagemesh_spare_capacity[1m])))
          or 0 * sum by (namespace, pipeline, stage, pod) (stagemesh_worker_requests)
