"""Whisper's kernels against the plain operations that they stand for."""

import pytest
import torch

from gpu_kit import DEVICE, needs_kernels
from stagemesh_services.models.whisper import plain

pytestmark = [pytest.mark.gpu, needs_kernels]
HEADS, SIZE, STATES, POSITIONS = 2, 16, 300, 160


@pytest.fixture
def kernels():
    from stagemesh_services.models.whisper import kernels

    torch.manual_seed(0)
    return kernels


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def table(*lines):
    return torch.tensor(lines, dtype=torch.int32, device=DEVICE)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_add_norm(kernels):
    norm, x, delta = torch.nn.LayerNorm(48, device=DEVICE), random(3, 48), random(3, 48)
    norm.weight.normal_()
    norm.bias.normal_()
    same(kernels.add_norm(x.clone(), delta, norm), plain.add_norm(x, delta, norm))


@torch.no_grad()
def test_float16_is_clamped_but_keeps_a_nan(kernels):
    norm, x = torch.nn.LayerNorm(48, device=DEVICE).half(), random(2, 48).half()
    x[0, 3], x[1, 3] = torch.nan, torch.inf
    _, normed = kernels.add_norm(x, random(2, 48).half(), norm)
    assert normed.isfinite().all(dim=1).tolist() == [False, True]


@torch.no_grad()
def test_add_product(kernels):
    layers = torch.nn.Linear(16, 48, device=DEVICE), torch.nn.LayerNorm(48, device=DEVICE)
    x, given = random(3, 48), random(3, 16)
    same(kernels.add_product(x.clone(), given, *layers), plain.add_product(x, given, *layers))


def test_a_copy_keeps_every_bit(kernels):
    source = random(5, 3, SIZE).bfloat16().transpose(0, 1)
    kernels.copy(target := source.new_empty(3, 5, SIZE), source)
    assert torch.equal(target, source)


def test_attention_to_the_text(kernels):
    whole = 0, STATES, STATES
    rows = table((0, 2, 70, 0, *whole), *((0, 1, at, at, *whole) for at in range(3)))
    rows = torch.cat([rows, table((0, 0, 9, 0, *whole), (0, 0, 10, 1, *whole))])
    qkv, past = random(len(rows), 3 * HEADS * SIZE), random(3, 3, HEADS, POSITIONS, SIZE)
    past[1] = torch.nan  # What a slot held before must not matter.
    theirs = past.clone()
    same(kernels.attend_text(qkv, past, rows), plain.attend_text(qkv, theirs, rows))
    same(past.nan_to_num(), theirs.nan_to_num())


def test_attention_to_the_sound(kernels):
    rows = table((0, 1, 5, 0, 0, STATES, STATES), (0, 0, 2, 0, 30, 40, 270))
    q, sound = random(2, HEADS * SIZE), random(3, 2, HEADS, STATES, SIZE)
    theirs = (past := random(3, 3, HEADS, POSITIONS, SIZE)).clone()
    same(kernels.attend_sound(q, sound, past, rows), plain.attend_sound(q, sound, theirs, rows))
    same(past, theirs)


def test_the_choice(kernels):
    logits, bars, noise = 3 * random(3, 9024), 0 * random(2, 9001), 3 * random(2, 9001)
    logits[1, 9000], logits[2, 9000], logits[:, 9001:], noise[1] = 30, 30, 99, 0
    bars[0, :8500], bars[1, 8000:] = -torch.inf, -torch.inf
    given = logits, table((0, 0, 0), (1, 0, 1), (2, 1, 1)), bars, noise, table(7, 8, 20, 21).long()
    same(kernels.choose(*given), plain.choose(*given))


@pytest.mark.parametrize(("tokens", "states"), [(4, 150), (1, 9), (6, 4)])
def test_where_the_heads_looked(kernels, tokens, states):
    past, sound = random(2, 3, 3, HEADS, 9, SIZE), random(2, 3, 2, HEADS, STATES, SIZE)
    given = past, sound, table((1, 0), (0, 1)).long(), table(1, 3, tokens, states)
    assert kernels.look(*given)[:tokens].tolist() == plain.look(*given).tolist()
