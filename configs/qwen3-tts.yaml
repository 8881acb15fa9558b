# Qwen3-TTS reads text aloud. Any of its checkpoints can take the place of this one.
name: qwen3-tts
stages:
  talker: {uses: qwen3_tts_talker, model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice}
  vocoder: {uses: qwen3_tts_vocoder, model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, output: audio}
edges:
  - {from: talker, to: vocoder}
limits: {max_wait: 2}
