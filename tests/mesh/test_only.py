"""Who gets which fields: keys of data in `only`, an output's `only`, and a stage's `internal`."""

import grpc
import numpy as np
import pytest

import stagemesh
from meshes import failure, write_pipeline
from stagemesh import Chunk, Image
from stagemesh.v1 import stage_pb2, stage_pb2_grpc
from stagemesh.wire import codec

STAGES = """
from stagemesh import Chunk

async def make(request):
    yield Chunk(text="a", token_ids=[1], data={"x": 1, "secret": 2, "y": 3})
    yield Chunk(token_ids=[2], data={"secret": 4})
    yield Chunk(data={"secret": 5}, segment_end=True)

make.internal = ["token_ids", "data.secret"]

async def old(request):
    yield Chunk(text="a", token_ids=[1])

old.internal = ("text", "my own business")

async def local(request):
    yield Chunk(text="a", data={"handle": object()})
"""
END = Chunk(segment_end=True)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("only")
    (folder / "makers.py").write_text(STAGES)
    named = {"type": "text", "only": ["text", "data.secret"]}
    stages = {
        "make": {"uses": "makers:make", "output": "text"},
        "named": {"uses": "makers:make", "output": named},
        "old": {"uses": "makers:old", "output": "text"},
        "local": {"uses": "makers:local", "output": {"type": "text", "only": "text"}},
        "after": {"output": "data"},
        "keyed": {"output": "data"},
    }
    edges = [
        *({"from": "input", "to": name, "only": "text"} for name in list(stages)[:4]),
        {"from": "make", "to": "after", "only": ["token_ids", "data.secret"]},
        {"from": "input", "to": "keyed", "only": ["data.x", "data.y", "messages"]},
    ]
    return write_pipeline(folder, stages, edges)


@pytest.fixture(scope="module")
def mesh(pipeline):
    with stagemesh.launch(pipeline) as client:
        yield client


def made_by(source, chunks):
    chunks = [chunk for chunk in chunks if chunk.source == source]
    for chunk in chunks:
        chunk.source = ""
    return chunks


def test_internal_fields_reach_stages_and_not_the_client(mesh):
    stream = mesh.generate("go", outputs=["make", "after"])
    chunks = list(stream)
    assert made_by("make", chunks) == [Chunk(text="a", data={"x": 1, "y": 3}), END]
    assert made_by("after", chunks) == [
        Chunk(token_ids=[1], data={"secret": 2}),
        Chunk(token_ids=[2], data={"secret": 4}),
        Chunk(data={"secret": 5}, segment_end=True),
    ]
    counted = stream.summary.stages[0]
    assert (counted.stage, counted.chunks, counted.output_tokens) == ("make", 3, 2)


NAMED = [
    Chunk(text="a", data={"secret": 2}),
    Chunk(data={"secret": 4}),
    Chunk(data={"secret": 5}, segment_end=True),
]


def test_an_output_gets_what_its_only_names(mesh):
    assert made_by("named", mesh.generate("go", outputs="named")) == NAMED


def test_an_attribute_that_names_no_fields_is_the_stages_own(mesh):
    assert made_by("old", mesh.generate("go", outputs="old")) == [Chunk(text="a", token_ids=[1])]


def test_what_nobody_gets_is_not_encoded(mesh):
    assert made_by("local", mesh.generate("go", outputs="local")) == [Chunk(text="a")]


@pytest.mark.parametrize("size", [1, 2**21])
@pytest.mark.parametrize("keys", ["x", "xz", "zy", "xyz"])
def test_an_input_edge_takes_keys_of_data(mesh, keys, size):
    data = {key: np.full(size, ord(key), np.uint8) for key in keys}
    [chunk] = mesh.generate(Chunk(data=data), outputs="keyed")
    assert chunk.data.keys() == set(keys) - {"z"}
    assert all(np.array_equal(value, data[key]) for key, value in chunk.data.items())


def test_a_key_that_no_edge_takes_is_refused(mesh):
    assert (
        "takes no data.z; it takes data.x" in failure(mesh.generate(Chunk(data={"z": 1}))).message
    )


def test_a_stage_that_passes_messages_on_keeps_their_parts(mesh):
    parts = ["What is ", Image(b"x" * 2**22), "?"]
    [chunk] = mesh.generate(Chunk(messages=[{"role": "user", "content": parts}]), outputs="keyed")
    assert chunk.messages == [{"role": "user", "content": "What is ?", "parts": parts}]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("make", [Chunk(text="a", data={"x": 1, "y": 3}), END]), ("named", NAMED)],
)
def test_a_direct_caller_is_a_client(mesh, name, expected):
    [stage] = [stage for stage in mesh.describe().stages if stage.name == name]
    with grpc.insecure_channel(stage.replicas[0].address) as channel:
        responses = stage_pb2_grpc.StageServiceStub(channel).Call(
            stage_pb2.CallRequest(inputs=[{"text": "go"}])
        )
        chunks = [codec.decode(each) for response in responses for each in response.chunks]
    assert made_by(name, chunks) == expected
