"""Runs the engine's GPU path: on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import os

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs an NVIDIA GPU")
needs_kernels = pytest.mark.skipif(
    DEVICE == "cpu" and not INTERPRETED, reason="needs an NVIDIA GPU, or TRITON_INTERPRET=1"
)


class Rerunner:
    """Stands in for CUDA graphs: it runs again on the same inputs, into the same outputs."""

    def __init__(self, device):
        pass

    def record(self, run, check):
        output, layer_output = run()

        def replay():
            new_output, new_layer_output = run()
            output[0].copy_(new_output[0])
            if layer_output is not None:
                layer_output.copy_(new_layer_output)

        return replay, (output, layer_output)


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(
        "stagemesh_services.engines.torch.runner._wants_kernels", lambda device: True
    )
    monkeypatch.setattr("stagemesh_services.engines.torch.gpu.graphs.Recorder", Rerunner)
