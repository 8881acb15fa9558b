"""What is read and written without protobuf is what protobuf makes of it."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.stage_pb2 import EncodedResponse, Frame, LinkResponse
from stagemesh.wire import tokens

SIGNATURE = tokens.signature("think")
PAYLOADS = st.sampled_from([0, 1, 115, 116, 117, 127, 128, 16_384]).flatmap(
    lambda size: st.binary(min_size=1, max_size=3).map(lambda seed: (seed * size)[:size])
)
FRAMES = st.builds(
    Frame,
    key=st.integers(0, 2**64 - 1),
    chunks=st.lists(PAYLOADS, max_size=2),
    end=st.booleans(),
)


@given(st.lists(FRAMES, max_size=4), st.integers(0, 2), st.booleans())
def test_every_frame_comes_once_and_in_order(frames, receipts, takes):
    message, got, offered = LinkResponse(frames=frames, receipts=receipts), [], []

    def take_chunk(key, chunk):
        offered.append(Frame(key=key, chunks=[chunk]))
        got.extend(offered[-1:] * takes)
        return takes

    rest = tokens.read_frames(message.SerializeToString(), take_chunk, got.append)
    assert (got, LinkResponse.FromString(rest)) == (frames, LinkResponse(receipts=receipts))
    assert offered == [
        each for each in frames if each.key and len(each.chunks) == 1 and not each.end
    ]


def test_a_message_that_is_cut_short_is_left_for_protobuf_to_refuse():
    whole = LinkResponse(frames=[Frame(key=1, chunks=[bytes(200)])]).SerializeToString()
    for size in range(1, len(whole)):
        with pytest.raises(DecodeError):
            LinkResponse.FromString(tokens.read_frames(whole[:size], pytest.fail, pytest.fail))


@given(st.text(max_size=31), st.lists(st.integers(-1, 2**40), max_size=12))
def test_a_token_gives_its_text(text, ids):
    chunk = Chunk(text=text, token_ids=ids, source="think").SerializeToString()
    assert tokens.only_text(chunk, SIGNATURE) == text


@pytest.mark.parametrize(
    "fields",
    [
        {"source": "other"},
        {"source": "", "text": "a" + SIGNATURE.decode()},
        {"source": "", "token_ids": list(SIGNATURE)},
        {"source": "", "finish_reason": SIGNATURE.decode()},
        {"text": "x" * 128},
        {"text": "", "token_ids": [1]},
        {"finish_reason": "stop"},
        {"segment_end": True},
        {"audio": {}},
        {"data": {"reasoning": {}}, "token_ids": [1]},
    ],
)
def test_a_chunk_that_says_more_gives_none(fields):
    chunk = Chunk(**{"text": "a", "source": "think"} | fields).SerializeToString()
    assert tokens.only_text(chunk, SIGNATURE) == ""


@given(PAYLOADS)
def test_a_response_holds_its_chunk(chunk):
    assert tokens.response_with(chunk) == EncodedResponse(chunks=[chunk]).SerializeToString()
