"""What an edge can do: transforms, `only` and `stream: false`."""

import ml_dtypes
import numpy as np
import pytest

from meshes import Talk, eventually, failure, mesh_fixture, metric
from stagemesh import Chunk

running, mesh = mesh_fixture(
    {
        "first": {"output": "text"},
        "shaped": {"output": "text"},
        "held": {"output": "text"},
        "torchy": {"uses": "stages:wants_torch", "output": "data"},
    },
    [
        {"from": "input", "to": "first", "only": ["text", "token_ids"]},
        {"from": "input", "to": "torchy", "only": ["embeds"], "receive": "stages:relay"},
        {
            "from": "first",
            "to": "shaped",
            "send": {"uses": "stages:prefix", "args": {"with": "sent "}},
            "only": ["text"],
            "receive": "stages:shout",
        },
        {"from": "first", "to": "held", "stream": False},
    ],
)


def test_send_then_only_then_receive(mesh):
    chunks = {chunk.source: chunk for chunk in mesh.generate("x")}
    assert {name: chunk.text for name, chunk in chunks.items()} == {
        "first": "x",
        "shaped": "SENT X",
        "held": "x",
    }
    # Two bytes of framing each for the text and the source, and none for token ids.
    size = metric(mesh, "stagemesh_edge_bytes_total", stage="first", to="shaped")
    assert size == 2 + len("sent x") + 2 + len("first")


@pytest.mark.parametrize("rows", [64, 1024])
def test_only_splits_one_input_among_stages(mesh, rows):
    embeds = np.ones((rows, 1024), ml_dtypes.bfloat16)
    stream = mesh.generate(Chunk(text="x", embeds=embeds), outputs=["first", "torchy"])
    chunks = {chunk.source: chunk for chunk in stream}
    assert chunks["first"] == Chunk(text="x", source="first")
    assert chunks["torchy"].text == "Tensor torch.bfloat16"
    assert chunks["torchy"].embeds.tobytes() == (-embeds).tobytes()


def test_a_client_can_narrow_its_input(mesh):
    chunk = Chunk(text="x", embeds=np.ones(1), to=["torchy"])
    assert [chunk.source for chunk in mesh.generate(chunk)] == ["torchy"]


def test_input_that_no_edge_takes_is_refused(mesh):
    assert "takes no image" in failure(mesh.generate(Chunk(image=b"png"))).message


def test_an_unstreamed_edge_waits_for_its_producer_to_finish(mesh):
    talk = Talk()
    stream = mesh.generate(talk, outputs=["first", "held"])
    for _ in range(30):  # Three times the window, so the edge must buffer and not pause.
        talk.say("x" * 100_000)
        assert next(stream).source == "first"
    talk.end()
    assert [chunk.source for chunk in stream] == ["held"] * 30


def test_an_early_finish_passes_through_transforms(mesh):
    params = {"first": {"do": "count"}, "shaped": {"do": "first_only"}}
    assert [c.text for c in mesh.generate("go", outputs=["shaped"], params=params)] == ["SENT "]
    eventually(lambda: not metric(mesh, "stagemesh_stage_requests_running"))
