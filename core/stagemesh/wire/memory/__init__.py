"""Memory that two processes on one host share, for large tensors."""
