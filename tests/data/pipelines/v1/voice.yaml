name: voice
stages:
  listen: {uses: whisper, model: openai/whisper-base, output: text}
  think:
    uses: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    engine: auto
    devices: "0"
    replicas: 1
    args: {max_batch_size: 32}
    params: {temperature: 0.7}
    output: text
  speak: {uses: piper, output: audio}
edges:
  - {from: input, to: listen, only: [audio]}
  - {from: input, to: think, only: [text, messages]}
  - {from: listen, to: think}
  - {from: think, to: speak, send: sentences}
