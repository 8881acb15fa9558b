"""The stage worker, its engines and the built-in models."""
