"""Dynin's answers in text, under the parameters that a chat model takes too."""

import json
import re

import numpy as np
import pytest
import torch

import dynin_kit as kit
from dynin_kit import EOT, run
from stage_calls import ids_of, loaded, text_of
from stagemesh import Chunk, MeshError
from stagemesh_services.models.dynin.plain import llama
from stagemesh_services.models.dynin.token2text import Token2Text

HELLO = [Chunk(text="hello")]
SHORT = {"max_tokens": 6, "block_length": 3}


@pytest.fixture(scope="module", params=kit.DEVICES)
def stage(request):
    with loaded(Token2Text, kit.checkpoint(), request.param, dtype="float32") as stage:
        yield stage


def test_a_bias_draws_a_token_and_a_penalty_wears_it_out(stage):
    liked = {"logit_bias": {"40": 100, "41": 100}, "block_length": 1, "max_tokens": 8}
    assert set(ids_of(run(stage, HELLO, **liked))) <= {40, 41}
    steady, worn = (ids_of(run(stage, HELLO, frequency_penalty=each, **liked)) for each in (-2, 2))
    assert (len(set(steady)), set(worn)) == (1, {40, 41})
    first = ids_of(run(stage, HELLO, **SHORT))[0]
    assert first not in ids_of(run(stage, HELLO, logit_bias={str(first): -100}, **SHORT))


def test_logprobs_are_those_of_the_step_that_filled_each_slot(stage):
    sizes = {"max_tokens": 4, "block_length": 2, "logit_bias": {"40": 100}}
    chunks = run(stage, HELLO, logprobs=True, top_logprobs=2, **sizes)
    entries = [entry for chunk in chunks for entry in chunk.data["logprobs"]]
    assert [(each["id"], each["token"]) for each in entries] == [(40, text_of(chunks)[0])] * 4
    forward, prompt = (
        llama(kit.config(), kit.weights()),
        kit.plan("t2t", "hello", max_tokens=4).prompt,
    )
    ids, left = torch.tensor(prompt.ids), list(prompt.slots)
    while left:
        tables = forward(ids[None], torch.ones(1, len(ids), dtype=torch.bool))[0].log_softmax(1)
        block = left[: 2 - len(left) % 2]
        slot = min(block, key=lambda at: abs(tables[at, 40] - entries[at - len(ids)]["logprob"]))
        entry, best = entries[slot - len(ids)], tables[slot].topk(2)
        assert [each["id"] for each in entry["top_logprobs"]] == best.indices.tolist()
        got = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        np.testing.assert_allclose(got, [tables[slot, 40], *best.values], atol=1e-3)
        ids[slot] = 40
        left.remove(slot)


def test_each_choice_is_the_answer_of_the_next_seed(stage):
    warm = {"temperature": 1, **SHORT}
    chunks = run(stage, HELLO, n=2, seed=7, **warm)
    second = "".join(each.data["choice"]["text"] for each in chunks if "choice" in each.data)
    alone = [text_of(run(stage, HELLO, seed=seed, **warm)) for seed in (7, 8)]
    assert [text_of(chunks), second] == alone and alone[0] != alone[1]
    assert [each.segment_end for each in chunks] == [False] * (len(chunks) - 1) + [True]


def test_a_structure_is_filled_from_left_to_right(stage):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    eager = {"logit_bias": {str(EOT): 100}, "temperature": 1}
    whole = run(stage, HELLO, response_format=shape, max_tokens=16, **eager)
    assert type(json.loads(text_of(whole))["ok"]) is bool and whole[-1].finish_reason == "stop"
    cut = run(stage, HELLO, regex="[a-c]{9}", max_tokens=4, **eager)
    assert re.fullmatch("[a-c]{4}", text_of(cut)) and cut[-1].finish_reason == "length"


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"regex": "a", "block_length": 2, "max_tokens": 4}, "block_length"),
        ({"choice": ["a"], "steps": 2, "max_tokens": 4}, "steps"),
        ({"regex": "(?=a)"}, "regex"),
        ({"logit_bias": {str(kit.T): 1}}, "logit_bias"),
        ({"task": "t2i", "logprobs": True}, "logprobs"),
        ({"task": "t2s", "n": 2}, "n"),
        ({"tools": []}, "tools"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(stage, params, name):
    with pytest.raises(MeshError, match=name) as caught:
        run(stage, HELLO, **params)
    assert caught.value.param == name
