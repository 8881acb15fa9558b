# Speech to text.
name: transcribe
stages:
  listen: {uses: whisper, model: openai/whisper-base, output: text}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
