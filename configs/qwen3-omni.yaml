# Qwen3-Omni. Text streams to the client while the talker and code2wav are already speaking it.
name: qwen3-omni
stages:
  thinker: {uses: qwen3_omni_thinker, model: Qwen/Qwen3-Omni-30B-A3B-Instruct, output: text}
  talker: {uses: qwen3_omni_talker, model: Qwen/Qwen3-Omni-30B-A3B-Instruct}
  code2wav: {uses: qwen3_omni_code2wav, model: Qwen/Qwen3-Omni-30B-A3B-Instruct, output: audio}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
edges:
  - {from: thinker, to: talker}
  - {from: talker, to: code2wav}
limits: {max_wait: 2}
