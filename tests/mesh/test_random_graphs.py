"""Random graphs under random requests, against the same graphs evaluated in this process."""

import asyncio
import itertools
import random
import zlib
from collections import defaultdict

import numpy as np
import pytest

import stagemesh
from meshes import wait_until_idle, write_pipeline
from stagemesh import AsyncClient, Chunk

SIZES = [0, 1, 100, 65_535, 65_536, 262_144, 300_000, 1_500_000]


def random_graph(rng):
    names = "abcde"[: rng.randint(3, 5)]
    pairs = [pair for pair in itertools.combinations(names, 2) if rng.random() < 0.6]
    pairs += [
        ("input", name) for name in names if all(b != name for _, b in pairs) or rng.random() < 0.2
    ]
    rng.shuffle(pairs)
    edges = []
    for source, target in pairs:
        edge = {"from": source, "to": target, "stream": rng.random() < 0.8}
        for end in ("send", "receive")[source == "input" :]:
            if rng.random() < 0.25:
                edge[end] = "stages:relay"
        edges.append(edge)
    outputs = [name for name in names if all(a != name for a, _ in pairs) or rng.random() < 0.3]
    return {name: [a for a, b in pairs if b == name] for name in names}, edges, outputs


def evaluate(sources, name, inputs):
    """What a stage makes: for each path to it, the input's fingerprints in order."""
    if name == "input":
        return {"": inputs}
    return {
        f"{path} {name}": chunks
        for source in sources[name]
        for path, chunks in evaluate(sources, source, inputs).items()
    }


def fingerprint(chunk):
    return chunk.token_ids, type(chunk.data["x"]), zlib.crc32(chunk.data["x"])


async def check_request(client, rng, sources, outputs):
    inputs = []
    for number in range(rng.randint(1, 6)):
        data = rng.randbytes(rng.choice(SIZES))
        value = data if rng.random() < 0.5 else np.frombuffer(data, np.uint8)
        inputs.append(Chunk(token_ids=[number], data={"x": value}))
    params = {
        name: {
            "do": "tag",
            "name": name,
            "how": rng.choice(["merged", "merged", "gather", "one_by_one"]),
            "order": rng.sample(feeders, len(feeders)),
            "pause": rng.choice([0, 0, 0.02]),
        }
        for name, feeders in sources.items()
    }
    wanted = rng.sample(outputs, rng.randint(1, len(outputs)))
    expected = {}
    for name in wanted:
        expected |= evaluate(sources, name, list(map(fingerprint, inputs)))
    stream = client.generate(rng.choice([list, iter])(inputs), outputs=wanted, params=params)
    if cancels := rng.random() < 0.3:
        asyncio.get_running_loop().call_later(rng.random() ** 3, stream.cancel)
    got = defaultdict(list)
    async for chunk in stream:
        assert chunk.text.endswith(chunk.source)
        got[chunk.text].append(fingerprint(chunk))
    if cancels and stream.summary is None:
        assert all(chunks == expected[path][: len(chunks)] for path, chunks in got.items())
    else:
        assert got == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_gives_what_one_process_does(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEMESH_SAME_HOST", str(seed % 2))
    sources, edges, outputs = random_graph(random.Random(seed))
    stages = {name: {"output": "data"} if name in outputs else {} for name in sources}

    async def drive(address):
        async with AsyncClient(address) as client:
            rngs = [random.Random(f"{seed} {number}") for number in range(40)]
            await asyncio.gather(*(check_request(client, rng, sources, outputs) for rng in rngs))

    with stagemesh.launch(write_pipeline(tmp_path, stages, edges)) as mesh:
        asyncio.run(drive(mesh.address))
        wait_until_idle(mesh)
