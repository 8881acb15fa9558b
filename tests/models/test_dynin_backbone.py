"""The packed backbone and its samplers against transformers' Llama, padded and unmasked."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import dynin_kit as kit
from stagemesh import MeshError
from stagemesh_services.models.dynin.backbone import Backbone, Row
from stagemesh_services.models.dynin.config import Config
from stagemesh_services.models.dynin.plain import PlainSampler, llama
from stagemesh_services.models.dynin.samplers import make_sampler
from stagemesh_services.models.dynin.token2text import step_functions


def small(device, dtype, **changes):
    config = replace(kit.config(), vocab_size=100, layers=3, **changes)
    torch.manual_seed(0)
    weights = {
        name: (torch.randn(shape) * 0.15 + (len(shape) == 1)).to(device, dtype)
        for name, shape in config.shapes().items()
    }
    return llama(config, {n: w.float() for n, w in weights.items()}), Backbone(config, weights)


@pytest.mark.parametrize("device", kit.DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("changes", [{}, {"kv_heads": 2}, {"width": 72, "heads": 3, "kv_heads": 3}])
def test_packed_rows_equal_padded_llama(device, dtype, error, changes):
    forward, backbone = small(device, dtype, **changes)
    random = np.random.default_rng(0)
    # On a GPU, the third replays the graph of the first, and the last is too long for a graph.
    for length in (20, 31, 20, 400):
        ids = random.integers(0, 100, (3, length))
        visible = np.ones((3, length), bool)
        visible[1, :5] = visible[2, 6:13] = False
        expected = forward(*(torch.from_numpy(each).to(device) for each in (ids, visible)))
        wanted, classes = np.array([0, 7, 12]), (range(40, 50), range(3, 4))
        rows = [
            Row(each[seen], np.flatnonzero(seen), wanted, cut)
            for each, seen, cut in zip(ids, visible, (None, classes, None), strict=True)
        ]
        for row, hidden, full in zip(rows, backbone.hidden(rows), expected, strict=True):
            want = full[row.positions[wanted]]
            want = want[:, [*range(40, 50), 3]] if row.classes else want
            assert (backbone.logits(row, hidden) - want).norm() < error * want.norm()


@pytest.mark.parametrize("device", kit.DEVICES)
def test_every_task_makes_the_plain_choices_in_float32_also_when_batched(device):
    text = {"max_tokens": 6, "block_length": 3, "steps": 4}
    plans = [
        kit.plan("t2t", **text),
        kit.plan("t2t", **text, temperature=0.7, guidance=1.5, remasking="random"),
        kit.plan("i2t", codes=[5, 8191, 0, 77], **text, temperature=1),
        kit.plan("v2t", codes=range(8), **text),
        kit.plan("s2t", codes=[4095, 0, 9], max_tokens=4, steps=8),
        kit.plan("t2i", resolution=64, steps=4),
        kit.plan("i2i", codes=range(200), resolution=64, steps=3, schedule="pow2"),
        kit.plan("t2s", max_tokens=5, block_length=5, steps=3, temperature=0.8),
    ]
    vocabulary, weights = kit.vocabulary(), kit.weights(device)
    forward = llama(kit.config(), weights)
    expected = [PlainSampler(forward, plan, vocabulary, device).run() for plan in plans]

    backbone = Backbone(kit.config(), weights)
    samplers = {make_sampler(plan, vocabulary, backbone.device): [] for plan in plans}
    shared_pass, advance = step_functions(backbone)
    while running := [each for each in samplers if not each.finish_reason]:
        for sampler, states in zip(running, shared_pass(running), strict=True):
            chunk, _ = advance(sampler, states)
            samplers[sampler] += chunk.token_ids if chunk else []
    assert [(output, each.finish_reason) for each, output in samplers.items()] == expected
    assert len({tuple(output) for output, _ in expected if output}) == len(plans)


def test_the_real_sizes_give_the_published_parameter_count():
    real = replace(kit.config(), width=4096, layers=32, heads=32, kv_heads=32, mlp_width=12288)
    shapes = real.shapes().values()
    assert (len(shapes), sum(map(math.prod, shapes))) == (291, 8_116_244_480)


def changed_config(folder, **changes):
    keys = json.loads((kit.checkpoint() / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | changes))
    return Config.read(kit.opened(folder))


@pytest.mark.parametrize(
    "change",
    [{"alibi": True}, {"block_type": "sequential"}, {"weight_tying": True}, {"rope_theta": None}],
)
def test_another_network_is_refused(tmp_path, change):
    with pytest.raises(MeshError, match=next(iter(change))):
        changed_config(tmp_path, **change)


def test_the_table_has_vocab_size_rows_only_without_embedding_size(tmp_path):
    assert changed_config(tmp_path, vocab_size=7).vocab_size == 138752
    assert changed_config(tmp_path, vocab_size=7, embedding_size=None).vocab_size == 7


def test_wrong_weights_are_refused(tmp_path):
    weights, name = kit.weights(dtype=torch.bfloat16), "model.transformer.ln_f.weight"
    for wrong, cause in [
        ({n: w for n, w in weights.items() if n != name}, "lacks 1 of its weights"),
        (weights | {"model.transformer.ln_f.bias": weights[name]}, "unknown weights.*ln_f.bias"),
        (weights | {name: weights[name][1:]}, r"shape \[63\]"),
    ]:
        with pytest.raises(MeshError, match=cause):
            Backbone(kit.config(), wrong)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(MeshError, match="pickled weights are never loaded"):
        kit.opened(tmp_path).tensors()
    with pytest.raises(MeshError, match="there is no folder"):
        kit.opened(tmp_path / "missing")
