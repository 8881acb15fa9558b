"""Runs the engine's GPU path: on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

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
        outputs = run()

        def replay():
            for old, new in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
                if old is not None:
                    old.copy_(new)

        return replay, outputs


def pretend_graphs(monkeypatch):
    """Has `graphed` use its buckets on the CPU."""
    monkeypatch.setattr("stagemesh_services.engines.cuda_graph._has_graphs", lambda device: True)
    monkeypatch.setattr("stagemesh_services.engines.cuda_graph.Recorder", Rerunner)


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(
        "stagemesh_services.engines.torch.runner._wants_kernels", lambda device: True
    )
    monkeypatch.setattr("stagemesh_services.engines.torch.gpu.graphs.Recorder", Rerunner)
    monkeypatch.setattr("stagemesh_services.engines.torch.gpu.sampler.Recorder", Rerunner)
    run_ahead(monkeypatch)


def run_ahead(monkeypatch):
    """Has the CPU launch each step before the one before has landed, as a GPU does."""
    monkeypatch.setattr("stagemesh_services.engines.torch.runner._may_run_ahead", lambda _: True)
