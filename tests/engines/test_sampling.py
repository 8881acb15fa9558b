"""Grammars, penalties, biases and logprobs on each engine, against a plain loop on transformers."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import regex
import torch
from grpc import StatusCode

import tiny
import vllm_kit
import vllm_on_cpu
from gpu_kit import needs_gpu, run_ahead
from stagemesh import MeshError
from stagemesh.params import resolve
from stagemesh_services.kit import Checkpoint, LanguageModel, Prompt

pytestmark = pytest.mark.timeout(900)

TOKENIZER = tiny.byte_tokenizer()
# The second end is a special token, and the third is also a letter.
ENDS = [tiny.EOS, 1, TOKENIZER.convert_tokens_to_ids("q")]
# It writes more ids than the tokenizer has, and a token takes 4 KiB of the cache.
SHAPE = {"vocab_size": 333, "eos_token_id": ENDS, "head_dim": 128, "max_position_embeddings": 200}
MODEL = tiny.causal_model(**SHAPE)
TEXTS = {token: TOKENIZER.decode([token]) for token in range(3, tiny.VOCAB_SIZE)}
PROMPT = list(range(10, 30))
CODE = "[a-z]{4,9}-[0-9]{2,5}"


@pytest.fixture(
    scope="module",
    params=[
        *vllm_on_cpu.ENGINES,
        "ahead",
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
    ],
)
def served(request, tmp_path_factory):
    """Its cache holds 256 tokens on the torch engine, and 512 on vLLM."""
    folder = tiny.causal_checkpoint(tmp_path_factory.mktemp("sampling"), **SHAPE)
    given = {"dtype": "float32", "kv_cache_mib": 1, "prefill_tokens": 64, "max_batch_size": 8}
    args = resolve(LanguageModel.args, given | {"engine": "torch"})
    with ExitStack() as stack:
        if request.param == "vllm":
            stack.enter_context(vllm_kit.environment())
            args |= vllm_kit.ARGS | {"engine": "vllm", "kv_cache_mib": 2}
        run = stack.enter_context(asyncio.Runner()).run
        device = {"cuda": "cuda", "vllm": vllm_kit.DEVICE}.get(request.param, "cpu")
        with pytest.MonkeyPatch.context() as patch:
            if request.param == "ahead":
                run_ahead(patch)
            patch.setenv("TORCHDYNAMO_DISABLE", "1")  # Or vLLM compiles C++ for its first logprobs.
            model = LanguageModel(Checkpoint(folder, device, args), args)
        stack.callback(model.close)
        yield SimpleNamespace(model=model, run=run, hottest=2 if request.param == "vllm" else 100)


class Asker:
    """A request, as much as a `LanguageModel` reads of one."""

    id = ""

    def __init__(self, served, **params):
        self.served, self.state = served, {}
        self.params = resolve(LanguageModel.params, {"max_tokens": 24} | params)

    def kept(self, key, make):
        return self.state.setdefault(key, make())

    def stream(self, pattern="", prompt=PROMPT, **options):
        options.setdefault("grammar", pattern and f"start: /{pattern}/")
        return self.served.model.generate(self, Prompt(prompt), **options)

    async def answer(self, *args, **options):
        return [chunk async for chunk in self.stream(*args, **options)]

    def close(self):
        for each in self.state.values():
            each.close()


def together(served, *asked):
    """Each is the params of a request, and the options of its answer."""

    async def one(params, options):
        asker = Asker(served, **params)
        try:
            return await asker.answer(**options)
        finally:
            asker.close()

    async def main():
        return await asyncio.gather(*(one(*each) for each in asked), return_exceptions=True)

    return served.run(main())


def ids_of(chunks):
    assert not isinstance(chunks, Exception), chunks
    return [token for chunk in chunks for token in chunk.token_ids]


def allowed(pattern, answer):
    text = TOKENIZER.decode(answer)
    more = [t for t, each in TEXTS.items() if regex.fullmatch(pattern, text + each, partial=True)]
    return list(set(more) - set(ENDS)) + ENDS * bool(regex.fullmatch(pattern, text))


@torch.no_grad()
def reference(pattern="", prompt=PROMPT, max_tokens=24, **params):
    """The greedy answer, and the log probabilities at each of its positions."""
    answer, tables = [], []
    while len(answer) < max_tokens and not (answer and answer[-1] in ENDS):
        logits = MODEL(torch.tensor([prompt + answer])).logits[0, -1]
        if pattern:
            mask = torch.full_like(logits, -torch.inf)
            mask[allowed(pattern, answer)] = 0
            logits += mask
        tables.append(logits.log_softmax(0))
        for token, bias in params.get("logit_bias", {}).items():
            logits[int(token)] += bias
        for token in set(prompt + answer):
            logits[token] /= params.get("repetition_penalty", 1) ** logits[token].sign()
        for token, count in Counter(answer).items():
            logits[token] -= params.get("presence_penalty", 0)
            logits[token] -= params.get("frequency_penalty", 0) * count
        answer.append(int(logits.argmax()))
    return answer, tables


def test_one_batch_gives_each_request_its_own_penalties_biases_and_grammar(served):
    first = reference()[0][0]
    liked = {str(token): 6 for token in PROMPT[:4]}
    cases = [
        ({}, ""),
        ({"logit_bias": {str(first): -100}}, ""),
        ({"logit_bias": liked}, ""),
        ({"logit_bias": liked, "presence_penalty": 2}, ""),
        ({"logit_bias": liked, "frequency_penalty": 2}, ""),
        ({"logit_bias": liked, "frequency_penalty": 0.5, "repetition_penalty": 1.3}, ""),
        ({"presence_penalty": -2, "frequency_penalty": -1}, ""),
        ({}, CODE),
        ({"frequency_penalty": -2}, CODE),
    ]
    expected = [reference(pattern, **params)[0] for params, pattern in cases]
    assert len(set(map(tuple, expected))) == len(cases)
    answers = together(served, *[(params, {"pattern": pattern}) for params, pattern in cases])
    assert list(map(ids_of, answers)) == expected
    assert not any("logprobs" in chunk.data for answer in answers for chunk in answer)


def test_logprobs_are_the_models_among_the_tokens_that_the_grammar_allows(served):
    bias = {"logit_bias": {"70": 100}, "frequency_penalty": 1.0, "max_tokens": 4}
    cases = [(0, {}, ""), (20, {}, ""), (3, bias, ""), (20, {}, CODE)]
    hot = {"temperature": 0.5, "top_k": 1, "logprobs": True}
    asked = [(hot | params | {"top_logprobs": n}, {"pattern": p}) for n, params, p in cases]
    for (count, params, pattern), chunks in zip(cases, together(served, *asked), strict=True):
        answer, tables = reference(pattern, **params)
        assert ids_of(chunks) == answer
        for chunk, token, table in zip(chunks, answer, tables, strict=True):
            best = table.topk(min(count, int(table.isfinite().sum())))
            (entry,) = chunk.data["logprobs"]
            got = [entry, *entry["top_logprobs"]]
            assert [each["id"] for each in got] == [token, *best.indices.tolist()]
            wanted = [float(table[token]), *best.values.tolist()]
            assert [each["logprob"] for each in got] == pytest.approx(wanted, abs=2e-3)


def test_a_ban_holds_at_any_temperature_and_yields_only_to_the_grammar(served):
    kept = TOKENIZER.encode("ab")
    bans = {str(token): -100 for token in range(333) if token not in kept}
    params = {"logit_bias": bans, "temperature": served.hottest, "seed": 1}
    free, forced = together(served, (params, {}), (params, {"pattern": "xy"}))
    assert set(ids_of(free)) == set(kept)
    assert ids_of(forced)[:2] == TOKENIZER.encode("xy") and forced[-1].finish_reason == "stop"


def test_a_schema_holds_under_sampling_and_a_padded_id_is_never_picked(served):
    fields = {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 5}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    params = {"temperature": 2, "max_tokens": 80, "logit_bias": {"300": 100, "332": 100, "0": 100}}
    grammar = {"grammar": f"start: %json {json.dumps(schema)}"}
    answers = together(served, *[(params | {"seed": seed}, grammar) for seed in range(6)])
    assert {(chunks[-1].finish_reason, ids_of(chunks)[-1] in ENDS) for chunks in answers} == {
        ("stop", True)
    }
    values = [json.loads(TOKENIZER.decode(ids_of(chunks)[:-1])) for chunks in answers]
    assert all(type(each["ok"]) is bool and len(each["name"]) <= 5 for each in values)
    assert len(set(map(str, values))) > 1


@pytest.mark.parametrize("end", ENDS)
def test_any_end_token_ends_it_but_only_once_it_is_whole(served, end):
    eager, grammar = {"logit_bias": {str(end): 100}}, {"pattern": "[a-z]{3,7}"}
    early, late, cut = together(
        served,
        (eager, grammar),
        (eager | {"ignore_eos": True}, grammar),
        (eager | {"max_tokens": 2}, grammar),
    )
    assert (ids_of(early)[3:], early[-1].finish_reason) == ([end], "stop")
    assert (len(late), ids_of(late)[-1] in ENDS, late[-1].finish_reason) == (8, True, "stop")
    assert (len(cut), cut[-1].finish_reason) == (2, "length")


@pytest.mark.parametrize("most", [11, 60])
def test_forced_tokens_share_a_step_and_change_nothing(served, monkeypatch, most):
    pattern, steps = "[a-c]: a long run of forced text, [0-9]{2} and more[.!]", []
    if runner := getattr(served.model._engine, "_runner", None):
        forward = runner.forward
        monkeypatch.setattr(runner, "forward", lambda pieces: steps.append(1) or forward(pieces))
    params = {"max_tokens": most, "logprobs": True, "top_logprobs": 2}
    (chunks,) = together(served, (params, {"pattern": pattern}))
    answer, tables = reference(pattern, max_tokens=most)
    assert (ids_of(chunks), chunks[-1].finish_reason) == (
        answer,
        "length" if most == 11 else "stop",
    )
    entries = [entry for chunk in chunks for entry in chunk.data["logprobs"]]
    expected = [float(table[token]) for table, token in zip(tables, answer, strict=True)]
    assert [each["logprob"] for each in entries] == pytest.approx(expected, abs=1e-2)
    assert [each["id"] for each in entries[2]["top_logprobs"]] == [answer[2]]
    # A step that was launched before they were known reads only the sampled token.
    assert not runner or 0 < len(steps) < len(answer) / (2 if runner.runs_ahead else 3)


def test_a_grammar_may_name_a_token(served):
    (chunks,) = together(served, ({}, {"grammar": 'start: "a" <[0]> "b"'}))
    assert TOKENIZER.decode(ids_of(chunks)[:-1]) == "a<pad>b"


def test_answers_that_lose_their_cache_keep_their_place_in_the_grammar(served):
    pattern, params = "([a-p][0-9]){12}", {"max_tokens": 30, "frequency_penalty": 0.3}
    prompts = [list(range(start, start + 112)) for start in (10, 20, 30)]
    answers = together(served, *[(params, {"pattern": pattern, "prompt": p}) for p in prompts])
    assert list(map(ids_of, answers)) == [reference(pattern, p, **params)[0] for p in prompts]


def test_a_slow_reader_and_a_cancelled_one_leave_a_grammar_right(served):
    pattern, params = "([a-p][0-9]){12}", {"max_tokens": 50}

    async def main():
        slow, cancelled = (Asker(served, **params).stream(pattern) for _ in range(2))
        start = [await anext(slow)]
        await anext(cancelled)
        await cancelled.aclose()
        other = await Asker(served, **params).answer(pattern, index=1)
        return start + [chunk async for chunk in slow], other

    assert list(map(ids_of, served.run(main()))) == [reference(pattern, **params)[0]] * 2


def test_each_turn_has_its_own_grammar_and_counts_only_its_own_tokens(served):
    params = {"max_tokens": 8, "presence_penalty": 2, "logit_bias": {"70": 7, "71": 7}}
    asker, prompt = Asker(served, logprobs=True, **params), PROMPT
    for pattern in ("", "", CODE, "[0-9]{3}", ""):
        chunks = served.run(asker.answer(pattern, prompt))
        assert ids_of(chunks) == reference(pattern, prompt, **params)[0]
        assert [chunk.data["logprobs"][0]["id"] for chunk in chunks] == ids_of(chunks)
        prompt = [*prompt, *ids_of(chunks), 40, 41]
    served.run(closed(asker))


async def closed(asker):
    asker.close()


def test_choices_run_at_once_each_with_the_next_seed(served):
    asker = Asker(served, temperature=1, seed=5)

    async def main():
        choices = await asyncio.gather(*(asker.answer(CODE, index=index) for index in range(3)))
        asker.close()
        return list(map(ids_of, choices))

    alone = [({"temperature": 1, "seed": seed}, {"pattern": CODE}) for seed in (5, 6, 7)]
    choices = served.run(main())
    assert choices == [ids_of(*together(served, each)) for each in alone]
    assert len(set(map(tuple, choices))) == 3


def test_a_grammar_that_fails_on_the_way_ends_its_own_answer_with_an_error(served):
    # After an x it is too much for llguidance. The other answer has the same grammar.
    grammar = 'start: "x" "a"{99999999} | "y" /[0-9]{12}/'
    served.model.check_grammar(grammar, "regex")
    x, y = ({"logit_bias": {str(*TOKENIZER.encode(each)): 100}} for each in "xy")
    for _ in range(2):
        failed, spared, plain = together(
            served, (x, {"grammar": grammar}), (y, {"grammar": grammar}), ({}, {})
        )
        assert (failed.code, failed.param) == (StatusCode.INVALID_ARGUMENT, "regex")
        assert "Too many items" in failed.message
        assert regex.fullmatch(r"y\d{12}", TOKENIZER.decode(ids_of(spared)[:-1]))
        assert ids_of(plain) == reference()[0]


@pytest.mark.parametrize(
    ("params", "options", "param", "words"),
    [
        ({"logit_bias": {"333": 1}}, {}, "logit_bias", "333, outside the vocabulary of 333"),
        ({"logit_bias": {"-1": 1}}, {}, "logit_bias", "token ids as its keys"),
        ({"logit_bias": {"the": 1}}, {}, "logit_bias", "token ids as its keys"),
        ({"logit_bias": {"5": 101}}, {}, "logit_bias", "from -100 to 100"),
        ({"logit_bias": {"5": float("nan")}}, {}, "logit_bias", "from -100 to 100"),
        ({"logit_bias": {"5": [1]}}, {}, "logit_bias", "from -100 to 100"),
        ({"logit_bias": dict.fromkeys(map(str, range(1001)), 1)}, {}, "logit_bias", "at most 1000"),
        ({"top_logprobs": 2}, {}, "top_logprobs", "needs 'logprobs'"),
        ({}, {"grammar": "start: ("}, "", "the grammar cannot be enforced"),
    ],
)
def test_bad_settings_are_refused_by_name(served, params, options, param, words):
    (error,) = together(served, (params, options))
    assert isinstance(error, MeshError) and words in error.message
    assert (error.code, error.param) == (StatusCode.INVALID_ARGUMENT, param)
