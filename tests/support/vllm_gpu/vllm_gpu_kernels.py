"""What vLLM's GPU worker takes from its compiled libraries, in plain torch. For tests only."""

import torch

# Layers look these up as they are built. With `custom_ops: [none]` they call none of them.
LOOKED_UP = ("silu_and_mul", "gelu_and_mul")
# Whether there is a kernel for some quantized format.
QUESTIONS = (
    "cutlass_group_gemm_supported",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_scaled_mm_supports_fp8",
    "is_onednn_acl_supported",
    "machete_supported_schedules",
    "mxfp4_experts_quant_supported",
)


class PinnedMemory:
    """A GPU reads pinned memory at the host's own address."""

    def __init__(self, tensor):
        self.storage = tensor.untyped_storage()
        self.__cuda_array_interface__ = {
            "shape": (self.storage.nbytes(),),
            "typestr": "|u1",
            "data": (self.storage.data_ptr(), False),
            "version": 3,
        }


def view_on_gpu(pinned):
    flat = torch.as_tensor(PinnedMemory(pinned), device="cuda").view(pinned.dtype)
    return flat.as_strided(pinned.shape, pinned.stride(), pinned.storage_offset())


def penalise(logits, in_prompt, in_answer, penalties):
    factor = penalties[:, None].where(in_prompt | in_answer, 1)
    logits.copy_(torch.where(logits > 0, logits / factor, logits * factor))


native = torch.ops._C
native.get_cuda_view_from_cpu_tensor = view_on_gpu
native.weak_ref_tensor = lambda tensor: tensor
native.apply_repetition_penalties_ = penalise
for name in LOOKED_UP:
    setattr(native, name, None)
for name in QUESTIONS:
    setattr(native, name, lambda *about: False)
