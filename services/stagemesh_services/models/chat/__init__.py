"""Any causal language model that transformers or vLLM knows."""
