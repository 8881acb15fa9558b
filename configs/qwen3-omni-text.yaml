# Qwen3-Omni's Thinking and Captioner, which have no talker and answer in text.
name: qwen3-omni-text
stages:
  thinker: {uses: qwen3_omni_thinker, model: Qwen/Qwen3-Omni-30B-A3B-Thinking, output: text}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
