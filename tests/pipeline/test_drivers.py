"""A GPU that cannot be used never means a silent run on the CPU."""

import pytest

from drivers import with_driver
from meshes import cli, write_pipeline
from stagemesh.pipeline import builtins
from stagemesh.pipeline.importing import import_target
from stagemesh_services.worker import gpu_check

CODE = """
from stagemesh import Chunk

class Lenient:
    def __init__(self, model, device, args):
        import torch

        self.device = device

    async def __call__(self, request):
        yield Chunk(text=f"I am on {self.device}")

class Indirect:
    def __init__(self, model, device, args):
        __import__("torch")

    async def __call__(self, request):
        yield Chunk(text="I am served")
"""
# All that is asked of a build for CPUs, which cannot be installed beside the real one.
CPU_TORCH = """
from types import SimpleNamespace
__version__, backends = "2.0+cpu", SimpleNamespace(cuda=SimpleNamespace(is_built=lambda: False))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)

    def once(env, *flags, command="run", **keys):
        path = write_pipeline(tmp_path, {"a": {"uses": "mine:Lenient", "output": "text", **keys}})
        return cli(command, path, *(flags or ("--text", "x")), env=env)

    return once


@pytest.fixture
def cpu_torch(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text(CPU_TORCH)
    env = with_driver(tmp_path)
    return env | {"PYTHONPATH": f"{tmp_path / 'site'}:{env.get('PYTHONPATH', '')}"}


def test_the_real_torch_with_a_driver_that_is_too_old(tmp_path, run):
    # vLLM sets this, and `is_available` then does not start the driver.
    done = run(with_driver(tmp_path) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}, devices=0)
    assert done.returncode and "it needs its GPU, but torch" in done.stderr
    assert "too old (found version 11040)" in done.stderr or "CPUs only" in done.stderr


def test_a_stage_that_is_left_to_choose_warns_and_runs_on_the_cpu(run, cpu_torch):
    done = run(cpu_torch)
    assert done.returncode == 0 and "I am on cpu" in done.stdout
    assert "running on the CPU, not on a GPU" in done.stderr and "2.0+cpu is built" in done.stderr


def test_a_stage_on_vllm_has_no_cpu_to_fall_back_on(run, cpu_torch):
    done = run(cpu_torch, engine="vllm")
    assert done.returncode and "it needs its GPU, but torch 2.0+cpu is built" in done.stderr


def test_a_container_that_was_given_a_gpu_needs_it(tmp_path, run, cpu_torch):
    flags, needs = ("a", "--listen=127.0.0.1:0"), {"STAGEMESH_NEEDS_GPU": "1"}
    done = run(cpu_torch | needs, *flags, command="stage")
    assert done.returncode and "it needs its GPU, but torch" in done.stderr
    done = run(with_driver(tmp_path, status=804) | needs, *flags, command="stage")
    assert done.returncode and "a pretended fault (error 804)" in done.stderr


def test_a_stage_whose_library_brings_torch_keeps_its_gpu_with_a_warning(run, cpu_torch):
    done = run(cpu_torch, uses="mine:Indirect", devices=0)
    assert done.returncode == 0 and "ready on cuda" in done.stderr
    assert "does with torch runs on the CPU: torch 2.0+cpu" in done.stderr


def test_a_driver_that_does_not_start(tmp_path, run, cpu_torch):
    with_driver(tmp_path, status=803)
    cause = "the NVIDIA driver does not start: a pretended fault (error 803)"
    given, left = run(cpu_torch, devices=0), run(cpu_torch)
    assert given.returncode == 2 and f"asks for GPU 0, but {cause}" in given.stderr
    assert "I am on cpu" in left.stdout and cause in left.stderr
    assert cause in cli("check", "chat", env=cpu_torch).stderr
    with_driver(tmp_path, status=100)  # There is no GPU, which is nobody's fault.
    assert "no GPU is visible" in run(cpu_torch, devices=0).stderr


def test_every_built_in_model_on_torch_is_checked(monkeypatch):
    monkeypatch.setattr(gpu_check, "_torch_fault", lambda: "it is too old")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    targets = {uses: import_target(uses, None) for uses in builtins.builtin("stages")}
    classes = {uses: each for uses, each in targets.items() if isinstance(each, type)}
    kept = {uses for uses in classes if gpu_check.usable_device(classes[uses], False) == "cuda"}
    assert kept == {"piper", "detector"}  # They run on onnxruntime.
