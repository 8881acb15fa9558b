"""Qwen3-TTS: preset voices, cloning from a recording, and voices described in words."""
