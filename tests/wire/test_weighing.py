import asyncio
import random

import numpy as np
import pytest

from stagemesh import Chunk, MeshError
from stagemesh.pacing import paced
from stagemesh.v1 import chunk_pb2 as pb
from stagemesh.wire import codec, weighing

PADDING = pb.Chunk(text="x" * 70_000).SerializeToString()


def weight(data):
    return asyncio.run(paced(weighing.weigh(pb.Chunk, data)))


def serialized(**fields):
    return codec.encode(Chunk(**fields)).SerializeToString()


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(weighing, "MAX_FIELDS", 2000)


def test_the_limit_is_exact():
    # The text, the entry, its key, its value and the list take five.
    assert weight(PADDING + serialized(data={"x": [1] * 997 + [None]}))
    with pytest.raises(MeshError, match="fields"):
        weight(PADDING + serialized(data={"x": [1] * 998}))


def test_bytes_that_look_like_fields_are_not_counted():
    lookalike = b"\x0a\x00" * 100_000
    data = serialized(text=lookalike.decode(), embeds=np.frombuffer(lookalike, np.uint8))
    assert weight(data) < 1000
    assert not weighing.is_intricate(pb.Chunk, data)
    assert weighing.is_intricate(pb.Chunk, PADDING + serialized(data={"x": [1] * 500}))


@pytest.mark.parametrize(
    "before",
    [
        b"\xc0\x80\x00\x81\x00",  # A padded tag and number.
        b"\xa3\x06\x3a\x02\xff\xff\xa4\x06",  # An unknown group, with junk under a known number.
        b"\xa1\x06" + bytes(8) + b"\xa5\x06" + bytes(4),  # Unknown fields of fixed sizes.
    ],
)
def test_what_protobuf_steps_over_hides_nothing(before):
    data = PADDING + before + serialized(data={"x": [1] * 2000})
    assert len(pb.Chunk.FromString(data).data["x"].list_value.values) == 2000
    with pytest.raises(MeshError, match="fields"):
        weight(data)


def test_damaged_bytes_are_left_for_protobuf_to_refuse():
    rng, whole = random.Random(0), serialized(data={"x": [[1, "a"], {"b": 2.0}] * 50})
    for _ in range(100):
        data = bytearray(whole[: rng.randrange(1, len(whole))])
        data[rng.randrange(len(data))] = rng.randrange(256)
        assert weight(PADDING + data) > 0


def test_a_chunk_of_many_values_loads_the_same_off_the_loop():
    data = serialized(data={"x": list(range(5000))}, messages=[{"role": "user", "content": "a"}])
    assert codec.is_slow_to_load(data)
    assert asyncio.run(codec.load_aside(data)) == codec.load(data)


def test_a_depth_that_protobuf_refuses_is_refused_before_anything_goes_uncounted():
    """Each level would cost far more than its bytes, outside the budget."""
    endless = b"\xff\xff\xff\x7f"
    value_in_list = b"\x12" + endless + b"\x0a" + endless
    data = PADDING + b"\x3a" + endless + b"\x12" + endless + value_in_list * 5000
    with pytest.raises(MeshError, match="too deeply nested"):
        weight(data)
