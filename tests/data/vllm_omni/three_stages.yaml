# Dynin-Omni as a stage config, in a spread of the spellings that such files use.
stage_args:
  - stage_id: 0
    stage_type: llm
    runtime: {process: true, devices: "0", max_batch_size: 4}
    engine_args:
      model_arch: DyninOmniForConditionalGeneration
      model_stage: token2text
      dtype: float
      gpu_memory_utilization: 0.4
      worker_cls: vllm_omni.worker.gpu_generation_worker.GPUGenerationWorker
      custom_process_next_stage_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2text_to_token2image_full_payload
    is_comprehension: true
    final_output: true
    final_output_type: text
    default_sampling_params: {detokenize: true, logprobs: 3}
  - stage_id: 1
    runtime: {devices: 0}
    engine_args:
      model_arch: DyninOmniForConditionalGeneration
      model_stage: token2image
      max_num_seqs: 2
      custom_process_next_stage_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2image_to_token2audio_full_payload
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2text_to_token2image
    final_output: true
    final_output_type: image
  - stage_id: 2
    runtime: {devices: cpu}
    engine_args:
      model_arch: DyninOmniForConditionalGeneration
      model_stage: token2audio
    engine_input_source: [1]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2image_to_token2audio
    final_output: yes
    final_output_type: audio
