"""Keeps the kernels checked where there is no GPU. The interpreter is too slow for all of them."""

import os
import subprocess
import sys

import pytest

from paths import ROOT

FILES = ("engines/test_gpu_kernels.py", "models/test_code2wav.py", "models/test_whisper_kernels.py")


def test_the_kernels_under_tritons_interpreter():
    pytest.importorskip("triton")
    # In a process of its own: Triton reads the variable when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", *(ROOT / "tests" / each for each in FILES)]
    command += ["-m", "gpu", "-k", "not draws and not 6-2-24 and not (looked and 6-4)"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
