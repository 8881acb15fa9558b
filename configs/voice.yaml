# A spoken or written question gets a streamed spoken answer.
name: voice
stages:
  listen: {uses: whisper, model: openai/whisper-base, output: text}
  think: {uses: chat, model: HuggingFaceTB/SmolLM2-360M-Instruct, cpu_weights: int8, output: text}
  speak: {uses: piper, model: en_US-ljspeech-medium, devices: cpu, output: audio}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
edges:
  - {from: input, to: listen, only: [audio]}
  - {from: input, to: think, only: [text, messages]}
  - {from: listen, to: think}
  - {from: think, to: speak, send: sentences}
# A CPU answers slowly, so a caller may wait for several others.
limits: {max_wait: 60}
