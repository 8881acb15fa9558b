"""The Triton kernels against plain torch."""

import random

import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import tiny
from gpu_kit import DEVICE, INTERPRETED, needs_gpu, needs_kernels
from stagemesh_services.engines.interface import BANNED, Sampling
from stagemesh_services.engines.torch.attention import IMPLEMENTATION, PackedBatch, Piece
from stagemesh_services.engines.torch.kv_cache import KVCache, blocks_for
from stagemesh_services.engines.torch.logits import restrict as plain_restrict
from stagemesh_services.engines.torch.sampler import NOT_FINITE, Draw
from stagemesh_services.kit import Checkpoint
from stagemesh_services.kit.codec import predictor
from stagemesh_services.kit.kernels import kernels_for
from stagemesh_services.models.qwen3_omni import eyes
from stagemesh_services.models.qwen3_omni.network import load_part

pytest.importorskip("triton")
from stagemesh_services.engines.torch.gpu import kernels, paged_batch
from stagemesh_services.engines.torch.gpu.fusion import fuse
from stagemesh_services.engines.torch.gpu.paged_batch import PagedBatch, plan_length
from stagemesh_services.engines.torch.gpu.sampler import restrict, sample
from stagemesh_services.kit.codec import predictor_kernels
from stagemesh_services.models.qwen3_omni import vision_kernels

pytestmark = [pytest.mark.gpu, needs_kernels]
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=needs_gpu)]


def assert_near(got, wanted, dtype):
    error = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    assert error.max() < (1e-4 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window", "softcap"),
    [
        (6, 2, 24, None, None),
        (2, 1, 128, 21, 2.0),
        pytest.param(8, 2, 128, None, None, marks=needs_gpu),
        pytest.param(18, 1, 256, None, None, marks=needs_gpu),
    ],
)
def test_paged_attention_equals_packed(
    dtype, heads, key_heads, width, window, softcap, monkeypatch
):
    torch.manual_seed(0)
    device, longest = torch.device(DEVICE), 70 if INTERPRETED else 5000
    monkeypatch.setattr(paged_batch, "_LEAST_SHARE", 32)
    each = blocks_for(longest + 4)
    order = random.Random(0).sample(range(3 * each), 3 * each)
    tables = [order[n::3] for n in range(3)]
    caches = KVCache(3 * each), KVCache(3 * each)
    for cache in caches:
        for part in cache.layer(0, *torch.empty(2, 1, key_heads, width).to(device, dtype))[:2]:
            part.fill_(torch.nan)
    plan = torch.empty(plan_length(caches[1], 64, 3, 16 * each), dtype=torch.long, device=device)
    starts = [0, 0, 0]
    steps = [((longest, 1, 3), None), ((1, 1, 1), 4), ((1, 35, 2), 64), ((2, 2, 3), 8)]
    for counts, size in steps:
        pieces = [Piece([0] * n, *rest) for n, *rest in zip(counts, starts, tables, strict=True)]
        starts, rows = [piece.end for piece in pieces], sum(counts)
        states = torch.randn(size or rows, heads + 2 * key_heads, width).to(device, dtype)
        parts = states.split([heads, key_heads, key_heads], dim=1)
        packed = PackedBatch(pieces, caches[0], [window], device)
        wanted = packed.attend(0, *(part[:rows] for part in parts), None, softcap)
        paged = PagedBatch(pieces, caches[1], [window], device, size and (plan, size, 3))
        got = paged.attend(0, *parts, None, softcap)
        assert_near(got[:rows], wanted, dtype)
        assert not got[rows:].any()


@needs_gpu
@pytest.mark.parametrize("count", [8, 40])
def test_shares_of_long_contexts_join_the_same_whichever_ends_last(count):
    device, cache = torch.device(DEVICE), KVCache(count * 256)
    states = torch.randn(count, 48, 128).to(device, torch.bfloat16).split([32, 8, 8], dim=1)
    for part in cache.layer(0, *states[1:])[:2]:
        part.normal_()
    tables = torch.arange(count * 256).view(count, -1).tolist()
    pieces = [Piece([0], n % 8 * 500 + 300, own) for n, own in enumerate(tables)]
    wanted = PackedBatch(pieces, cache, [None], device).attend(0, *states, None, None)
    batch, results = PagedBatch(pieces, cache, [None], device), []
    for sign in (1, -1) * 200:  # So that what an earlier call left in a buffer is wrong.
        batch.attention_calls = 0
        results.append(batch.attend(0, sign * states[0], *states[1:], None, None))
    assert_near(results[0], wanted, torch.bfloat16)
    assert all(torch.equal(each, results[at % 2]) for at, each in enumerate(results))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 20, 150])
@torch.no_grad()
def test_fused_experts_equal_the_models_own(dtype, rows):
    sizes = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    block = tiny.causal_model("qwen3_moe", **sizes).model.layers[0].mlp.to(DEVICE, dtype)
    states = torch.randn(rows, 64).to(DEVICE, dtype)
    _, shares, chosen = block.gate(states)
    wanted = block.experts(states, chosen, shares)
    fuse(block)
    assert "forward" in vars(block.gate) and "forward" in vars(block.experts)
    assert_near(block.gate(states)[1], shares, dtype)
    assert_near(block.experts(states, chosen, shares), wanted, dtype)
    states[0] = torch.nan
    assert block(states[None])[0].isnan().any(dim=1).tolist() == [True] + [False] * (rows - 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(3, 1, 24), (19, 17, 128)])
def test_heads_that_share_a_program_are_normed_and_turned_each_alone(
    dtype, heads, key_heads, width
):
    joined = torch.randn(2, 3, heads + key_heads + 1, width).to(DEVICE, dtype)
    query, key, _ = joined.split([heads, key_heads, 1], dim=2)
    weight, (cos, sin) = joined[0, 0, -1], torch.randn(2, 2, 3, width).to(joined)
    wanted = torch.rms_norm(query, (width,), weight, 1e-6)
    assert_near(kernels.rms_norm(query, weight, 1e-6), wanted, dtype)
    inputs = query.transpose(1, 2), key.transpose(1, 2), cos, sin
    for got, wanted in zip(kernels.rotate(*inputs), apply_rotary_pos_emb(*inputs), strict=True):
        assert_near(got, wanted, dtype)


@pytest.mark.parametrize(
    ("family", "rotary", "norm"),
    [("qwen3", True, True), ("gemma2", True, False), ("helium", False, True)],
)
@torch.no_grad()
def test_only_parts_that_compute_the_same_are_fused(family, rotary, norm):
    model = tiny.causal_model(family, head_dim=16).to(DEVICE)
    ids = torch.randint(tiny.VOCAB_SIZE, (2, 3), device=DEVICE)
    wanted = model(ids).logits
    fuse(model)
    parts = model.model.layers[0].self_attn, model.model.norm
    assert tuple("forward" in vars(part) for part in parts) == (rotary, norm)
    assert_near(model(ids).logits, wanted, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("writes", "reads"), [(70, 100), (5, 2100)])
def test_one_rows_product_equals_torchs(writes, reads, dtype):
    inputs = [torch.randn(each).to(DEVICE, dtype) for each in [(1, reads), (writes, reads), writes]]
    assert_near(kernels.linear(*inputs), torch.nn.functional.linear(*inputs), dtype)


def fused_blocks(family, dtype=torch.float32, **settings):
    """The model, and whether its attention, its MLP and its whole layer were replaced."""
    model = tiny.causal_model(family, head_dim=16, num_hidden_layers=1, **settings)
    for name, weight in model.named_parameters():
        weight.data += torch.rand_like(weight) * ("norm" in name)
    model.to(DEVICE, dtype).set_attn_implementation(IMPLEMENTATION)
    fuse(model)
    layer = model.model.layers[0]
    forwards = (vars(each).get("forward") for each in (layer.self_attn, layer.mlp, layer))
    return model, tuple(getattr(each, "__module__", "").endswith("blocks") for each in forwards)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("family", "settings", "wanted"),
    [
        ("qwen3", {}, (True, True, True)),
        ("llama", {"hidden_act": "gelu"}, (True, False, True)),
        ("granite", {"residual_multiplier": 1.001}, (True, True, False)),
        # It clips only values that no trial has.
        ("olmo", {"clip_qkv": 1e4}, (False, True, False)),
    ],
)
def test_only_the_usual_blocks_are_replaced_whole(family, settings, wanted, dtype):
    assert fused_blocks(family, dtype, **settings)[1] == wanted


@torch.no_grad()
def test_a_later_hook_on_a_part_that_the_kernels_skip_still_runs():
    model, _ = fused_blocks("qwen3")
    layer, seen = model.model.layers[0], []

    def logits():
        batch = PagedBatch([Piece([5, 6], 0, [0])], KVCache(1), [None], torch.device(DEVICE))
        return model(batch.token_ids[None], use_cache=False, packed_batch=batch).logits

    fused = logits()
    for part in (layer.self_attn.k_norm, layer.mlp.down_proj, layer.post_attention_layernorm):
        with part.register_forward_hook(lambda module, *_: seen.append(module)):
            assert_near(logits(), fused, torch.float32)
        assert seen.pop() is part


def test_draws_follow_the_distribution_that_transformers_samples():
    torch.manual_seed(0)
    logits, count = 2 * torch.randn(1, 40), 100 if INTERPRETED else 10_000
    cases = [(0, 1.0), (4, 1.0), (0, 0.5), (8, 0.6), (999, 0.0)]
    draws = [Draw(Sampling(1, 0.7, p, k), [0], seed) for seed in range(count) for k, p in cases]
    tokens = sample(logits.repeat(len(draws), 1).to(DEVICE), draws).cpu().view(count, -1)
    for (top_k, top_p), drawn in zip(cases, tokens.T, strict=True):
        scores = TopKLogitsWarper(top_k or 999)(None, TemperatureLogitsWarper(0.7)(None, logits))
        expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
        assert expected[drawn].all()
        assert (drawn.bincount(minlength=40) / count - expected).abs().max() < 1.6 / count**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cutoff_keeps_the_last_token_that_transformers_keeps_and_no_more(dtype):
    """So hot that all which are kept are about as likely. In bfloat16 some of them tie."""
    random, count = torch.Generator().manual_seed(0), 3 if INTERPRETED else 400
    logits = torch.randn(1, 1500 if INTERPRETED else 151_936, generator=random) - 9
    logits[0, [3, 1400, 700, 1030]] = torch.tensor([0.02, -1.0, -1.001, -1.02])
    logits = logits.to(dtype).float()
    for top_k, top_p in [(2, 1.0), (4, 0.45)]:
        scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits / 50))
        kept = set((logits[0] >= logits[scores.isfinite()].min()).nonzero()[:, 0].tolist())
        draws = [Draw(Sampling(1, 50.0, top_p, top_k), [0], seed) for seed in range(count)]
        drawn = set(sample(logits.repeat(count, 1).to(DEVICE), draws).tolist())
        assert len(kept) == 2 + (dtype == torch.bfloat16)
        assert drawn <= kept if INTERPRETED else drawn == kept


@pytest.mark.parametrize(("top_k", "top_p"), [(20, 1.0), (0, 0.5), (50, 0.8)])
def test_draws_within_limits_are_those_among_the_kept_tokens_alone(top_k, top_p):
    logits = 4 * torch.randn(1, 1500, generator=torch.Generator().manual_seed(0))
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1500)(None, logits))

    def drawn(given, *limits):
        draws = [Draw(Sampling(1, 1.0, *limits), [0], n) for n in range(4 if INTERPRETED else 500)]
        return sample(given.repeat(len(draws), 1).to(DEVICE), draws).tolist()

    assert drawn(logits, top_p, top_k) == drawn(scores)


def test_no_pick_depends_on_the_rest_of_the_batch():
    torch.manual_seed(0)
    logits = torch.randn(7, 3000, device=DEVICE)
    logits[0, 5], logits[1, 7] = torch.nan, torch.inf
    best, second = logits[2].topk(2).indices.tolist()
    settings = [Sampling(1, 1.0, 0.5), Sampling(1), Sampling(1, repetition_penalty=9)]
    settings += [Sampling(1), Sampling(1, 1.0), Sampling(1, 2.0, 1, 30), Sampling(1, 1.0, 0.9)]
    draws = [Draw(each, [best, -1], -(2**63) + n) for n, each in enumerate(settings)]
    alone = [sample(logits[n : n + 1].clone(), [draw]).item() for n, draw in enumerate(draws)]
    assert alone[:4] == [NOT_FINITE, NOT_FINITE, second, logits[3].argmax()]
    assert sample(logits, draws).tolist() == alone


@pytest.mark.parametrize(("width", "words"), [(5000, 157), (5000, 150), (333, 12), (4096, 128)])
def test_a_mask_rules_out_its_clear_bits_and_all_beyond_it(width, words):
    torch.manual_seed(0)
    logits, rows = torch.randn(4, width), [3, 0, 2]
    masks = torch.randint(-(2**31), 2**31, (3, words)).int()
    expected = logits.clone()
    for row, mask in zip(rows, masks.tolist(), strict=True):
        out = [at for at in range(width) if at >= 32 * words or not mask[at // 32] >> at % 32 & 1]
        expected[row, out] = -torch.inf
    for apply in (restrict, plain_restrict):
        apply(masked := logits.to(DEVICE, copy=True), rows, masks)
        assert torch.equal(masked.cpu(), expected)


def test_biases_and_penalties_move_only_their_own_rows():
    logits = torch.tensor([[5.0, 4.0, 3.5, 0.0]]).repeat(6, 1).to(DEVICE)
    settings = [Sampling(1), Sampling(1, logit_bias={3: 6.0}), Sampling(1, presence_penalty=1.2)]
    settings += [Sampling(1, frequency_penalty=0.6), Sampling(1, presence_penalty=0.6)]
    settings += [Sampling(1, 100.0, logit_bias=dict.fromkeys((0, 1, 3), BANNED))]
    # Token 1 is only in the prompt.
    draws = [Draw(each, [1, 0, 0], 0, written=2) for each in settings]
    assert sample(logits, draws).tolist() == [0, 3, 1, 1, 0, 2]


def test_the_code_predictors_kernels_give_its_own_codes(tmp_path, monkeypatch):
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path)), args={"dtype": "float32"})
    module = load_part(checkpoint, "talker").code_predictor
    random = torch.Generator().manual_seed(0)
    inputs = [*torch.randn(2, 5, 32, generator=random), torch.rand(5, 3, generator=random)]
    wanted = predictor.CodePredictor(module, 50, 0.8)(*inputs)
    fused = predictor.CodePredictor(module.to(DEVICE), 50, 0.8)
    assert (fused._do is predictor_kernels) == (DEVICE == "cuda")
    monkeypatch.setattr(fused, "_do", predictor_kernels)
    assert fused(*(each.to(DEVICE) for each in inputs)).tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [3, 70, 130])
def test_the_code_predictors_products_equal_torchs(count, dtype):
    reads, writes = (40, 24) if INTERPRETED else (1024, 3072)
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(count, 2, reads, generator=random).to(DEVICE, dtype)[:, 1]
    weight = (torch.randn(2 * writes, reads, generator=random) / reads**0.5).to(DEVICE, dtype)
    for how in (False, True):
        got = predictor_kernels.product(rows, weight, 0.1, how)
        assert_near(got, predictor._product(rows, weight, 0.1, how), dtype)
    got, wanted = rows.clone(), rows.clone()
    predictor_kernels.product(rows, weight[:reads], add_to=got)
    assert_near(got, predictor._product(rows, weight[:reads], add_to=wanted), dtype)


def test_the_code_predictors_draws_reach_every_code_of_a_tie_and_none_beyond_top_p():
    logits = torch.full((8, 100 if INTERPRETED else 2048), -9.0, device=DEVICE)
    logits[:, [70, 5, 33, 2]] = torch.tensor([0.4, 0.22, 0.22, 0.16], device=DEVICE).log() + 9
    logits[7] = torch.nan
    draws = torch.tensor([0, 0.45, 0.5, 0.7, 0.75, 0.9, 1 - 2**-24, 0.5], device=DEVICE)
    *codes, broken = predictor_kernels.pick(logits, draws, 50, 0.8).tolist()
    assert codes == [70, 70, 5, 5, 33, 33, 33] and 0 <= broken < logits.shape[1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 32, 72])
def test_the_vision_kernels_equal_torch_and_read_no_padding(width, dtype):
    random, lengths = torch.Generator().manual_seed(0), torch.tensor([70, 19], device=DEVICE)
    joined = torch.randn(2, 70, 3, 3, width, generator=random).to(DEVICE, dtype)
    cos, sin = torch.randn(2, 2, 70, 1, 1, 2, width // 2, generator=random).to(DEVICE) / 2
    wanted = eyes._attend(joined, cos, sin, lengths)
    joined[1, 19:] = torch.nan
    got = vision_kernels.attend(joined, cos, sin, lengths)
    assert_near(got[0], wanted[0], dtype)
    assert_near(got[1, :19], wanted[1, :19], dtype)


@needs_gpu
@pytest.mark.parametrize(
    "part", ["kit.codec.decoder", "kit.codec.predictor", "models.qwen3_omni.vision"]
)
def test_each_part_of_qwen3_omni_gets_its_kernels(part):
    name = f"stagemesh_services.{part}_kernels"
    assert kernels_for(name, torch.device(DEVICE)).__name__ == name
