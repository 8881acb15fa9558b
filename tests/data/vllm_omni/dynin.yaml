# Dynin-Omni as a chain, in vLLM-Omni's format, with a transform on both ends of each edge.
stage_args:
  - stage_id: 0
    runtime: &placement {devices: "0", max_batch_size: 2}
    engine_args:
      model_arch: &arch DyninOmniForConditionalGeneration
      model_stage: token2text
      custom_process_next_stage_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2text_to_token2image_full_payload
    final_output: true
    final_output_type: text
  - stage_id: 1
    runtime: *placement
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2text_to_token2image
    engine_args:
      model_arch: *arch
      model_stage: token2image
      custom_process_next_stage_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2image_to_token2audio_full_payload
    final_output: true
    final_output_type: image
  - stage_id: 2
    runtime: *placement
    engine_input_source: [1]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.dynin_omni.token2image_to_token2audio
    engine_args: {model_arch: *arch, model_stage: token2audio}
    final_output: true
    final_output_type: audio
