# A prompt becomes a clip: Wan.
name: diffusion-video
stages:
  encode: {uses: diffusion_encoder, model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
  denoise: {uses: diffusion_denoiser, model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
  decode: {uses: diffusion_decoder, model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers, output: video}
edges:
  - {from: encode, to: denoise}
  - {from: denoise, to: decode}
# Clips are made in turn, and each takes minutes.
limits: {max_requests: 16, stall_timeout: 7200}
