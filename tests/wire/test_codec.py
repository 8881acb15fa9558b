import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh.limits import MAX_NESTING
from stagemesh.v1 import chunk_pb2 as pb
from stagemesh.wire import codec, tensors
from stagemesh.wire.fragments import FRAGMENT_BYTES, Assembler, Packer

DTYPES = [name.removeprefix("D_TYPE_").lower() for name, code in pb.DType.items() if code]
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def round_trip(chunk, as_torch=False):
    return codec.decode(codec.parse(codec.encode(chunk).SerializeToString()), as_torch=as_torch)


def random_bits(name, shape):
    dtype = getattr(torch, name)
    size = int(np.prod(shape)) * dtype.itemsize
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2 if name == "bool" else 256, (size,), generator=generator)
    return bits.to(torch.uint8).view(dtype).reshape(shape), bits.to(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (1,), (3, 256)])
def test_every_dtype_keeps_its_bits(name, shape):
    tensor, bits = random_bits(name, shape)
    array = round_trip(Chunk(embeds=tensor)).embeds
    assert (array.dtype.name, array.shape, array.tobytes()) == (name, shape, bits)
    assert array.flags.writeable
    back = round_trip(Chunk(embeds=array), as_torch=True).embeds
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    assert back.reshape(-1).view(torch.uint8).numpy().tobytes() == bits


@pytest.mark.parametrize("as_torch", [False, True])
@pytest.mark.parametrize("name", ["bfloat16", "int64", "float8_e4m3fn"])
def test_empty_tensors_keep_their_shape(name, as_torch):
    empty = torch.empty(2, 0, 3, dtype=getattr(torch, name))
    back = round_trip(Chunk(embeds=empty), as_torch).embeds
    assert tuple(back.shape) == (2, 0, 3) and str(back.dtype).endswith(name)


BASE = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (BASE.T, BASE.T),
        (BASE[::-1, ::2], BASE[::-1, ::2]),
        (BASE.astype(">f4"), BASE),
        (BASE.astype(ml_dtypes.bfloat16)[:, 1], BASE[:, 1]),
        (torch.tensor(BASE).T, BASE.T),
        (torch.tensor(BASE)[1:2, 3], BASE[1:2, 3]),
        (torch.tensor(BASE).bfloat16()[1:, ::2], BASE[1:, ::2]),
        (torch.tensor(2.0).expand(2, 2), np.full((2, 2), 2)),
        (torch.tensor(BASE, requires_grad=True) * 1, BASE),
        (torch.tensor([1 + 2j]).conj(), np.array([1 - 2j])),
    ],
)
def test_any_layout_arrives_in_row_major_order(tensor, expected):
    assert round_trip(Chunk(embeds=tensor)).embeds.tolist() == expected.tolist()


def test_a_torch_stage_takes_bf16_without_waiting_for_ml_dtypes():
    code = """
import sys, torch
from stagemesh.v1.chunk_pb2 import Tensor
from stagemesh.wire.tensors import check_size, from_bytes, to_bytes, write_header
write_header(sent := torch.tensor([1.5, -2], dtype=torch.bfloat16), header := Tensor())
check_size(header, 4)
assert from_bytes(header, to_bytes(sent), True).tolist() == [1.5, -2]
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_field():
    chunk = Chunk(
        text="é😀\0",
        token_ids=[0, -(2**63), 2**63 - 1],
        audio=Audio(pcm=b"\1\2\3\4", sample_rate=8000, channels=2),
        image=Image(b"png", "image/png"),
        messages=[{"role": "assistant", "content": "", "tool_calls": [{"n": 1}]}],
        data={"a": [[], [[0, 0.0]], False, "", b"", None, {}], "b": -(2**63)},
        segment_end=True,
        finish_reason="stop",
    )
    assert repr(round_trip(chunk).data) == repr(chunk.data)  # Unlike ==, tells 0 from False.
    assert round_trip(chunk) == chunk


def test_conveniences():
    chunk = round_trip(
        Chunk(token_ids=torch.tensor([1, 2]), audio=b"wav", image=b"png", data={"n": np.int8(3)})
    )
    assert chunk == Chunk(
        token_ids=[1, 2], audio=Audio(file=b"wav"), image=Image(b"png"), data={"n": 3}
    )


def test_audio_samples():
    audio = Audio.from_samples([[0.5, -1.0], [2.0, 0.0]], 16000)
    assert audio.channels == 2
    assert audio.samples().tolist() == [[0.5, -1.0], [32767 / 32768, 0.0]]


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@seeded
@given(values)
def test_any_value_round_trips(value):
    back = round_trip(Chunk(data={"v": value})).data["v"]
    assert back == value and type(back) is type(value)


def nested(depth):
    return {"k": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        (Chunk(data={"n": 2**63}), "int64"),
        (Chunk(token_ids=[2**63]), "token_ids"),
        (Chunk(token_ids=[[1]]), "token_ids"),
        (Chunk(text=5), "text"),
        (Chunk(text="\ud800"), "text"),
        (Chunk(data={1: 1}), "key must be a string"),
        (Chunk(data={"a": {1}}), "type set"),
        (Chunk(data={"a": np.array(["x"])}), "cannot be sent"),
        (Chunk(data={"a": nested(MAX_NESTING + 1)}), "nested deeper"),
        (Chunk(embeds=[[1.0]]), "embeds"),
        (Chunk(audio=np.zeros(3)), "Audio"),
        (Chunk(messages=["hi"]), "role"),
    ],
)
def test_what_cannot_be_sent_is_named(chunk, words):
    with pytest.raises((TypeError, ValueError), match=words):
        codec.encode(chunk)


def test_nesting_up_to_the_limit():
    assert round_trip(Chunk(data={"a": nested(MAX_NESTING)})).data == {"a": nested(MAX_NESTING)}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"shape": [2, 2], "data": bytes(15)}, "needs 16 bytes but has 15"),
        ({"shape": [2**28], "data": bytes(4)}, "needs 1073741824 bytes"),
        ({"shape": [2**32, 2**32]}, "but has 0"),
        ({"shape": [0, 2**62, 2**62]}, "over the limit"),
        ({"shape": [-1, -1], "data": bytes(4)}, "negative"),
        ({"shape": [1] * 33, "data": bytes(4)}, "rank 33"),
        ({"dtype": 99, "data": bytes(4)}, "dtype"),
        ({"shape": [1], "attachment": 1}, "attachment"),
    ],
)
@pytest.mark.parametrize("read", [codec.check, codec.decode])
def test_a_bad_tensor_is_refused_before_any_allocation(fields, words, read):
    message = pb.Chunk()
    tensor = message.data["a"].list_value.values.add().tensor_value
    tensor.CopyFrom(pb.Tensor(**{"dtype": pb.D_TYPE_FLOAT32, **fields}))
    tracemalloc.start()
    try:
        with pytest.raises(MeshError, match=f"INVALID_ARGUMENT.*{words}"):
            read(message)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


VALID = codec.encode(
    Chunk(text="a", embeds=BASE[:1], data={"a": [BASE[0, :1], {"b": 1}]}, audio=b"x")
).SerializeToString()


@seeded
@given(st.lists(st.tuples(st.integers(0, len(VALID) - 1), st.integers(0, 255)), max_size=4))
def test_damaged_bytes_are_a_chunk_or_an_invalid_argument(changes):
    payload = bytearray(VALID)
    for index, byte in changes:
        payload[index] = byte
    try:
        codec.check(message := codec.parse(payload))
    except MeshError as error:
        assert error.code.name == "INVALID_ARGUMENT"
    else:
        assert isinstance(codec.decode(message), Chunk)


def test_detached_tensors_come_back_either_way():
    big = {name: np.full(100_000, ord(name), np.int32) for name in "zay"}
    detached = []
    payload = codec.encode(Chunk(data=big), detached).SerializeToString()
    assert len(payload) < 200
    attached = codec.decode(codec.parse(payload), [tensors.to_bytes(each) for each in detached])
    inlined = codec.load(codec.inline(payload, detached))
    for name, array in big.items():
        assert np.array_equal(attached.data[name], array)
        assert np.array_equal(inlined.data[name], array)


def test_packing_keeps_order_and_bounds_messages():
    sizes = [0, 5, FRAGMENT_BYTES, FRAGMENT_BYTES + 1, 7, 3 * FRAGMENT_BYTES, *[1000] * 2000]
    payloads = [bytes([index % 256]) * size for index, size in enumerate(sizes)]
    packer, assembler, got = Packer(), Assembler(), []
    packer.queue.extend(payloads)
    while packer.queue:
        chunks, fragment = packer.take()
        assert sum(map(len, chunks)) + len(fragment.data if fragment else b"") <= 2 * FRAGMENT_BYTES
        got += chunks
        if fragment and (whole := assembler.add(fragment)):
            got.append(whole)
    assert got == payloads


@pytest.mark.parametrize(
    ("fragments", "words"),
    [
        ([(2**40, b"a")], "the limit"),
        ([(2, b"abc")], "more than"),
        ([(3, b"a"), (4, b"b")], "disagree"),
    ],
)
def test_bad_fragments(fragments, words):
    assembler = Assembler()
    with pytest.raises(MeshError, match=words):
        for total, data in fragments:
            assembler.add(pb.Fragment(total_size=total, data=data))


PICTURE, SOUND = Image(b"png", "image/png"), Audio(pcm=b"\1\0", sample_rate=8000)
PARTS = ["Is ", PICTURE, " like ", SOUND, "?"]


@pytest.mark.parametrize(
    "sent",
    [
        {"content": PARTS},
        {"parts": PARTS},
        {"content": "Is  like ?", "parts": PARTS},
        {
            "content": [
                {"type": "text", "text": "Is "},
                {"type": "image", "image": PICTURE},
                " like ",
                {"type": "audio", "audio": SOUND},
                "?",
            ]
        },
    ],
)
def test_parts_arrive_in_order_beside_their_text(sent):
    got = round_trip(Chunk(messages=[{"role": "user", "name": "Al", **sent}]))
    assert got.messages == [{"role": "user", "name": "Al", "content": "Is  like ?", "parts": PARTS}]
    assert round_trip(got) == got
    assert codec.encode(got).messages[0].content == "Is  like ?"


def test_a_message_without_media_has_no_parts_but_the_senders_own():
    own = {"role": "user", "content": "ab", "parts": ["c", {"d": 1}]}
    listed = {"role": "user", "content": ["a", "b"]}
    plain = {"role": "user", "content": "ab"}
    assert round_trip(Chunk(messages=[own, listed])).messages == [own, plain]
    chunk = pb.Chunk(messages=[{"role": "user", "parts": [{"text": "a"}, {"text": "b"}]}])
    codec.check(chunk)
    assert codec.decode(chunk).messages == [plain]


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        ({"content": "other", "parts": PARTS}, "not the text of its `parts`"),
        ({"content": "", "parts": PARTS}, "not the text of its `parts`"),
        ({"content": [SOUND], "parts": PARTS}, "not the text of its `parts`"),
        ({"content": PARTS, "parts": 3}, "another key named `parts`"),
        ({"content": [b"png"]}, "got b'png'"),
        ({"content": [{"type": "image", "image": SOUND}]}, "a message's part is"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "got {'type': 'image_url'"),
        ({"content": PICTURE}, "a string or a list, got Image"),
    ],
)
def test_parts_that_cannot_be_sent(sent, said):
    with pytest.raises((TypeError, ValueError), match=said):
        codec.encode(Chunk(messages=[{"role": "user", **sent}]))


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ({"content": "a", "parts": [{"text": "b"}]}, "not the text of its `parts`"),
        ({"content": "a", "parts": [{"image": {"data": b"x"}}]}, "not the text of its `parts`"),
        ({"parts": [{}]}, "has no text, image, audio or video"),
        ({"parts": [{"audio": {"pcm": b"00"}}]}, "needs its sample_rate"),
        ({"parts": [{"image": {"data": b"x"}}], "extra": {"parts": {}}}, "another key named"),
    ],
)
def test_parts_from_outside_are_checked(message, said):
    with pytest.raises(MeshError, match=said):
        codec.check(pb.Chunk(messages=[message]))


def test_a_message_whose_media_were_taken_out_keeps_its_text():
    sent = Chunk(messages=[{"role": "user", "parts": ["What is ", "[a cat]?"]}])
    assert codec.decode(codec.encode(sent)).messages[0]["content"] == "What is [a cat]?"
