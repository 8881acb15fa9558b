"""What vLLM's GPU worker takes from its compiled libraries, in plain torch. For tests only."""

import torch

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


def gate_by_silu(output, rows):
    gate, up = rows.chunk(2, dim=-1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def choose_experts(weights, chosen, places, logits, renormalize, bias, is_padding):
    assert bias is None
    best = logits.float().softmax(-1).topk(chosen.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    chosen.copy_(best.indices)


def group_by_expert(chosen, experts, block, order, owners, total, *unused):
    """Lists the choices in blocks of one expert each. An index past the last is padding."""
    assert all(each is None for each in unused)
    order.fill_(chosen.numel())
    owners.fill_(-1)
    end = 0
    for expert in range(experts):
        (own,) = (chosen.flatten() == expert).nonzero().T
        blocks = -(-len(own) // block)
        order[end * block :][: len(own)] = own
        owners[end : end + blocks] = expert
        end += blocks
    total.fill_(end * block)


def sum_experts(parts, output, *unused):
    assert all(each is None for each in unused)
    output.copy_(parts.sum(1))


native, for_experts = torch.ops._C, torch.ops._moe_C
native.get_cuda_view_from_cpu_tensor = view_on_gpu
native.weak_ref_tensor = lambda tensor: tensor
native.apply_repetition_penalties_ = penalise
native.silu_and_mul = gate_by_silu
native.gelu_and_mul = None  # only looked up, with `custom_ops: [none]`
for_experts.topk_softmax = choose_experts
for_experts.moe_align_block_size = group_by_expert
for_experts.moe_sum = sum_experts
for name in QUESTIONS:
    setattr(native, name, lambda *about: False)
