# `stagemesh deploy` overwrites this file.
name: voice
stages:
  listen:
    uses: whisper
    model: openai/whisper-base
    output: text
    address: listen:50052
  think:
    uses: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    cpu_weights: int8
    output: text
    address: think:50052
  speak:
    uses: piper
    model: en_US-ljspeech-medium
    devices: cpu
    output: audio
    address: speak:50052
  detect:
    uses: detector
    devices: cpu
    output: data
    address: detect:50052
    standalone: true
edges:
- {from: input, to: listen, only: [audio]}
- {from: input, to: think, only: [text, messages]}
- {from: listen, to: think}
- {from: think, to: speak, send: sentences}
limits:
  max_wait: 60.0
