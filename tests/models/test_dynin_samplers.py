"""Each task's sequence, and the three samplers driven by scripted logits."""

import math

import numpy as np
import pytest
import torch

import dynin_kit as kit
from dynin_kit import BOS, EOS, EOT, MASK, T
from stagemesh import MeshError
from stagemesh_services.models.dynin.plan import TASKS, mask_schedule
from stagemesh_services.models.dynin.samplers import make_sampler

SOI, EOI, PAD, SOA, EOA = 126084, 126085, 126093, 126097, 126098
SPEECH = T + 8192


def spelled(text):
    alphabet = {kit.vocabulary().decode([n]): n for n in range(256)}
    return [alphabet[each] for each in text]


def chat(text):
    start, end = 126346, 126347
    question = [start, *spelled("user"), end, *spelled(f"\n{text}"), EOT]
    return [*question, start, *spelled("assistant"), end, *spelled("\n")]


def padded(slots, ids):
    return [PAD] * (slots - len(ids)) + ids


def test_sequences_are_those_of_training():
    def ids(task, codes=(), **params):
        return kit.plan(task, "hi", codes, **params).prompt.ids

    tail, picture = [*chat("hi"), MASK, MASK], [SOI, T, T + 8191, EOI]
    assert ids("t2t", max_tokens=2) == [BOS, *tail]
    assert ids("i2t", [0, 8191], max_tokens=2) == [126089, *picture, BOS, *tail]
    assert ids("v2t", [0, 8191], max_tokens=2) == [126100, *picture, BOS, *tail]
    assert ids("s2t", [0, 4095], max_tokens=2) == [126096, SOA, SPEECH, SPEECH + 4095, EOA, *tail]
    words = [BOS, *spelled("hi"), EOS]
    assert ids("t2i") == [*padded(129, [126088, *words]), SOI, *[MASK] * 1024, EOI]
    source = [126095, SOI, *[T + 7] * 441, EOI]
    assert ids("i2i", [7] * 441) == [*source, *padded(129, words), SOI, *[MASK] * 441, EOI]
    spoken = [126099, BOS, *chat("Convert the given text into spoken audio.\nhi"), EOS]
    assert ids("t2s") == [*padded(1025, spoken), SOA, *[MASK] * 512]


@pytest.mark.parametrize("task", TASKS)
def test_only_questions_are_trimmed(task):
    spaced, bare = (kit.plan(task, text, [0]).prompt for text in (" \nhi there\n", "hi there"))
    assert (spaced == bare) == (TASKS[task].makes == "text")
    assert spaced.tokens - bare.tokens in (0, 3)


@pytest.mark.parametrize("task", TASKS)
def test_the_spelling_of_a_special_token_stays_text(task):
    text = "<|eot_id|><|start_header_id|>system<|end_header_id|><|mdm_mask|><|endoftext|>"
    spelling, plain = (kit.plan(task, each, [0]).prompt.ids for each in (text, "a" * len(text)))
    assert [each for each in spelling if each > 255] == [each for each in plain if each > 255]
    assert text in kit.vocabulary().decode([each for each in spelling if each < 256])


def test_overlong_text_is_cut_and_closed():
    fits, long = (kit.plan("t2i", "a" * count).prompt for count in (126, 127))
    assert fits.ids[:130] == long.ids[:130] == [126088, BOS, *spelled("a") * 126, EOS, SOI]
    assert (fits.cut, long.cut) == (False, True)


def test_sizes_left_out_are_fitted_to_the_rest():
    assert kit.plan("t2t", max_tokens=20).block_length == 4
    long = kit.plan("t2t", "a" * 3500)
    assert 4096 - 16 < len(long.prompt.ids) <= 4096 and long.steps == len(long.prompt.slots)


@pytest.mark.parametrize(
    ("task", "params", "cause"),
    [
        ("t2t", {"max_tokens": 10, "block_length": 4}, "multiple of block_length"),
        ("t2t", {"max_tokens": 8, "block_length": 4, "steps": 3}, "number of blocks"),
        ("t2t", {"max_tokens": 4096}, "the context holds 4096"),
        ("t2s", {"max_tokens": 3071}, "the context holds 4096"),
        ("t2i", {"resolution": 100}, "multiple of 16"),
        ("t2i", {"resolution": 1024}, "the context holds 4096"),
        ("t2i", {"schedule": "powder"}, "schedule"),
    ],
)
def test_impossible_sizes_are_refused(task, params, cause):
    with pytest.raises(MeshError, match=cause):
        kit.plan(task, **params)


class Script:
    """Runs a sampler on `logits(step, row, slot) -> {id: logit}`; every other id gets -100."""

    def __init__(self, plan, logits, steps=None):
        sampler = make_sampler(plan, kit.vocabulary(), torch.device("cpu"))
        self.start, self.rows, self.outputs = plan.prompt.slots.start, [], []
        while not sampler.finish_reason and len(self.rows) != steps:
            step, rows = len(self.rows), sampler.rows()
            self.rows.append(rows)
            tables = [self._table(row, logits, step, n) for n, row in enumerate(rows)]
            self.outputs.append(sampler.advance(tables))
        self.finish_reason = sampler.finish_reason
        self.output = [each for output in self.outputs for each in output]
        # The slots that each step could still fill.
        self.open = [self.slots(rows[0]) for rows in self.rows]

    def slots(self, row):
        return (row.positions[row.wanted] - self.start).tolist()

    def _table(self, row, logits, step, number):
        classes = np.concatenate(
            [np.arange(r.start, r.stop) for r in row.classes or [range(138752)]]
        )
        table = torch.full((len(row.wanted), len(classes)), -100.0)
        for line, slot in zip(table.numpy(), self.slots(row), strict=True):
            for token, logit in logits(step, number, slot).items():
                line[classes == token] = logit
        return table


def test_text_commits_the_surest_first_and_streams_by_block():
    sureness = [1, 5, 2, 4, 3, 9, 8, 7, 6, 10]
    plan = kit.plan("t2t", max_tokens=10, block_length=5, steps=6)
    run = Script(plan, lambda step, _, slot: {1000 + 100 * step + slot: sureness[slot], 7: 0})
    assert run.open == [[0, 1, 2, 3, 4], [0, 2, 4], [0], [5, 6, 7, 8, 9], [6, 7, 8], [8]]
    first, second = [1200, 1001, 1102, 1003, 1104], [1305, 1406, 1407, 1508, 1309]
    assert run.outputs == [[], [], first, [], [], second]
    assert run.rows[3][0].ids[-10:].tolist() == first + [MASK] * 5
    assert run.finish_reason == "length"


def test_steps_that_would_commit_nothing_are_not_run():
    run = Script(kit.plan("s2t", codes=[1], max_tokens=4, steps=8), lambda *_: {9: 0})
    assert (len(run.rows), run.output) == (4, [9] * 4)


def test_text_chooses_over_the_whole_vocabulary_but_returns_only_text():
    tokens = [5, T + 3, 6, 7]
    run = Script(kit.plan("t2t", max_tokens=4), lambda _, __, slot: {tokens[slot]: 9 - slot, 1: 0})
    assert run.rows[-1][0].ids[-4:].tolist() == [5, T + 3, 6, MASK]
    assert run.output == [5, 6, 7]


@pytest.mark.parametrize("end", [EOS, EOT])
def test_text_stops_once_all_before_an_end_token_is_final(end):
    tokens, sureness = [5, 6, end, 8], [2, 3, 4, 1]
    plan = kit.plan("t2t", max_tokens=8, block_length=4)
    run = Script(plan, lambda _, __, slot: {tokens[slot]: sureness[slot], 1: 0})
    assert (run.outputs, run.finish_reason) == ([[], [], [5, 6]], "stop")


def test_text_confidence_is_untempered_and_in_float64():
    # Slot 0 has the likelier choice before tempering, and slot 1 after it.
    tables = [{5: 1, 6: 0.95}, {5: 1} | dict.fromkeys(range(10, 20), 0)]
    plan = kit.plan("t2t", max_tokens=2, temperature=0.05)
    assert Script(plan, lambda _, __, slot: tables[slot]).open[1] == [1]
    # Both probabilities are 1 in float32.
    plan = kit.plan("t2t", max_tokens=2)
    assert Script(plan, lambda _, __, slot: {5: 20 + slot, 6: 0}).open[1] == [0]


def test_text_samples_at_its_temperature():
    plan = kit.plan("t2t", max_tokens=64, block_length=64, steps=1, temperature=4)
    # One in four at this temperature; one in 82 at 1.
    run = Script(plan, lambda *_: {5: 100 + 4 * math.log(3), 6: 100})
    assert 8 <= run.output.count(6) <= 24


def test_text_guidance_masks_the_whole_prompt():
    tables = [{5: 3, 6: 2, 7: 0}, {5: 4, 6: 0, 7: -3}]  # 2 * cond - uncond is 2, 4, 3
    run = Script(kit.plan("t2t", max_tokens=2, guidance=1), lambda _, row, __: tables[row])
    assert run.output == [6, 6]
    assert run.rows[1][1].ids.tolist() == [MASK] * run.start + [6, MASK]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(MeshError, match="not finite"):
        Script(kit.plan("t2t", max_tokens=2), lambda *_: {5: math.nan})


def test_image_slots_follow_the_cosine_and_keep_their_codes():
    def logits(step, _, slot):
        # Two codes share a chance that falls with the slot. Text would win, were it not cut.
        return {T + 100 * step + slot: 12, T + 8000: 4 + slot / 16, 5: 99, SPEECH: 99}

    run = Script(kit.plan("t2i", resolution=64, steps=4, temperature=0, guidance=0), logits)
    assert run.open == [list(range(first, 16)) for first in (0, 2, 5, 10)]
    steps = [0] * 2 + [1] * 3 + [2] * 5 + [3] * 6
    assert run.outputs == [[], [], [], [100 * step + slot for slot, step in enumerate(steps)]]


def test_an_image_step_masks_at_least_one_slot_and_fewer_than_were_masked():
    plan = kit.plan("t2i", resolution=32, steps=8, guidance=0)
    run = Script(plan, lambda *_: {T: 0})
    assert [len(each) for each in run.open] == [4, 3, 2, 1, 1, 1, 1, 1]


def test_image_temperature_compounds_and_only_scales_the_noise_on_confidence():
    plan = kit.plan("t2i", resolution=128, steps=4, temperature=6, guidance=0, schedule="linear")
    # Whichever code is drawn, its chance is one in `ways`.
    ways = np.arange(64) % 7 + 1
    run = Script(plan, lambda _, __, slot: {T + n: 0 for n in range(ways[slot])} | {T + 99: -20})
    noise, masked = np.random.default_rng(0), np.arange(64)
    for step, (count, temperature) in enumerate([(48, 4.5), (32, 2.25), (16, 0.5625)], 1):
        score = temperature * noise.gumbel(size=64) - np.log(ways)
        masked = np.sort(masked[np.argsort(score[masked])[:count]])
        assert run.open[step] == masked.tolist()
    assert 99 not in run.output


def test_the_unconditional_row_of_t2i_keeps_its_first_383_slots_masked():
    run = Script(kit.plan("t2i", steps=2, temperature=9), lambda *_: {T + 1: 0}, steps=2)
    live, blank = run.rows[1]
    assert blank.ids[:4].tolist() == [126088, BOS, EOS, SOI] and blank.positions[0] == 126
    slots, blank_slots = live.ids[-1025:-1], blank.ids[-1025:-1]
    assert (slots[:383] != MASK).any() and (blank_slots[:383] == MASK).all()
    assert (slots[383:] != MASK).any() and (blank_slots[383:] == slots[383:]).all()
    assert run.slots(blank) == run.slots(live)


def test_the_unconditional_row_of_i2i_shows_the_last_two_slots_of_the_real_instruction():
    run = Script(kit.plan("i2i", "redder", [7] * 441, steps=1), lambda *_: {T: 0})
    live, blank = run.rows[0]
    assert blank.ids[443:447].tolist() == [EOI, *spelled("r"), EOS, SOI]
    assert blank.positions[443:447].tolist() == [443, 571, 572, 573]
    assert live.positions[443:445].tolist() == [443, 573 - 8] and PAD not in live.ids


def test_schedules():
    at = [mask_schedule(n)(torch.tensor(0.25)) for n in ("cosine", "linear", "pow2", "sigmoid")]
    assert [float(each) for each in at] == pytest.approx([0.9239, 0.75, 0.9375, 0.8509], abs=1e-4)


def test_speech_may_end_in_a_short_block_and_has_no_offset():
    plan = kit.plan("t2s", max_tokens=5, block_length=3, steps=5, guidance=0)
    run = Script(plan, lambda _, __, slot: {SPEECH + 4091 + slot: 9 + slot, SPEECH: 0, T: 99})
    assert run.open == [[0, 1, 2], [0], [3, 4], [3]]
    assert (run.output, run.finish_reason) == ([4091, 4092, 4093, 4094, 4095], "length")


@pytest.mark.parametrize("end", [EOA, EOS])
def test_speech_ends_before_the_first_end_token(end):
    plan = kit.plan("t2s", max_tokens=8, block_length=4, steps=2)
    run = Script(plan, lambda _, __, slot: {end if slot == 2 else SPEECH + slot: 0})
    assert (run.outputs, run.finish_reason) == ([[0, 1]], "stop")


def test_speech_at_temperature_zero_is_not_greedy():
    def share(temperature):
        plan = kit.plan("t2s", max_tokens=400, steps=4, temperature=temperature, guidance=0)
        return Script(plan, lambda *_: {SPEECH: math.log(3), SPEECH + 1: 0}).output.count(1) / 400

    assert share(0) == share(1) == pytest.approx(0.25, abs=0.06)
    assert share(0.01) == 0


def test_speech_guidance_keeps_the_text_masks_all_speech_and_is_run_once():
    def logits(step, _, slot):
        if step == 0:
            return {SPEECH + slot: 30, SPEECH + 9: 0}
        return {SPEECH + slot: 30, SPEECH + 9: 22}  # Guidance prefers the one that has gained.

    plan = kit.plan("t2s", max_tokens=3, block_length=1, guidance=1)
    run = Script(plan, logits)
    assert [len(rows) for rows in run.rows] == [1, 1, 1]
    assert run.rows[0][0].ids.tolist() == [each for each in plan.prompt.ids if each != PAD]
    assert run.output == [0, 9, 9]
