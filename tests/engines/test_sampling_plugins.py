"""A plugin's logits beside a grammar and logprobs, and what a writer of codes declares."""

import asyncio
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from test_sampling import CODE, SHAPE, TOKENIZER, Asker, ids_of, reference

import tiny
from paths import ROOT
from stagemesh import ModelPlugin
from stagemesh.params import resolve
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.kit import Checkpoint, LanguageModel
from stagemesh_services.models.qwen3_omni.talker import Talker

LIKED, DISLIKED = TOKENIZER.encode("!7")


class Tastes(ModelPlugin):
    def process_logits(self, logits, batch):
        logits[:, LIKED] += 50
        logits[:, DISLIKED] = float("-inf")
        return logits


def test_the_grammar_and_the_logprobs_come_after_a_plugin(tmp_path):
    args = resolve(LanguageModel.args, {"dtype": "float32", "engine": "torch"})
    args["plugin"] = CodeSpec(uses="test_sampling_plugins:Tastes")
    checkpoint = Checkpoint(tiny.causal_checkpoint(tmp_path, **SHAPE), "cpu", args)

    async def main(served):
        askers = (Asker(served, logprobs=True, top_logprobs=20) for _ in range(3))
        answers = map(Asker.answer, askers, ("", CODE, "7"))
        return await asyncio.gather(*answers, return_exceptions=True)

    with closing(LanguageModel(checkpoint, args)) as model:
        free, coded, impossible = asyncio.run(main(SimpleNamespace(model=model)))
    assert set(ids_of(free)) == {LIKED}
    assert free[0].data["logprobs"][0]["logprob"] == pytest.approx(0, abs=1e-5)
    assert ids_of(coded) == reference(CODE.replace("0-9", "0-689"))[0]
    tops = [each["id"] for chunk in coded for each in chunk.data["logprobs"][0]["top_logprobs"]]
    assert not {LIKED, DISLIKED} & set(tops)
    assert impossible.code == StatusCode.INTERNAL


def test_a_stage_that_writes_codes_declares_nothing_that_is_for_text(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    import csm

    for_text = {"presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs"}
    assert for_text <= LanguageModel.params.keys()
    assert not for_text & {*Talker.params, *csm.Talker.params}
