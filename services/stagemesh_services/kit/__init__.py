"""What a model family may import."""
