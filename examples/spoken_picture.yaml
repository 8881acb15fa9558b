# A spoken request becomes a picture, and a spoken reply says what is in it.
#
#   stagemesh run examples/spoken_picture.yaml --audio request.wav --out picture
#
# The picture's stages come first, so that --model replaces their checkpoint.
name: spoken-picture
stages:
  encode:
    uses: diffusion_encoder
    model: &painter black-forest-labs/FLUX.2-klein-4B
    params: {num_inference_steps: 4}
  denoise: {uses: diffusion_denoiser, model: *painter}
  decode: {uses: diffusion_decoder, model: *painter, output: image}
  listen: {uses: whisper, model: openai/whisper-base, output: text}
  think:
    uses: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    params:
      system: >-
        You are a painter. Whatever the user says, answer with one short sentence that describes
        a picture of it, and begin with "Here is".
      temperature: 0
      max_tokens: 60
    output: text
  speak: {uses: piper, model: en_US-ljspeech-medium, devices: cpu, output: audio}
edges:
  - {from: input, to: listen, only: [audio]}
  - {from: input, to: think, only: [text, messages]}
  - {from: listen, to: think}
  # The voice starts at the first sentence, and the picture when the answer is whole.
  - {from: think, to: speak, send: sentences}
  - {from: think, to: encode, only: [text]}
  - {from: encode, to: denoise}
  - {from: denoise, to: decode}
