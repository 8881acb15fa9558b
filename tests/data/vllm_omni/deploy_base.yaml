pipeline: LlamaForCausalLM
dtype: half
trust_remote_code: true
stages:
  - stage_id: 0
    devices: "0"
    max_num_seqs: 16
    max_model_len: 512
    default_sampling_params: {temperature: 0.5, max_tokens: 64}
platforms:
  cuda:
    stages:
      - {stage_id: 0, max_num_batched_tokens: 128}
  rocm:
    stages:
      - {stage_id: 0, max_num_seqs: 2}
