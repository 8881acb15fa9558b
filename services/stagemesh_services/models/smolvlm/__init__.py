"""SmolVLM as two stages: an encoder for pictures and the prompt, and its language model."""
