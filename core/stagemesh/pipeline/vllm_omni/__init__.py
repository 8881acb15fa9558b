"""vLLM-Omni's stage configs and deploy files, translated into pipeline files."""
