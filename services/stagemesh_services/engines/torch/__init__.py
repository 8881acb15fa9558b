"""Our own engine: continuous batching of transformers' models."""
