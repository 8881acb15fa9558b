"""The few CPU kernels that vLLM's official wheel is built without, in plain torch.

vLLM loads this as a plugin in each of its processes. Its scheduler, runner and models stay its own.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def map_slots(table, requests, starts, positions):
    """Where in the paged cache each new token goes."""
    bounds, size = starts[: requests + 1].tolist(), table.block_size
    for request in range(requests):
        rows = slice(bounds[request], bounds[request + 1])
        blocks = table.block_table.gpu[request, positions[rows] // size].long()
        table.slot_mapping.gpu[rows] = blocks * size + positions[rows] % size


def store(key, value, key_cache, value_cache, slots, isa, **scales):
    """The caches are [blocks, heads, tokens, width]. A negative slot is padding."""
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    size = key_cache.shape[2]
    blocks, offsets = slots[rows] // size, slots[rows] % size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def attend(*, query, key_cache, value_cache, output, block_table, scale, **step):
    if step["alibi_slopes"] is not None or step["s_aux"] is not None or step["softcap"]:
        raise NotImplementedError("ALiBi, sinks and soft caps have no kernel here")
    assert step["causal"]
    bounds, size = step["query_start_loc"].tolist(), key_cache.shape[2]
    for request, length in enumerate(step["seq_lens"].tolist()):
        first, last = bounds[request], bounds[request + 1]
        window = step["sliding_window"] if step["sliding_window"] > 0 else length
        query_at = torch.arange(length - (last - first), length)
        key_at = torch.arange(max(0, length - (last - first) + 1 - window), length)
        behind = query_at[:, None] - key_at
        cells = block_table[request, key_at // size].long(), slice(None), key_at % size
        heads_first = (
            rows.transpose(0, 1)[None]
            for rows in (query[first:last], key_cache[cells], value_cache[cells])
        )
        output[first:last] = scaled_dot_product_attention(
            *heads_first, (behind >= 0) & (behind < window), scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def mix_experts(output, rows, gate_up, down, bias, last_bias, weights, chosen, act, isa, early):
    assert act == "silu" and bias is None and last_bias is None and not early
    output.zero_()
    for expert in chosen.unique().tolist():
        at, place = (chosen == expert).nonzero().T
        gate, up = (rows[at] @ gate_up[expert].T).chunk(2, dim=-1)
        output[at] += weights[at, place, None] * ((silu(gate) * up) @ down[expert].T)


def draw(logits, seeds):
    tokens = [
        torch.multinomial(row.softmax(0), 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits, seeds.tolist(), strict=True)
    ]
    return torch.cat(tokens)


class RewindingGenerator(torch.Generator):
    """vLLM takes back a draw made in the middle of a prompt, as only CUDA's generators can."""

    def get_offset(self):
        return 0

    def set_offset(self, offset):
        self.manual_seed(self.initial_seed())


def with_rewinding(add_request):
    def add(batch, request):
        if type(request.generator) is torch.Generator:
            seed, request.generator = request.generator.initial_seed(), RewindingGenerator()
            request.generator.manual_seed(seed)
        return add_request(batch, request)

    return add


def install():
    from vllm import ModelRegistry, _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.block_table import BlockTable
    from vllm.v1.worker.gpu_input_batch import InputBatch

    native = torch.ops._C
    if hasattr(native, "init_cpu_memory_env"):
        return
    native.init_cpu_memory_env = lambda nodes: None
    native.cpu_attn_has_isa = lambda isa: False
    native.compute_slot_mapping_kernel_impl = None  # only looked up; map_slots does its work
    native.greedy_argmax = lambda logits: logits.argmax(dim=-1)
    native.fused_gumbel_argmax = draw
    utils.check_cpu_sgl_kernel = lambda *shape: False
    # An empty CUDA_VISIBLE_DEVICES makes vLLM expect Triton to find a GPU later.
    topk_topp_sampler.HAS_TRITON = False
    InputBatch.add_request = with_rewinding(InputBatch.add_request)
    BlockTable.compute_slot_mapping = map_slots
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **step: None
    _custom_ops.cpu_attn_reshape_and_cache = store
    _custom_ops.cpu_attention_with_kv_cache = attend
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = mix_experts

    # vLLM's own class. Given by name, it would be inspected in one more slow process.
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
