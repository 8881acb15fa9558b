# promtool test rules tests/data/autoscaling.yml. Only a busy stage of a full pipeline has a high load.
rule_files: [../../deploy/kubernetes/rules.yml]
evaluation_interval: 16s
tests:
  - interval: 16s
    input_series:
      - {series: 'stagemesh_spare_capacity{pipeline="full", pod="c0"}', values: 0x20}
      - {series: 'stagemesh_spare_capacity{pipeline="full", pod="c1"}', values: 0x20}
      - {series: 'stagemesh_spare_capacity{pipeline="easy", pod="c2"}', values: 0.75+0x20}
      - {series: 'stagemesh_engine_step_seconds_sum{pipeline="full", pod="busy", engine="a"}', values: 0+16x20}
      - {series: 'stagemesh_engine_step_seconds_sum{pipeline="full", pod="busy", engine="b"}', values: 0+8x20}
      - {series: 'stagemesh_engine_step_seconds_sum{pipeline="full", pod="idle"}', values: 0+2x20}
      - {series: 'stagemesh_engine_step_seconds_sum{pipeline="easy", pod="busy"}', values: 0+20x20}
      - {series: 'stagemesh_worker_requests{pipeline="full", pod="busy"}', values: 9x20}
      - {series: 'stagemesh_worker_requests{pipeline="full", pod="plain"}', values: 9x20}
    promql_expr_test:
      - expr: round(1000 * stagemesh_worker_playback_load)
        eval_time: 4m
        exp_samples:
          - {labels: '{pipeline="full", pod="busy"}', value: 1000}
          - {labels: '{pipeline="full", pod="idle"}', value: 125}
          - {labels: '{pipeline="full", pod="plain"}', value: 0}
          - {labels: '{pipeline="easy", pod="busy"}', value: 250}
