"""Whisper's passes and steps on random weights, against transformers: plain, and under graphs."""

import asyncio
import copy
import math
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from benchmarks import random_whisper
from benchmarks.random_whisper import RATE

from gpu_kit import DEVICE, needs_gpu
from stagemesh.telemetry.meter import METER, Meter
from stagemesh.urgency import HIGH, LOW
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.whisper import padding
from stagemesh_services.models.whisper.alignment import places, timings
from stagemesh_services.models.whisper.network import Network
from stagemesh_services.models.whisper.phrases import Phrase
from stagemesh_services.models.whisper.reading import Job
from stagemesh_services.models.whisper.writer import Writer

SLOTS = 3
ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])


def job(number, **more):
    """Short, so that the text is too, and each with another sound and length."""
    samples = np.sin(np.arange(3000 + 700 * number) ** 1.3 / (9 + 20 * number), dtype=np.float32)
    return Job(samples * 0.4 ** (number % 5), [Phrase(0, len(samples))], **more)


JOBS = [job(0), job(1, prompt=tuple(range(300, 500))), job(2, task="translate"), job(3), job(4)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, processor = random_whisper.make(random_whisper.TINY, torch.float32, "cpu")
    chance = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight += 0.1 * torch.randn(weight.shape, generator=chance)
        elif "decoder.layers" in name:  # Or the text would be one token, whatever the sound.
            weight *= 3
    model.model.encoder.embed_positions.weight *= 3
    model.model.encoder.conv1.weight *= 8
    model.model.decoder.embed_positions.weight *= 100
    model.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    processor.save_pretrained(folder)
    model.set_attn_implementation("eager")
    return str(folder), model, processor


def features(saved, job):
    return saved[2](job.samples, sampling_rate=RATE, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def expected(saved):
    _, model, _ = saved
    rules, texts = model.generation_config, []
    for each in JOBS:
        mel = features(saved, each)
        (found,) = model.detect_language(mel).tolist()
        language = next(name for name, token in rules.lang_to_id.items() if token == found)
        options = {"language": language, "task": each.task}
        if each.prompt:
            options["prompt_ids"] = torch.tensor([rules.prev_sot_token_id, *each.prompt])
        count = 8 + 40 * len(each.samples) // RATE
        ids = model.generate(mel, max_new_tokens=count, force_unique_generate_call=True, **options)
        ids = ids[0].tolist()
        ids = ids[ids.index(rules.no_timestamps_token_id) + 1 :]
        texts.append((language.strip("<|>"), [at for at in ids if at != rules.eos_token_id]))
    assert len({tuple(ids[:12]) for _, ids in texts}) == len(JOBS)
    assert all(len(set(ids)) > 5 for _, ids in texts)
    return texts


@pytest.fixture(scope="module", params=["cpu", ON_GPU])
def network(request, saved):
    with closing(Network(Checkpoint(saved[0], request.param, {"dtype": "float32"}), SLOTS)) as made:
        yield made


def read(network, *jobs):
    async def together():
        return await asyncio.gather(*map(network.read, jobs))

    return asyncio.run(together())


def chances(model, logits):
    tokens = model.generation_config.lang_to_id
    found = logits[list(tokens.values())].softmax(0).tolist()
    return {name.strip("<|>"): chance for name, chance in zip(tokens, found, strict=True)}


def texts(readings):
    return [(each.language, each.tokens) for each in readings]


@pytest.fixture(scope="module")
def alone(network):
    return [read(network, each)[0] for each in JOBS]


def test_alone_it_equals_generate(alone, expected):
    assert texts(alone) == expected


def test_more_windows_than_slots_equal_generate(network, expected):
    assert texts(read(network, *JOBS)) == expected


def test_windows_that_join_give_way_and_return_equal_generate(network, alone, expected):
    def writer(job, reading):
        return Writer(job, reading.encoded, network.vocabulary, network.config)

    writers = list(map(writer, JOBS, alone))
    running, step, set_back = [], 0, set()
    waiting = writers[::-1]
    while running or waiting:
        if waiting and step % 3 == 0:
            running.insert(0, waiting.pop())
        batch, step = running[:SLOTS], step + 1
        set_back.update(each for each in running[SLOTS:] if each.fed)
        for each, answers in zip(batch, network.decoder.forward(batch), strict=True):
            if network.decoder.advance(each, answers)[1]:
                running.remove(each)
    assert len(set_back) == 2
    assert texts(each.reading for each in writers) == expected


def test_prompts_that_overflow_one_pass(network, alone, expected):
    again = replace(JOBS[1], earlier=alone[1])
    assert texts(read(network, again, again, again)) == [expected[1]] * 3


def test_chances_and_times_are_those_of_transformers(network, saved, alone):
    model, reading, vocabulary = saved[1], alone[3], network.vocabulary
    ids = [vocabulary.start, *vocabulary.task_tokens(reading.language, "transcribe")]
    ids = torch.tensor([ids + reading.tokens])
    output = model(features(saved, JOBS[3]), decoder_input_ids=ids, output_attentions=True)
    (logits,), (guess,) = output.logits, reading.guesses
    no_speech = vocabulary.tokenizer.convert_tokens_to_ids("<|nospeech|>")
    assert guess.no_speech == pytest.approx(logits[0].softmax(0)[no_speech].item(), rel=1e-3)
    assert guess.languages == pytest.approx(chances(model, logits[0]), rel=1e-3)
    logits[:, model.generation_config.suppress_tokens] = -math.inf
    logits[3, model.generation_config.begin_suppress_tokens] = -math.inf
    assert reading.logprobs == pytest.approx(logits[3:].log_softmax(1).amax(1).tolist(), abs=1e-3)
    heads = model.generation_config.alignment_heads
    weights = torch.stack([output.cross_attentions[layer][0, head] for layer, head in heads])
    weights = weights[:, 3:, : len(JOBS[3].samples) // 320]
    found = places((weights / weights.sum(2, keepdim=True)).numpy())
    assert reading.timings == timings(found, weights.shape[2])


def test_each_phrase_is_guessed_at_among_silence(network, saved):
    model, whole = saved[1], job(9)
    (reading,) = read(network, replace(whole, phrases=[Phrase(0, 3200), Phrase(6400, 9000)]))
    quiet = replace(whole, samples=np.zeros(RATE, np.float32))
    states, silence = (model.model.encoder(features(saved, each))[0] for each in (whole, quiet))
    start = torch.tensor([[network.vocabulary.start]])
    for guess, (first, stop) in zip(reading.guesses, [(0, 13), (17, 31)], strict=True):
        shown = torch.cat([states[:, first:stop], silence[:, stop - first - 350 :]], 1)
        logits = model(encoder_outputs=(shown,), decoder_input_ids=start).logits[0, 0]
        assert guess.languages == pytest.approx(chances(model, logits), rel=1e-3)


def test_a_seed_draws_the_same_in_any_batch_and_leaves_others_greedy(network, alone, expected):
    cold = replace(JOBS[0], earlier=alone[0])
    hot = replace(cold, temperature=0.8, seed=3)
    (first,) = texts(read(network, hot))
    other, greedy, again = texts(read(network, replace(hot, seed=4), cold, hot))
    assert greedy == expected[0] and again == first and first not in (greedy, other)


def test_a_step_that_runs_again_or_has_a_cancelled_window_draws_the_same(network, alone):
    hot = replace(JOBS[0], earlier=alone[0], temperature=0.8, seed=3)
    (wanted,) = read(network, hot)
    made = (Writer(hot, alone[0].encoded, network.vocabulary, network.config) for _ in range(3))
    kept, cancelled, newcomer = made
    network.decoder.forward([kept, cancelled])
    cancelled.is_abandoned = True
    network.decoder.forward([kept, cancelled, newcomer])
    newcomer.is_abandoned = True
    while not network.decoder.advance(kept, *network.decoder.forward([kept]))[1]:
        pass
    assert kept.reading.tokens == wanted.tokens


def test_an_urgent_window_passes_those_that_wait_for_room(saved):
    async def encode(name, priority):
        METER.set(meter := Meter())
        meter.urgency.priority = priority
        async with network._encoder(JOBS[0]):
            order.append(name)
            await may_end.wait()

    async def main():
        tasks = []
        for name, priority in [("first", LOW), ("second", LOW), ("urgent", HIGH)]:
            tasks.append(asyncio.create_task(encode(name, priority)))
            await asyncio.sleep(0.1)
            while not order:
                await asyncio.sleep(0.01)
        may_end.set()
        await asyncio.gather(*tasks)

    order, may_end = [], asyncio.Event()
    with closing(Network(Checkpoint(saved[0], "cpu", {"dtype": "float32"}), 1)) as network:
        asyncio.run(main())
    assert order == ["first", "urgent", "second"]


def test_cancelled_windows_leave_their_places(network, expected, monkeypatch):
    started, cancelled, take = threading.Event(), threading.Event(), Writer.take
    steps = []

    def held(writer, answers):
        steps.append(writer)
        started.set()
        assert cancelled.wait(30)
        return take(writer, answers)

    async def cancel():
        tasks = [asyncio.create_task(network.read(job(5))) for _ in range(3 * SLOTS)]
        assert await asyncio.to_thread(started.wait, 30)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        cancelled.set()

    monkeypatch.setattr(Writer, "take", held)
    asyncio.run(cancel())
    assert texts(read(network, *JOBS[:SLOTS])) == expected[:SLOTS]
    assert sum(len(each.job.samples) == len(job(5).samples) for each in steps) <= SLOTS


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_pass_is_a_graph_and_half_precision_is_close(saved, dtype, monkeypatch):
    replays, eager, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(g), replay(g)))
    with closing(Network(Checkpoint(saved[0], DEVICE, {"dtype": dtype}), 1)) as network:
        for layers in (network.hearing, network.writing):
            layers.register_forward_pre_hook(lambda *_: eager.append(1))
        replays.clear()
        (reading,) = read(network, JOBS[3])
    # The encoder, the guess, each token with the one that ends them, and their times.
    assert len(replays) == 3 + len(reading.logprobs) and not eager
    model, mel = saved[1], features(saved, JOBS[3])
    states = model.model.encoder(mel)[0][0]
    assert (reading.encoded.cpu() - states).norm() < 0.02 * states.norm()
    logits = model(mel, decoder_input_ids=torch.tensor([[network.vocabulary.start]])).logits[0, 0]
    assert reading.guesses[0].languages == pytest.approx(chances(model, logits), rel=0.15)


def test_a_sample_of_the_padding_stands_for_every_position_once():
    for length in range(1, 30 * RATE, 7919):
        if not (kept := padding.sample(length, 1500)):
            assert length > 12 * RATE
            continue
        stops, sound = kept.counts.cumsum(0), length // 320 + 5
        assert (stops[-1], kept.positions[-1], kept.positions[sound]) == (1500, 1499, sound)
        assert ((stops - kept.counts <= kept.positions) & (kept.positions < stops)).all()


def test_a_kept_position_counts_as_that_many_copies_of_it(saved, monkeypatch):
    monkeypatch.setattr("stagemesh_services.models.whisper.writer._SURE_LOGPROB", -math.inf)
    with closing(Network(Checkpoint(saved[0], "cpu", {"dtype": "float32"}), 1)) as network:
        kept = network.sample(len(JOBS[0].samples))
        # They take one slot in turn, so each would see what the last left there.
        before, short, after = read(network, JOBS[0], replace(JOBS[0], kept=kept), JOBS[0])
    assert before.logprobs == after.logprobs
    model = copy.deepcopy(saved[1])
    table = model.model.encoder.embed_positions.weight
    table.copy_(table[kept.positions.repeat_interleave(kept.counts)])
    states = model.model.encoder(features(saved, JOBS[0])).last_hidden_state
    assert (short.encoded - states[0, kept.positions]).abs().max() < 1e-3
    start = torch.tensor([[model.generation_config.decoder_start_token_id]])
    logits = model(encoder_outputs=(states,), decoder_input_ids=start).logits[0, 0]
    assert short.guesses[0].languages == pytest.approx(chances(model, logits), rel=1e-3)
