"""A message that is parsed in pieces is the one that protobuf makes of the same bytes."""

import random
from itertools import pairwise

import pytest
from google.protobuf.message import DecodeError

from stagemesh import Chunk, MeshError
from stagemesh.v1 import chunk_pb2 as pb
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.wire import codec, parsing
from stagemesh.wire.values import Encoder

GROUP = b"\xa3\x06" + b"\x3a\x02\xff\xff" * 30 + b"\xa4\x06"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(parsing, "_PIECE_BYTES", 12)
    monkeypatch.setattr(parsing, "LIGHT_BYTES", 0)
    monkeypatch.setattr(parsing, "is_intricate", lambda *_: True)


def field(number, content):
    return bytes([number << 3 | 2]) + pb.Fragment(data=content).SerializeToString()[1:]


def value(python):
    Encoder().value(python, message := pb.Value())
    return message.SerializeToString()


def random_value(rng, depth=0):
    kinds = [
        lambda: None,
        lambda: rng.randint(-9, 300),
        rng.random,
        lambda: "é" * rng.randrange(20),
    ]
    if depth < 4:
        kinds += [
            lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(6))],
            lambda: {rng.choice(["", "a", "b" * 20]): random_value(rng, depth + 1) for _ in "abc"},
        ]
    return rng.choice(kinds)()


def random_request(rng):
    request = GenerateRequest(outputs=["a" * 20, "b"])
    for _ in range(3):
        said = {"role": "user", "content": "hi" * 9, "more": random_value(rng)}
        data = {name: random_value(rng) for name in "xy"}
        request.inputs.append(codec.encode(Chunk(token_ids=range(40), messages=[said], data=data)))
        Encoder().value(random_value(rng), request.params[rng.choice("ab")].fields["p"])
    return request.SerializeToString(deterministic=True)


def in_pieces(kind, data):
    list(parsing.merging(message := kind(), data))
    return message


@pytest.mark.usefixtures("small_pieces")
def test_random_requests_and_two_of_them_joined():
    rng = random.Random(0)
    for _ in range(100):
        for data in (one := random_request(rng), one + GROUP + random_request(rng)):
            assert in_pieces(GenerateRequest, data) == GenerateRequest.FromString(data)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    "entry",
    [
        field(2, value([1] * 20)) + field(1, b"late key"),
        field(2, value([1] * 20)),
        field(1, b"no value, but long"),
        field(1, b"first") + field(2, value([1] * 20)) + field(1, b"second") + field(2, value([2])),
        field(1, b"x") + field(2, value(7)) + field(2, value({"a": [1] * 20})),
        field(2, value([1] * 20)) + field(2, value(7)) + field(2, value([2])),
        field(1, b"unknown field") + field(2, value([1] * 20)) + b"\x18\x01",
    ],
)
def test_entries_as_no_library_writes_them(entry):
    data = field(7, field(1, b"x") + field(2, value([9] * 20))) + field(7, entry)
    assert in_pieces(pb.Chunk, data) == pb.Chunk.FromString(data)


@pytest.mark.usefixtures("small_pieces")
def test_what_protobuf_refuses_is_refused():
    rng, refused = random.Random(1), 0
    for _ in range(500):
        data = bytearray(random_request(rng))
        data[rng.randrange(len(data))] = rng.randrange(256)
        data = bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            GenerateRequest.FromString(data)
        except DecodeError:
            refused += 1
            with pytest.raises(DecodeError):
                in_pieces(GenerateRequest, data)
    assert refused > 200


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    "data",
    [
        b"\xba" + b"\x80" * 5 + b"\x00" + field(7, field(2, value([1] * 20)))[1:],
        b"\x02" + field(7, field(2, value([1] * 20)))[1:],
        field(7, field(1, b"k" * 20) + b"\x12\x80"),
    ],
    ids=["a padded tag", "number 0", "half a size"],
)
def test_a_large_field_that_protobuf_refuses(data):
    for parse in (pb.Chunk.FromString, lambda data: in_pieces(pb.Chunk, data)):
        with pytest.raises(DecodeError):
            parse(data)


def test_pieces_do_not_add_up_to_a_greater_depth():
    nested = value([1] * 20_000)
    for _ in range(2000):
        nested = field(2, field(1, nested))
    with pytest.raises(MeshError, match="too deeply nested"):
        codec.load(field(7, field(2, nested)), politely=True)


def test_no_piece_of_a_long_list_is_long():
    data = field(7, field(1, b"x") + field(2, value(list(range(50_000)))))
    message, lengths = pb.Chunk(), [0]
    for _ in parsing.merging(message, data):
        lengths.append(len(message.data["x"].list_value.values) if "x" in message.data else 0)
    assert max(after - before for before, after in pairwise(lengths)) < 5000
    assert codec.load(data, politely=True).data == {"x": list(range(50_000))}
