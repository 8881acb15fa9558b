"""The torch engine's path on an NVIDIA GPU. Importing any module here needs Triton."""
