"""One suite for both engines, through real meshes. vLLM is the real one, where vllm_kit says."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import torch
from grpc import StatusCode

import stagemesh
import tiny
import vllm_kit
import vllm_on_cpu
from engine_kit import (
    BATCH,
    CONTEXT,
    ENDLESS,
    HEAD,
    MODEL,
    PROMPT,
    SHAPE,
    TOKENIZER,
    TOLERANCE,
    ask,
    assert_added_and_removed_once,
    chat_prompt,
    descendants,
    embed,
    greedy,
    hidden_of,
    hidden_states,
    ids_of,
    logged,
    one_answer,
)
from meshes import (
    Talk,
    events,
    eventually,
    failure,
    free_address,
    is_alive,
    is_ready,
    metric,
    replicas,
    write_pipeline,
)
from paths import ROOT, SUPPORT
from stagemesh import Chunk

# The first test waits for eight processes to import vLLM.
pytestmark = pytest.mark.timeout(900)
RANKS = 1 if vllm_kit.ON_GPU else 2


@pytest.fixture(scope="module", params=vllm_on_cpu.ENGINES)
def mesh(request, tmp_path_factory):
    """`plain` has no hooks; `probed` feeds `relay`; it and `steered` have no supervisor."""
    folder, engine = tmp_path_factory.mktemp("engines"), request.param
    (folder / "plugins.py").symlink_to(SUPPORT / "plugins.py")
    (folder / "steering.py").symlink_to(ROOT / "examples" / "steering.py")
    checkpoint = tiny.causal_checkpoint(folder / "model", **SHAPE)
    log, apart = folder / "log", {"probed": free_address(), "steered": free_address()}

    def chat(args, vllm_args, **keys):
        args = {"dtype": "float32", "max_batch_size": BATCH, "prefill_tokens": 32} | args
        return {
            "uses": "chat",
            "model": checkpoint,
            "engine": engine,
            "devices": vllm_kit.DEVICES if engine == "vllm" else "cpu",
            "args": vllm_kit.ARGS | vllm_args | args if engine == "vllm" else args,
            "params": {"max_tokens": 8, "ignore_eos": True},
            "output": "text",
            **keys,
        }

    stages = {
        "plain": chat({}, {"enable_prefix_caching": True}),
        # Room for one full context, and little more.
        "probed": chat(
            {"hidden_states": True, "kv_cache_mib": (1 + (engine == "vllm")) * HEAD // 16},
            {},
            plugin={"uses": "plugins:Probe", "args": {"log": str(log)}},
            address=apart["probed"],
        ),
        "relay": {"uses": "plugins:relay", "devices": "cpu", "output": "data"},
        "steered": chat(
            {"hidden_states": True, "hidden_layer": 1},
            {"tensor_parallel_size": RANKS},
            plugin={"uses": "steering:Steering", "args": {"layer": 0}},
            address=apart["steered"],
        ),
    }
    path = write_pipeline(folder, stages, ["probed relay"], limits={"max_buffer_mb": 8})
    with ExitStack() as stack:
        stack.enter_context(vllm_kit.environment())
        probed, alone = (stack.enter_context(vllm_kit.apart(path, *each)) for each in apart.items())
        client = stack.enter_context(stagemesh.launch(path))
        eventually(lambda: is_ready(client) or probed.poll() or alone.poll(), seconds=800)
        when_ready = events(log)
        yield SimpleNamespace(
            client=client, engine=engine, log=log, when_ready=when_ready, alone=alone
        )


@pytest.mark.parametrize("stage", ["plain", "probed", "steered"])
def test_every_kind_of_prompt_gives_transformers_tokens(mesh, stage):
    prompt = chat_prompt("Hello, and how are you today?")
    for chunk in (
        Chunk(text="Hello, and how are you today?"),
        Chunk(messages=[{"role": "user", "content": "Hello, and how are you today?"}]),
        Chunk(token_ids=prompt),
        Chunk(embeds=embed(prompt)),
    ):
        answer = list(ask(mesh, stage, chunk))
        assert ids_of(answer) == greedy(prompt)
        assert "".join(c.text for c in answer) == TOKENIZER.decode(greedy(prompt), True)
        assert (answer[-1].finish_reason, answer[-1].data["prompt_tokens"]) == ("length", 47)


def test_a_summary_has_the_cached_tokens_and_the_context(mesh):
    prompt, counts = list(uuid4().hex.encode() * 9), []
    before = metric(mesh.client, "stagemesh_stage_cached_tokens_total", stage="plain")
    for stage in ("plain", "plain", "probed", "probed"):
        stream = ask(mesh, stage, Chunk(token_ids=prompt))
        assert ids_of(stream) == greedy(prompt)
        (summary,) = (each for each in stream.summary.stages if each.stage == stage)
        assert (summary.input_tokens, summary.context_tokens) == (len(prompt), CONTEXT)
        counts.append(summary.cached_tokens)
    assert counts[0] < 8 and 256 <= counts[1] < len(prompt) and counts[2:] == [0, 0]
    after = metric(mesh.client, "stagemesh_stage_cached_tokens_total", stage="plain")
    assert after - before == sum(counts)


def test_more_requests_than_a_batch_get_their_own_tokens(mesh):
    prompts = [PROMPT[n:] * (n + 1) for n in range(8)]
    chunks = [Chunk(embeds=embed(p)) if len(p) % 3 else Chunk(token_ids=p) for p in prompts]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda chunk: ids_of(ask(mesh, "plain", chunk)), chunks)
    assert list(answers) == list(map(greedy, prompts))


def test_an_answer_ends_at_the_end_token_or_the_context(mesh):
    prompt = next([n] for n in range(3, 259) if tiny.EOS in greedy([n], 12))
    answer = list(ask(mesh, "plain", Chunk(token_ids=prompt), ignore_eos=False, max_tokens=20))
    assert (ids_of(answer), answer[-1].finish_reason) == (tiny.greedy(MODEL, prompt, 20), "stop")
    answer = list(ask(mesh, "plain", Chunk(token_ids=[5] * (CONTEXT - 2)), max_tokens=2**40))
    assert (len(ids_of(answer)), answer[-1].finish_reason) == (2, "length")


def test_sampling_parameters_apply(mesh):
    def sampled(chunk=Chunk(token_ids=PROMPT), **params):  # noqa: B008
        return ids_of(ask(mesh, "plain", chunk, max_tokens=24, **params))

    hot = {"temperature": 1.5}
    assert sampled(**hot, seed=-1) == sampled(**hot, seed=-1) != sampled(**hot, seed=2)
    assert sampled(**hot, top_k=1) == sampled(**hot, top_p=0) == greedy(PROMPT, 24)
    assert sampled(repetition_penalty=3) == greedy(PROMPT, 24, repetition_penalty=3.0)
    options = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": None}
    expected = MODEL.generate(inputs_embeds=embed(PROMPT)[None], repetition_penalty=3.0, **options)
    assert sampled(Chunk(embeds=embed(PROMPT)), repetition_penalty=3) == expected[0].tolist()


@pytest.mark.parametrize(
    ("chunk", "reason"),
    [
        (Chunk(token_ids=[5] * 2048), "2048 tokens, but the context holds 2048"),
        (Chunk(text="x" * 3000), "3018 tokens, but the context holds 2048"),
        (Chunk(embeds=torch.zeros(2049, 64)), "2049 tokens, but the context holds 2048"),
        (Chunk(token_ids=[259]), "outside the vocabulary of 259"),
        (Chunk(embeds=torch.zeros(2, 63)), "63 wide, but the model's are 64"),
        (Chunk(embeds=torch.zeros(2, 64, dtype=torch.int64)), "must be floats"),
        (Chunk(embeds=torch.zeros(0, 64)), "must be floats of shape"),
        (Chunk(embeds=torch.full((2, 64), torch.nan)), "must be finite"),
    ],
)
def test_a_bad_prompt_is_invalid(mesh, chunk, reason):
    error = failure(ask(mesh, "plain", chunk))
    assert error.code is StatusCode.INVALID_ARGUMENT
    assert reason in error.message


def test_hidden_states_reach_the_next_stage(mesh):
    answer = list(ask(mesh, "relay", Chunk(token_ids=PROMPT)))
    expected = hidden_states(PROMPT + greedy(PROMPT)[:-1])
    np.testing.assert_allclose(hidden_of(answer), expected, atol=TOLERANCE, rtol=0)
    assert [chunk.data["hidden_start"] for chunk in answer] == [0, 32, *range(40, 47)]


@pytest.mark.parametrize("stage", ["plain", "probed"])
def test_segments_are_appended_to_the_running_request(mesh, stage):
    talk, name, sequence, everything = Talk(), uuid4().hex, [], []
    stream = iter(ask(mesh, stage, talk, name))
    for segment in (PROMPT, [7], [8, 9, 10]):
        talk.say(Chunk(token_ids=segment, segment_end=True))
        answer = one_answer(stream)
        sequence += segment
        assert ids_of(answer) == greedy(sequence)
        assert answer[-1].data["prompt_tokens"] == len(sequence)
        sequence += ids_of(answer)
        everything += answer
    talk.end()
    assert list(stream) == []
    if stage == "probed":
        # Each position ran once, so the KV cache was kept.
        ran = [at for bounds in logged(mesh, "run", name) for at in range(*bounds)]
        assert ran == list(range(len(sequence) - 1))
        np.testing.assert_allclose(
            hidden_of(everything), hidden_states(sequence[:-1]), atol=TOLERANCE
        )
        assert_added_and_removed_once(mesh, name)


def test_a_turn_that_rewrites_the_history_is_still_one_request(mesh):
    name = uuid4().hex
    turns = [
        Chunk(text="one", segment_end=True),
        Chunk(text="two", segment_end=True),
        Chunk(messages=[{"role": "user", "content": "only"}]),
    ]
    stream = iter(ask(mesh, "probed", turns, name))
    first, second, third = one_answer(stream), one_answer(stream), one_answer(stream)
    said = "".join(chunk.text for chunk in first)
    assert ids_of(second) == greedy(chat_prompt("one", said, "two"))
    assert ids_of(third) == greedy(chat_prompt("only"))
    shared = len("?user\non")
    expected = hidden_states(chat_prompt("only") + ids_of(third)[:-1])[shared:]
    assert third[0].data["hidden_start"] == shared
    np.testing.assert_allclose(hidden_of(third), expected, atol=TOLERANCE)
    assert_added_and_removed_once(mesh, name)


def test_embeds_in_a_later_turn_are_appended(mesh):
    turns = [Chunk(embeds=embed(PROMPT), segment_end=True), Chunk(embeds=embed([7, 8]))]
    stream = iter(ask(mesh, "plain", turns))
    assert ids_of(one_answer(stream)) == greedy(PROMPT)
    assert ids_of(stream) == greedy([*PROMPT, *greedy(PROMPT), 7, 8])


def test_a_plugin_changes_the_logits_by_a_parameter_of_its_own(mesh):
    streams = [ask(mesh, "probed", Chunk(token_ids=PROMPT), say=say) for say in (9, None, 11)]
    assert [ids_of(stream) for stream in streams] == [[9] * 8, greedy(PROMPT), [11] * 8]
    assert "'say' must be int" in failure(ask(mesh, "probed", Chunk(text="a"), say="x")).message


@pytest.mark.parametrize(("count", "prompt"), [(BATCH + 1, PROMPT), (BATCH, PROMPT * 36)])
def test_idle_conversations_keep_nobody_from_the_batch_or_the_cache(mesh, count, prompt):
    talks = [Talk() for _ in range(count)]
    streams = [iter(ask(mesh, "probed", talk)) for talk in talks]
    first = greedy(prompt)
    for talk, stream in zip(talks, streams, strict=True):
        talk.say(Chunk(token_ids=prompt, segment_end=True))
        assert ids_of(one_answer(stream)) == first
    second = greedy([*prompt, *first, 7])
    for talk, stream in zip(talks, streams, strict=True):
        talk.say(Chunk(token_ids=[7]))
        talk.end()
        answer = list(stream)
        assert ids_of(answer) == second
        # What had to be computed again is not sent again.
        assert (answer[0].data["hidden_start"], len(hidden_of(answer))) == (len(prompt) + 7, 9)


def test_a_preempted_request_gives_each_hidden_state_once(mesh):
    length = {"torch": 600, "vllm": 1250}[mesh.engine]  # three prompts fit, but not their answers
    prompt, names = (PROMPT * 40)[:length], [uuid4().hex for _ in range(BATCH)]
    streams = [ask(mesh, "probed", Chunk(token_ids=prompt), n, max_tokens=300) for n in names]
    with ThreadPoolExecutor(BATCH) as pool:
        answers = list(pool.map(list, streams))
    assert any([start for start, _ in logged(mesh, "run", name)].count(0) > 1 for name in names)
    for answer in answers:
        expected = hidden_states(prompt + ids_of(answer)[:-1])
        np.testing.assert_allclose(hidden_of(answer), expected, atol=TOLERANCE)


def test_a_request_that_waits_for_the_cache_counts_as_waiting(mesh):
    if mesh.engine == "torch":
        pytest.skip("the torch engine's own tests have this")
    worker, name = replicas(mesh.client, "probed")[0].http_address, uuid4().hex

    def waiting():
        return metric(mesh.client, "stagemesh_worker_requests_waiting", worker)

    # The batch has room for all three, and the cache for two.
    chunk = Chunk(token_ids=PROMPT * 36)
    streams = [ask(mesh, "probed", chunk, max_tokens=500) for _ in range(BATCH - 1)]
    for stream in streams:
        next(each for each in stream if each.token_ids)
    assert waiting() == 0
    last = ask(mesh, "probed", chunk, name, max_tokens=1)
    eventually(lambda: waiting() == 1)
    assert not logged(mesh, "run", name)
    for stream in streams:
        stream.cancel()
    assert (ids_of(last), waiting()) == (greedy(chunk.token_ids, 1), 0)
    assert last.summary.stages[0].queue_seconds > 0


def test_a_long_prompts_outputs_may_exceed_the_limit_if_they_are_read(mesh):
    # Paced, since vLLM cannot pause for a reader that a busy machine holds up.
    chunk = Chunk(token_ids=PROMPT * 40, data={"tag": np.zeros(2**18, np.uint8), "pause": 0.04})
    answer = list(ask(mesh, "probed", chunk, max_tokens=1))
    assert ids_of(answer) == greedy(chunk.token_ids, 1)
    assert sum(each.data["tag"].nbytes for each in answer) > 12 * 2**20


def test_unread_output_beyond_the_pipelines_limit_ends_a_request_on_vllm(mesh):
    if mesh.engine == "torch":
        pytest.skip("the torch engine pauses for its reader")
    name, chunk = uuid4().hex, Chunk(token_ids=[5], data={"tag": np.zeros(2**20, np.uint8)})
    stream = ask(mesh, "probed", chunk, name, max_tokens=200)
    eventually(lambda: len(logged(mesh, "run", name)) == 200 or logged(mesh, "remove", name))
    error = failure(stream)
    assert error.code is StatusCode.RESOURCE_EXHAUSTED and "over 8 MiB" in error.message


def test_dummy_run_comes_before_ready(mesh):
    assert mesh.when_ready == ["dummy:32"]


def test_data_reaches_the_plugin_and_its_outputs_the_next_stage(mesh):
    tag = {"big": 2**62, "codes": np.arange(3, dtype=np.int16)}
    answer = list(ask(mesh, "relay", [Chunk(data={"tag": tag}), Chunk(token_ids=[5, 6])]))
    assert [chunk.data["last_id"] for chunk in answer] == [None, *greedy([5, 6])[:-1]]
    back = answer[-1].data["tag"]
    assert (back["big"], back["codes"].dtype, back["codes"].tolist()) == (2**62, "int16", [0, 1, 2])


def test_extra_inputs_reach_the_model(mesh):
    shift = torch.linspace(-0.5, 0.5, 64)
    answer = ids_of(ask(mesh, "probed", Chunk(token_ids=PROMPT, data={"shift": shift})))
    with MODEL.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows + shift):
        assert answer == greedy(PROMPT)
    assert answer != greedy(PROMPT)


def test_tokens_come_from_what_postprocess_returns(mesh):
    answer = list(ask(mesh, "relay", Chunk(token_ids=PROMPT, data={"scale": -1})))
    with MODEL.model.norm.register_forward_hook(lambda _, __, rows: -rows):
        assert ids_of(answer) == greedy(PROMPT)
    expected = -hidden_states(PROMPT + ids_of(answer)[:-1])
    np.testing.assert_allclose(hidden_of(answer), expected, atol=TOLERANCE)


def test_cancelling_stops_the_engine_and_removes_once(mesh):
    name = uuid4().hex
    stream = ask(mesh, "probed", Chunk(token_ids=[5]), name, **ENDLESS)
    next(iter(stream))
    stream.cancel()
    assert_added_and_removed_once(mesh, name)
    assert len(logged(mesh, "run", name)) < CONTEXT - 1
    # Cancelled at any moment, requests leave the whole batch free.
    for _ in range(3 * BATCH):
        ask(mesh, "probed", Chunk(token_ids=[5]), **ENDLESS).cancel()
    streams = [ask(mesh, "probed", Chunk(token_ids=[5]), **ENDLESS) for _ in range(BATCH)]
    assert any(chunk.data["batch_size"] == BATCH for chunk in streams[0])
    for stream in streams:
        stream.cancel()


@pytest.mark.parametrize(
    "hook", ["on_add_request", "prepare_extra_inputs", "postprocess", "process_logits"]
)
def test_a_hook_that_raises_fails_its_own_request_alone(mesh, hook):
    name, shift = uuid4().hex, torch.linspace(-0.5, 0.5, 64)
    chunk = Chunk(token_ids=PROMPT, data={"shift": shift})
    other = iter(ask(mesh, "probed", chunk, max_tokens=200))
    first = next(other)
    error = failure(ask(mesh, "probed", Chunk(token_ids=[5], data={"fail": hook}), name))
    assert (error.code, error.stage) == (StatusCode.INTERNAL, "probed")
    assert error.message == f"RuntimeError: asked to fail in {hook}"
    answer = [first, *other]
    with MODEL.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows + shift):
        expected = hidden_states(PROMPT + ids_of(answer)[:-1])
    np.testing.assert_allclose(hidden_of(answer), expected, atol=TOLERANCE)
    if hook == "on_add_request":
        assert not logged(mesh, "remove", name)
    else:
        assert_added_and_removed_once(mesh, name)


def test_the_example_steers_and_a_chosen_layer_is_emitted(mesh):
    vector = torch.linspace(-8, 8, 64)
    steered = ask(mesh, "steered", Chunk(token_ids=PROMPT, data={"steer": vector}))
    untouched = list(ask(mesh, "steered", Chunk(token_ids=PROMPT)))
    with MODEL.model.layers[0].register_forward_hook(lambda _, __, rows: rows + vector):
        expected = greedy(PROMPT)
    assert ids_of(steered) == expected != ids_of(untouched) == greedy(PROMPT)
    layer = hidden_states(PROMPT + greedy(PROMPT)[:-1], layer=1)
    np.testing.assert_allclose(hidden_of(untouched), layer, atol=TOLERANCE)
    error = failure(ask(mesh, "steered", Chunk(text="hi", data={"steer": vector[1:]})))
    assert (error.code, error.message) == (
        StatusCode.INVALID_ARGUMENT,
        "`steer` must be a tensor of [64]",
    )


def test_a_worker_reports_its_batch_sizes(mesh):
    list(ask(mesh, "plain", Chunk(token_ids=[5])))
    worker = replicas(mesh.client, "plain")[0].http_address
    assert metric(mesh.client, "stagemesh_engine_batch_size_count", worker, engine=mesh.engine) > 0


@pytest.mark.parametrize("finished", [False, True])
def test_history_keeps_only_what_was_heard(mesh, finished):
    talk, params = Talk(), {"max_tokens": 8 if finished else 200}
    stream = ask(mesh, "plain", talk, **params)
    talk.say(Chunk(text="a", segment_end=True))
    one_answer(stream) if finished else next(stream)
    stream.interrupt(heard="xy")
    talk.say(Chunk(text="b", segment_end=True))
    answer = one_answer(chunk for chunk in stream if chunk.turn == 1)
    talk.end()
    roles = [("user", "a"), ("assistant", "xy"), ("user", "b")]
    messages = [{"role": role, "content": content} for role, content in roles]
    expected = list(ask(mesh, "plain", Chunk(messages=messages), **params))
    assert ids_of(answer) == ids_of(expected)
    assert answer[-1].data["prompt_tokens"] == expected[-1].data["prompt_tokens"]


# These two break the mesh, so they come last.


def test_vllms_processes_die_with_a_worker_that_has_no_supervisor(mesh):
    if mesh.engine == "torch":
        pytest.skip("the torch engine starts no process")
    processes = descendants(mesh.alone.pid)
    assert len(processes) >= 2 * RANKS - 1  # the core, which is the only rank or starts them
    mesh.alone.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_dead_vllm_fails_its_requests_and_its_replica(mesh):
    if mesh.engine == "torch":
        pytest.skip("the torch engine starts no process")
    (worker,) = replicas(mesh.client, "plain")
    talk = Talk()
    stream = iter(ask(mesh, "plain", talk))
    talk.say(Chunk(text="hi", segment_end=True))
    one_answer(stream)
    for pid in descendants(worker.pid):
        os.kill(pid, signal.SIGKILL)
    assert failure(stream).code is StatusCode.UNAVAILABLE
    talk.end()
    eventually(lambda: not is_alive(worker.pid))
    assert "ready" not in [replica.state for replica in replicas(mesh.client, "plain")]
