# `voice` for a GPU. Qwen3-TTS speaks the answer word by word, while it is being written.
name: voice-gpu
stages:
  listen: {uses: whisper, model: openai/whisper-large-v3-turbo, output: text}
  think:
    uses: chat
    model: Qwen/Qwen3-4B-Instruct-2507
    engine: torch
    cpu_weights: int8
    output: text
  talker: {uses: qwen3_tts_talker, model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice}
  vocoder: {uses: qwen3_tts_vocoder, model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, output: audio}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
edges:
  - {from: input, to: listen, only: [audio]}
  - {from: input, to: think, only: [text, messages]}
  - {from: listen, to: think}
  - {from: think, to: talker, only: [text]}
  - {from: talker, to: vocoder}
limits: {max_wait: 2}
