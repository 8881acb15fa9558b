# Any other diffusers pipeline that makes clips, as one stage.
name: diffusion-whole-video
stages:
  draw: {uses: diffusion_whole, model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers, output: video}
limits: {max_requests: 16, stall_timeout: 7200}
