"""A model's steps on a CPU with 8-bit weights, as graphs that onnxruntime runs."""
