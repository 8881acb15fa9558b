"""Turns a pipeline into the files that run it under Docker Compose or Kubernetes."""
