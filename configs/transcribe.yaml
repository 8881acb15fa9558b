# Speech to text.
name: transcribe
stages:
  listen: {uses: whisper, model: openai/whisper-base, output: text}
