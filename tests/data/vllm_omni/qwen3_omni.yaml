stage_args:
  - stage_id: 0
    runtime: {devices: "0,1", max_batch_size: 4}
    engine_args:
      model_stage: thinker
      model_arch: Qwen3OmniMoeForConditionalGeneration
      tensor_parallel_size: 2
      gpu_memory_utilization: 0.5
      dtype: float
    final_output: true
    final_output_type: text
    default_sampling_params: {temperature: 0, max_tokens: 8, repetition_penalty: 1.05}
  - stage_id: 1
    runtime: {devices: "1", max_batch_size: 4}
    engine_args: {model_stage: talker, model_arch: Qwen3OmniMoeForConditionalGeneration, dtype: float}
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.qwen3_omni.thinker2talker
    default_sampling_params: {temperature: 0, max_tokens: 16, ignore_eos: true, stop_token_ids: [2150]}
  - stage_id: 2
    runtime: {devices: "0"}
    engine_args: {model_stage: code2wav, model_arch: Qwen3OmniMoeForConditionalGeneration}
    engine_input_source: [1]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.qwen3_omni.talker2code2wav
    final_output: true
    final_output_type: audio
    default_sampling_params: {top_k: -1}
