# A prompt becomes a picture: Z-Image, Qwen-Image or FLUX.2.
name: diffusion
stages:
  encode: {uses: diffusion_encoder, model: black-forest-labs/FLUX.2-klein-4B}
  denoise: {uses: diffusion_denoiser, model: black-forest-labs/FLUX.2-klein-4B}
  decode: {uses: diffusion_decoder, model: black-forest-labs/FLUX.2-klein-4B, output: image}
edges:
  - {from: encode, to: denoise}
  - {from: denoise, to: decode}
# Pictures are made in turn, so a request may wait long, and holds its embeddings meanwhile.
limits: {max_requests: 64, stall_timeout: 1800}
