"""`Vocoder` around decoders whose every sample says which frames it came from."""

import asyncio
import math
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gpu_kit import needs_gpu, pretend_graphs
from stage_calls import Call, call, text_of
from stagemesh import Chunk, MeshError
from stagemesh.params import resolve
from stagemesh_services.engines import cuda_graph
from stagemesh_services.kit import Vocoder, vocoder, vocoder_passes

END = Chunk(finish_reason="stop", segment_end=True)
# A frame is two samples, and 0.1 s.
CODEC = {"groups": 2, "codebook_size": 100, "sample_rate": 20, "frame_samples": 2}


def with_state(codes, past):
    """A frame's first code and three times the one before it, then its last four second codes."""
    first = codes[:, 0] + 3 * past(codes[:, 0], 1)[:, 0]
    return torch.stack([first, past(codes[:, 1], 3, own=True).sum(1)], 1) / 32768


def with_context(codes):
    first = codes[:, 0] + 3 * F.pad(codes[:, 0], (1, 0))[:, :-1]
    second = F.pad(codes[:, 1], (3, 0)).unfold(1, 4, 1).sum(2)
    return torch.stack([first, second], 2).flatten(1) / 32768


def wanted(codes):
    return (with_context(torch.from_numpy(codes.T[None]))[0] * 32768).tolist()


def stage(decode=with_state, device="cpu", tensors="numpy", **args):
    has_state = decode is not with_context
    made = Vocoder(decode, device, resolve(Vocoder.args, args), **CODEC, has_state=has_state)
    made.tensors = tensors
    return made


def speech(frames, seed=0):
    return np.random.default_rng(seed).integers(99, size=(frames, 2))


def framed(codes):
    return [Chunk(data={"codes": frame[None]}) for frame in codes]


def sound(chunks):
    return np.frombuffer(b"".join(c.audio.pcm for c in chunks if c.audio), np.int16).tolist()


def sizes(chunks):
    return [len(chunk.audio.pcm) // 4 for chunk in chunks if chunk.audio]


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.fixture(params=["cpu", "buckets", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request, monkeypatch):
    def without_a_graph(*_):
        raise AssertionError("a pass ran without a graph")

    if request.param == "buckets":
        pretend_graphs(monkeypatch)
    if request.param != "cpu":
        monkeypatch.setattr(cuda_graph._Graphed, "plain", without_a_graph)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def one_slot(monkeypatch):
    monkeypatch.setattr(vocoder_passes, "_MOST_SLOTS", 1)


@pytest.mark.parametrize(("decode", "tensors"), [(with_state, "numpy"), (with_context, "torch")])
def test_streams_that_share_passes_and_slots_keep_their_own_sound(
    device, decode, tensors, monkeypatch
):
    monkeypatch.setattr(vocoder_passes, "_MOST_SLOTS", 13)
    made = stage(decode, device, tensors, max_batch_size=12, context_frames=3)
    every = [speech(1 + 7 * seed % 90, seed) for seed in range(40)]

    async def one(codes):
        running = Call(made, *framed(codes), None)
        running.task.meter.urgency.admitted_at -= len(codes) % 4 / 10  # First chunks of all sizes.
        return sound([chunk async for chunk in running])

    async def run():
        return await asyncio.gather(*map(one, every))

    assert asyncio.run(run()) == [wanted(codes) for codes in every]


@pytest.mark.parametrize("decode", [with_state, with_context])
def test_a_context_shapes_a_turn_without_sounding(device, decode, monkeypatch):
    monkeypatch.setattr(vocoder_passes, "_MOST_SLOTS", 5)
    monkeypatch.setattr(vocoder_passes, "_KEPT_CONTEXTS", 3)
    made = stage(decode, device, context_frames=3)
    contexts = [speech(frames, seed) for seed, frames in enumerate([0, 1, 2, 2, 7, 600])]
    every = [(contexts[seed * seed // 7 % 6], speech(1 + seed, 99 + seed)) for seed in range(40)]

    async def one(context, codes):
        first = Chunk(data={"context_codes": context})
        chunks = [
            each async for each in Call(made, first, *framed(codes), END, *framed(codes), None)
        ]
        return sound(chunks)

    async def run():
        return await asyncio.gather(*(one(*each) for each in every))

    # The second turn has no context.
    whole = [wanted(np.concatenate([a, b]))[2 * len(a) :] + wanted(b) for a, b in every]
    assert asyncio.run(run()) == whole


def test_a_context_is_decoded_once_for_all_who_bring_it():
    frames = []

    def counting(codes, past):
        frames.append(len(codes))
        return with_state(codes, past)

    async def run():
        made = stage(counting)
        frames.clear()
        for seed in range(3):
            chunks = [Chunk(data={"context_codes": speech(50)}), *framed(speech(2, seed)), None]
            assert sizes([each async for each in Call(made, *chunks)])

    asyncio.run(run())
    assert sum(frames) == 50 + 3 * 2


@pytest.mark.parametrize(
    ("keys", "frames", "message"),
    [
        (["codes", "context_codes"], 1, "once, before"),
        (["context_codes"] * 2, 1, "once, before"),
        (["context_codes"], 4097, "at most 4096"),
    ],
)
def test_a_late_or_huge_context_is_refused(keys, frames, message):
    async def run():
        chunks = [Chunk(data={key: speech(frames)}) for key in keys]
        return [each async for each in Call(stage(), *chunks, None)]

    with pytest.raises(MeshError, match=message):
        asyncio.run(run())


@pytest.mark.parametrize(
    ("frames", "args", "most"),
    [
        (1, {"max_batch_size": 3}, 3),
        (1, {"max_batch_size": 100}, 30),
        (25, {"max_batch_size": 100}, 250),
        (300, {"chunk_frames": 300}, 300),
    ],
)
def test_a_pass_is_limited_in_chunks_and_in_frames(frames, args, most):
    passes = []

    def counted(codes, past):
        passes.append(len(codes))
        return with_state(codes, past)

    async def run(made):
        chunks = [Chunk(data={"codes": speech(frames)})]
        await asyncio.gather(*(call(made, chunks) for _ in range(30)))

    asyncio.run(run(stage(counted, first_chunk_frames=frames, **args)))
    assert max(passes) == most
    assert sum(passes) == 1 + 30 * frames  # The trial, and every frame once.


def test_a_pass_that_fails_changes_nothing_and_fails_one_request():
    failed = []

    def fragile(codes, past):
        samples = with_state(codes, past)
        if (codes == 99).any():
            failed.append(len(codes))
            raise RuntimeError("a bad frame")
        return samples

    async def run(made):
        both = (call(made, framed(codes)) for codes in (good, bad))
        return await asyncio.gather(*both, return_exceptions=True)

    good, bad = speech(20), speech(20, 1)
    bad[9] = 99
    heard, error = asyncio.run(run(stage(fragile, first_chunk_frames=4, chunk_frames=4)))
    assert failed == [8, 4] and "a bad frame" in str(error)
    assert sound(heard) == wanted(good)


def test_a_decoder_that_changes_its_calls_is_refused():
    def fickle(codes, past):
        return past(codes, len(codes))[:, 0]

    with pytest.raises(MeshError, match="same calls"):
        asyncio.run(call(stage(fickle, first_chunk_frames=2), framed(speech(2))))


@pytest.mark.parametrize("how", ["turn", "input", "cancel", "interrupt", "error"])
def test_a_stream_waits_for_the_slot_that_another_gives_back(one_slot, how):
    async def run(made):
        holder = Call(made, *framed(speech(1, 1)))
        await anext(holder)
        quitter, waiter = (Call(made, *framed(speech(9)), END) for _ in range(2))
        await settle()
        assert waiter.task.meter.waiting == 1 and waiter.sinks["client"].empty()
        quitter.task.cancel()
        if how == "cancel":
            holder.task.cancel()
        elif how == "interrupt":
            await holder.interrupt(0)
        else:
            holder.send({"turn": END, "input": None, "error": Chunk(text="no codes")}[how])
        assert sound(await waiter.turn()) == wanted(speech(9))
        assert waiter.task.meter.waiting == quitter.task.meter.waiting == 0

    asyncio.run(run(stage(first_chunk_frames=1)))


def test_a_pass_that_outlasts_its_request_leaves_nothing_for_the_slots_next(one_slot):
    began, go_on = threading.Event(), threading.Event()

    def slow(codes, past):
        if (codes == 99).any():
            began.set()
            go_on.wait()
        return with_state(codes, past)

    async def run(made):
        cancelled = Call(made, *framed(np.full((2, 2), 99)))
        await asyncio.to_thread(began.wait)
        cancelled.task.cancel()
        following = Call(made, *framed(speech(9)), END)
        await settle()
        go_on.set()
        return await following.turn()

    assert sound(asyncio.run(run(stage(slow, first_chunk_frames=2)))) == wanted(speech(9))


@pytest.mark.parametrize(("waited", "first"), [(0, 1), (0.07, 1), (0.3, 2), (0.6, 3), (9, 4)])
def test_the_first_chunk_grows_with_the_callers_wait(waited, first, monkeypatch):
    monkeypatch.setattr(vocoder, "time", SimpleNamespace(monotonic=lambda: 100))

    async def run(**args):
        running = Call(stage(**args), *[*framed(speech(20)), END] * 2)
        running.task.meter.urgency.admitted_at = 100 - waited
        return [sizes(await running.turn())[:2] for _ in range(2)]

    assert asyncio.run(run()) == [[first, 2 * first], [1, 2]]
    assert asyncio.run(run(first_chunk_frames=3)) == [[3, 6], [3, 6]]
    assert asyncio.run(run(chunk_frames=1)) == [[1, 1], [1, 1]]


@pytest.mark.parametrize(("least", "frames"), [({}, 3), ({"first_seconds": 0.15}, 4)])
def test_the_first_chunk_plays_for_a_tenth_of_a_second_or_as_its_stage_says(least, frames):
    codec = CODEC | {"sample_rate": 50} | least
    made = Vocoder(with_context, "cpu", resolve(Vocoder.args, {}), **codec)
    made.tensors = "numpy"

    async def run():
        return await Call(made, *framed(speech(20)), END).turn()

    assert sizes(asyncio.run(run()))[0] == frames  # Frames of 40 ms.


# The slack that a listener has left when each chunk after its first comes.
WHOLE, LATE, DRY = [0.09, 0.3, 0.6], [0.09, 0.02, 0.3], [-0.04, 0.1, 0.3]


@pytest.mark.parametrize(
    ("turns", "later", "first"),
    [
        ([WHOLE] * 2, 0, 1),
        ([LATE] * 2, 0, 2),
        ([DRY] * 2, 0, 3),
        ([DRY] * 2, 11, 1),
        ([[-60] * 3] * 2, 0, 4),
        ([[-60] * 3], 0, 1),
        ([WHOLE] * 19 + [DRY], 0, 1),
        ([WHOLE] * 18 + [DRY] * 2, 0, 2),
        ([WHOLE] * 18 + [DRY] * 2, 11, 1),
        ([WHOLE] * 18 + [[-0.29] * 3] * 2, 0, 4),
        ([WHOLE] * 18 + [[-0.31] * 3] * 2, 0, 1),
        ([[*WHOLE, -60]] * 2, 0, 1),
        ([[math.inf] * 3] * 20 + [DRY] * 2, 0, 3),
    ],
)
def test_the_first_chunk_covers_what_recent_listeners_lacked(turns, later, first, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(vocoder, "time", clock)

    async def first_size(made, slacks):
        running = Call(made, *framed(speech(120)), END)
        urgency = running.task.meter.urgency
        urgency.admitted_at = clock.monotonic()
        heard = [await anext(running)]
        for slack in slacks:
            urgency.runs_out_at = clock.monotonic() + slack
            await anext(running)
        await running.turn()
        return sizes(heard)[0]

    async def run(made):
        assert [await first_size(made, each) for each in turns] == [1] * len(turns)
        clock.monotonic = lambda: 100 + later
        return await first_size(made, [])

    assert asyncio.run(run(stage())) == first


async def playing(slack):
    """A request whose first chunk, of four frames, has left."""
    running = Call(stage(first_chunk_frames=4), *framed(speech(4)))
    running.task.meter.urgency.runs_out_at = time.monotonic() + slack
    return running, await anext(running)


@pytest.mark.parametrize("slack", [0, 0.3])
def test_frames_leave_early_for_a_listener_who_is_running_out(slack):
    async def run():
        running, first = await playing(slack)
        heard = [first]
        for start, end in [(4, 7), (7, 8)]:  # The talker stalls after each.
            running.send(*framed(speech(8)[start:end]))
            heard.append(await anext(running))
        return heard

    heard = asyncio.run(run())
    assert (sizes(heard), sound(heard)) == ([4, 3, 1], wanted(speech(8)))


@pytest.mark.parametrize(("slack", "timers"), [(1000.25, [500]), (math.inf, [])])
def test_frames_gather_under_one_timer_while_the_listener_has_enough(slack, timers, monkeypatch):
    delays, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda delay: delays.append(delay) or timeout(delay))

    async def run():
        running, _ = await playing(slack)
        for chunk in framed(speech(8)):
            running.send(chunk)
            await settle()
        return await anext(running)

    assert sizes([asyncio.run(run())]) == [8]
    assert delays == pytest.approx(timers, rel=0.2)


@pytest.mark.parametrize("loops", range(4))
def test_an_interruption_is_not_taken_for_the_timer(one_slot, loops):
    async def run():
        running, _ = await playing(0)
        running.send(*framed(speech(1, 1)))
        for _ in range(loops):  # Before the timer, as it fires, and after it.
            await asyncio.sleep(0)
        running.task.interrupt(0, "")
        running.send(END, *framed(speech(6)), END)
        assert (await running.turn())[-1].finish_reason == "interrupted"
        return await running.turn()

    assert sound(asyncio.run(run())) == wanted(speech(6))


@pytest.mark.parametrize("decode", [with_state, with_context])
@pytest.mark.parametrize(
    ("steps", "closes", "expected"),
    [
        ("ABCd", True, [("AB", 2), ("Cd", 1), ("", 0)]),
        ("aBCD", True, [("aBC", 2), ("D", 1), ("", 0)]),
        ("ABc", True, [("AB", 2), ("c", 0)]),
        ("ABc", False, [("AB", 2), ("c", 0)]),
        ("a", True, [("a", 0)]),
    ],
)
def test_text_leaves_with_its_frames_and_none_is_lost(decode, steps, closes, expected):
    """A capital comes with a frame."""
    chunks = [Chunk(s, [1], data={"codes": speech(1)} if s.isupper() else {}) for s in steps]
    chunks[-1].finish_reason, chunks[-1].segment_end = "stop", closes
    heard = asyncio.run(call(stage(decode, first_chunk_frames=2), chunks))
    assert [(chunk.text, sum(sizes([chunk]))) for chunk in heard] == expected
    assert text_of(heard) == steps and heard[-1].segment_end == closes
    assert heard[-1].finish_reason == ("stop" if closes else "")


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.zeros((1, 3), int), r"shape \[frames, 2\]"),
        (np.zeros(2, int), r"shape \[frames, 2\]"),
        (np.zeros((1, 2)), "must be integers"),
        (torch.zeros(1, 2).bfloat16(), "must be integers"),
        ([[1, 2]], "must be integers"),
        (np.array([[0, 100]], np.uint8), "from 0 to 99"),
        (np.array([[-1, 0]], np.int32), "from 0 to 99"),
    ],
)
def test_bad_codes_are_refused_as_they_arrive(tensors, codes, message):
    async def run():
        made = stage(tensors=tensors, first_chunk_frames=4)
        await anext(Call(made, Chunk(data={"codes": speech(0)}), Chunk(data={"codes": codes})))

    with pytest.raises(MeshError, match=message) as raised:
        asyncio.run(run())
    assert raised.value.code.name == "INVALID_ARGUMENT"
