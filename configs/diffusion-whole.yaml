# Any other diffusers pipeline that makes pictures, as one stage.
name: diffusion-whole
stages:
  draw: {uses: diffusion_whole, model: stabilityai/stable-diffusion-xl-base-1.0, output: image}
limits: {max_requests: 64, stall_timeout: 1800}
