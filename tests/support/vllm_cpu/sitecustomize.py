"""Runs at the start of each of vLLM's processes, which would spend a quarter of it collecting."""

import gc

gc.set_threshold(100_000)
