"""The networks that the voices of the Qwen3 line share, written for few kernels."""
