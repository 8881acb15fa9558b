"""Qwen3-Omni: a thinker that writes, a talker that makes codes of that, and code2wav."""
