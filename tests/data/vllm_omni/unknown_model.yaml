# A model that has no stages here, with a function of the user's own.
stage_args:
  - stage_id: 0
    runtime:
      devices: "0,1"
      max_batch_size: 8
    engine_args:
      model_arch: ParrotForConditionalGeneration
      model_stage: reader
      tensor_parallel_size: 2
      gpu_memory_utilization: 0.7
      scheduler_cls: vllm_omni.core.sched.omni_ar_scheduler.OmniARScheduler
      hf_overrides: {rope: {factor: 2.0}}
    final_output: false
    final_output_type: text
    default_sampling_params: {top_k: -1, stop_token_ids: [7, 9], detokenize: false, seed: null}
    output_connectors: {to_stage_1: near}
  - stage_id: 1
    runtime: {devices: "1"}
    engine_args:
      model_arch: ParrotForConditionalGeneration
      model_stage: singer
      gpu_memory_utilization: 0.3
    custom_process_input_func: my_package.glue.reader_to_singer
    input_connectors: {from_stage_0: near}
    final_output: true
    final_output_type: audio
runtime:
  enabled: true
  defaults: {window_size: -1, max_inflight: 1}
  connectors:
    near: {name: SharedMemoryConnector, extra: {shm_threshold_bytes: 4096, frames: 12}}
  edges:
    - {from: 0, to: 1, window_size: -1}
