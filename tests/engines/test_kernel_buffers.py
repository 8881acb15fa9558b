"""The code predictor's products, compiled for Hopper with no GPU.

A tensor-core product runs on while the next tiles load. A tile with fewer buffers than the loop
has stages is overwritten while it is read, which spoils a few rows now and then.
"""

import re

import pytest

pytest.importorskip("triton")
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu_kit import INTERPRETED
from stagemesh_services.kit.codec import predictor_kernels


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_has_a_buffer_for_each_stage(count, gated):
    lanes, columns, depth, stages = predictor_kernels._tile(count, adds=False)
    fixed = {"GATED": gated, "ADDS": False, "READS": 1024, "WRITES": 3072}
    fixed |= {"LANES": lanes, "COLUMNS": columns, "DEPTH": depth}
    types = dict.fromkeys(("rows", "weight", "output"), "*bf16")
    types |= {"count": "i32", "stride": "i32", "epsilon": "fp32"}
    aligned = {(at,): [["tt.divisibility", 16]] for at in (0, 1, 2, 4)}
    types |= dict.fromkeys(fixed, "constexpr")
    source = ASTSource(predictor_kernels._product, types, fixed, aligned)
    code = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": stages}).asm["ttgir"]
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", code)
    assert buffers == [str(stages)] * (2 + gated)
