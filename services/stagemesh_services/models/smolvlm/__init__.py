"""SmolVLM and SmolVLM2 as two stages: an encoder for media and the prompt, and a language model."""
