async_chunk: true
connectors:
  memory:
    name: SharedMemoryConnector
    extra: {initial_codec_chunk_frames: 2, codec_chunk_frames: 10, codec_left_context_frames: 40}
stages:
  - {stage_id: 0, devices: "0", max_num_seqs: 8, gpu_memory_utilization: 0.9}
  - stage_id: 1
    devices: "1"
    input_connectors: {from_stage_0: memory}
    default_sampling_params: {repetition_penalty: 1.1}
  - stage_id: 2
    devices: "1"
    input_connectors: {from_stage_1: memory}
