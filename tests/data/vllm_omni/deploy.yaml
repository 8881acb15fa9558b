base_config: deploy_base.yaml
async_chunk: false
stages:
  - stage_id: 0
    devices: "2,3"
    num_replicas: 2
    env: {LOG_LEVEL: debug}
    default_sampling_params: {temperature: 0.0, top_k: -1}
