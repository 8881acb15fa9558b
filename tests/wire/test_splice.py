"""Protobuf is the reference: splicing must write what it reads, and read what it writes."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh import Chunk, MeshError
from stagemesh.limits import MIB
from stagemesh.v1 import chunk_pb2 as pb
from stagemesh.wire import codec, splice, tensors

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
NUMBERS = np.random.default_rng(0).random(MIB // 4)
LARGE = NUMBERS[: MIB // 8]

# Around the sizes at which a tensor is detached, and at which a length takes another byte.
arrays = st.sampled_from([0, 15, 16, 2047, 8191, 8192, 9000, len(NUMBERS)]).map(
    lambda length: NUMBERS[:length][::-1]
)
values = st.recursive(
    arrays | st.none() | st.floats(allow_nan=False) | st.integers(-9, 2**40) | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


def joined(chunk):
    detached = []
    return codec.inline(codec.encode(chunk, detached).SerializeToString(), detached)


@seeded
@given(values)
def test_tensors_anywhere_in_a_chunk(value):
    message = {"role": "user", "content": "hi", "extra": value}
    chunk = Chunk(text="a", embeds=LARGE, data={"v": value}, messages=[message], segment_end=True)
    expected = codec.encode(chunk)
    assert pb.Chunk.FromString(bytes(joined(chunk))) == expected
    payload = expected.SerializeToString()
    assert codec.encode(codec.load(payload)) == expected


def test_a_chunk_of_few_fields_is_spliced_and_one_of_many_is_left_to_protobuf():
    for count, spliced in ((10, True), (10_000, False)):
        chunk, detached = Chunk(data={"v": [0.5] * count + [LARGE]}), []
        outline = codec.encode(chunk, detached).SerializeToString()
        assert (splice.join(outline, detached) is not None) == spliced
        assert bool(splice.split(joined(chunk))[1]) == spliced
        assert codec.encode(codec.load(joined(chunk))) == codec.encode(chunk)


def test_a_loaded_tensor_is_aligned_and_writable():
    for padding in range(8):
        array = codec.load(bytes(joined(Chunk(text="x" * padding, embeds=LARGE)))).embeds
        assert array.flags.aligned and array.flags.writeable


def test_split_tensors_are_numbered_after_those_in_shared_memory():
    detached = []
    message = codec.encode(Chunk(data={"shared": NUMBERS}), detached)
    message.MergeFrom(codec.encode(Chunk(embeds=LARGE)))
    chunk = codec.load(message.SerializeToString(), [tensors.to_bytes(NUMBERS)])
    assert np.array_equal(chunk.embeds, LARGE) and np.array_equal(chunk.data["shared"], NUMBERS)


def test_a_tensor_is_copied_once_each_way():
    chunk = Chunk(data={"a": [np.ones(16 * MIB, np.uint8)]})
    payload = joined(chunk)
    for work in (lambda: joined(chunk), lambda: codec.load(payload)):
        tracemalloc.start()
        try:
            work()
            assert 16 * MIB < tracemalloc.get_traced_memory()[1] < 17 * MIB
        finally:
            tracemalloc.stop()
    assert len(splice.split(payload)[0]) < 100


def outcome(read, payload):
    try:
        return codec.encode(read(payload))
    except MeshError as error:
        return error.code.name


VALID = bytes(joined(Chunk(text="a", data={"a": [1.5, LARGE, {"b": 1}]}, segment_end=True)))


@settings(seeded, max_examples=400)
@given(st.lists(st.tuples(st.integers(-24, 56), st.integers(0, 255)), max_size=2), st.booleans())
def test_damaged_bytes_fare_as_they_do_in_protobuf(changes, truncate):
    payload = bytearray(VALID[:-1] if truncate else VALID)
    for index, byte in changes:
        payload[index] = byte
    payload = bytes(payload)
    whole = outcome(lambda data: codec.decode(codec.parse(data)), payload)
    assert outcome(codec.load, payload) == whole


@pytest.mark.parametrize("padding", range(1, 10))
def test_a_padded_header_fares_as_it_does_in_protobuf(padding):
    payload = bytes(joined(Chunk(embeds=LARGE)))
    payload = bytes([payload[0] | 0x80, *[0x80] * (padding - 1), 0]) + payload[1:]
    whole = outcome(lambda data: codec.decode(codec.parse(data)), payload)
    assert outcome(codec.load, payload) == whole


def test_data_that_a_later_field_replaces_is_not_used():
    later = pb.Chunk(embeds=pb.Tensor(data=b"x")).SerializeToString()
    with pytest.raises(MeshError, match="INVALID_ARGUMENT"):
        codec.load(bytes(joined(Chunk(embeds=LARGE))) + later)


def test_endless_nesting_is_an_invalid_argument():
    value = pb.Value(bytes_value=bytes(8 * MIB)).SerializeToString()
    for number in [1, 2] * 600 + [2, 7]:  # Lists in values, then an entry of Chunk.data.
        value = splice._header(number, len(value)) + value
    with pytest.raises(MeshError, match=r"INVALID_ARGUMENT.*not a Chunk"):
        codec.load(value)


def test_a_client_cannot_name_another_tensors_bytes():
    message = codec.encode(Chunk(embeds=LARGE))
    alias = pb.Tensor(dtype=pb.D_TYPE_FLOAT64, shape=LARGE.shape, attachment=1)
    message.data["alias"].tensor_value.CopyFrom(alias)
    rest, attached = splice.split(message.SerializeToString())
    with pytest.raises(MeshError, match=r"INVALID_ARGUMENT.*attachment"):
        codec.check(codec.parse(rest), attached)
