"""Requests, and transformers' answers to them, for the engines' suite."""

from pathlib import Path

import numpy as np
import torch

import tiny
import vllm_kit
from meshes import (
    events,
    eventually,
)
from stagemesh import Chunk

CONTEXT = 2048
# vLLM's attention on a GPU takes no narrow heads.
HEAD = 64 if vllm_kit.ON_GPU else 16
SHAPE = {"max_position_embeddings": CONTEXT, "head_dim": HEAD}
MODEL = tiny.causal_model(**SHAPE)
# Of hidden states. A GPU rounds the angles of far positions otherwise than the reference's CPU.
TOLERANCE = 2e-3 if vllm_kit.ON_GPU else 1e-4
TOKENIZER = tiny.byte_tokenizer()
PROMPT = list(range(10, 50))
BATCH = 3
ENDLESS = {"max_tokens": CONTEXT}


def ask(mesh, stage, inputs, request_id="", **params):
    owner = "probed" if stage == "relay" else stage
    return mesh.client.generate(
        inputs, outputs=[stage], params={owner: params}, request_id=request_id, timeout=120
    )


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def hidden_of(chunks):
    return np.concatenate([c.data["hidden_states"] for c in chunks if "hidden_states" in c.data])


def one_answer(chunks):
    answer = []
    for chunk in chunks:
        answer.append(chunk)
        if chunk.segment_end:
            return answer
    raise AssertionError(f"the answer has no end: {answer}")


def logged(mesh, kind, request_id):
    lines = [event.split(":") for event in events(mesh.log)]
    return [tuple(map(int, line[2:])) for line in lines if line[:2] == [kind, request_id]]


def assert_added_and_removed_once(mesh, request_id):
    eventually(lambda: logged(mesh, "remove", request_id))
    list(ask(mesh, "probed", Chunk(token_ids=[5])))  # time for a second removal, or another step
    kinds = [event.split(":")[0] for event in events(mesh.log) if request_id in event]
    assert (kinds[0], set(kinds[1:-1]) - {"run"}, kinds[-1]) == ("add", set(), "remove")


def greedy(prompt, count=8, **options):
    return tiny.greedy(MODEL, prompt, count, eos_token_id=None, **options)


def chat_prompt(*texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def embed(ids):
    return MODEL.get_input_embeddings()(torch.tensor(ids))


@torch.no_grad()
def hidden_states(ids, layer=-1):
    return MODEL(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer][0].numpy()


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = {int(child) for file in files for child in file.read_text().split()}
    return [each for child in children for each in (child, *descendants(child))]
