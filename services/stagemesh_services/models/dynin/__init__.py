"""Dynin-Omni: one masked-diffusion backbone for text, images and speech, and its two codecs."""
