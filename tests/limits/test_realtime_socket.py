"""What a WebSocket and its session may make the coordinator hold, and how they end."""

import base64
import contextlib
import json
import os

import pytest
from websockets.sync.client import connect

from cable import Cable
from meshes import eventually, metric
from raw_http import MIB, Socket, event, frame, held, server_fixtures

pytestmark = pytest.mark.slow
running, server = server_fixtures(heartbeat=4, max_held_mb=64)

CLEAR = json.dumps({"type": "input_audio_buffer.clear"}).encode()
MANUAL = event("session.update", session={"audio": {"input": {"turn_detection": None}}})
RETRIEVE = event("conversation.item.retrieve", item_id="a")


def item(text, **more):
    return event("conversation.item.create", item={"role": "user", "content": text, **more})


def sessions(server):
    return metric(None, "stagemesh_live_sessions", server.address)


def test_half_a_message_counts_and_has_a_deadline(server):
    with Socket(server.address) as one, Socket(server.address, frame(b"{", 0x01)) as eager:
        one.send(frame(bytes(10 * MIB), claimed=20 * MIB))
        eager.send(frame(bytes(10 * MIB), 0x00))
        eventually(lambda: held(server) >= 20)
        one.send(b" ")
        eager.send(frame(b" ", 0x00))
        for call in (one, eager):
            assert "limits.client_timeout" in call.until("error")["error"]["message"]
            assert call.until("close")["code"] == 1008
        assert held(server) < 1


def test_half_a_message_is_never_acted_on(server):
    def answers():
        return metric(None, "stagemesh_live_answers_total", server.address)

    before, whole = answers(), json.dumps({"type": "response.create"}).encode()
    for half in (frame(whole, 0x01), frame(whole, claimed=len(whole) + 1)):
        with Socket(server.address) as call:
            call.send(half)
    eventually(lambda: not sessions(server))
    assert answers() == before
    with Socket(server.address) as call:
        call.send(frame(whole, 0x01) + frame(b"", 0x80))
        call.until("response.done")
    assert answers() == before + 1


def test_the_history_and_the_microphone_count_and_the_largest_session_is_ended(server):
    sound = event("input_audio_buffer.append", audio=base64.b64encode(bytes(3 * MIB)).decode())
    with Socket(server.address) as small, Socket(server.address) as large:
        small.send(MANUAL + 3 * sound + frame(CLEAR.replace(b"clear", b"other")))
        small.until("error")
        eventually(lambda: 9 <= held(server) < 10)
        for _ in range(30):
            small.send(frame(b"", 0x8A))
            large.send(item("a" * 2 * MIB))
            while (got := large.read())["type"] not in ("conversation.item.done", "error"):
                pass
            if got["type"] == "error":
                break
        assert "limits.max_held_mb" in got["error"]["message"]
        assert large.until("close")["code"] == 1013
        small.send(frame(CLEAR))
        small.until("input_audio_buffer.cleared")
        eventually(lambda: held(server) < 1)


def test_a_socket_that_talks_and_never_reads_is_ended(server):
    def is_cut_off():
        with contextlib.suppress(OSError):
            return call.send(frame(b"", 0x8A))
        return True

    with Socket(server.address) as call:
        call.send(item("a" * 4 * MIB, id="a") + 3 * RETRIEVE)
        eventually(lambda: held(server) >= 20)
        eventually(is_cut_off)
        eventually(lambda: not sessions(server))


def test_a_steady_reader_behind_a_slow_and_deep_link_is_not_dropped(server):
    with (
        contextlib.closing(Cable(server.address, rate=125_000, buffer=4 * MIB)) as cable,
        Socket(cable.address) as call,
    ):
        call.send(item("a" * 20_000, id="a") + 50 * RETRIEVE)
        for _ in range(50):
            call.until("conversation.item.retrieved")
        call.send(frame(CLEAR))
        call.until("input_audio_buffer.cleared")


def test_an_events_json_is_limited_and_the_call_goes_on(server):
    with Socket(server.address) as call:
        call.send(frame(b'{"a": [' + b"[]," * 3_000_000 + b"[]]}") + frame(CLEAR))
        assert "too many values" in call.until("error")["error"]["message"]
        call.until("input_audio_buffer.cleared")


def test_fragments_of_any_size_with_pings_between_them_make_their_message(server):
    text = os.urandom(300_000).hex() + "é"
    message = {"role": "user", "content": text}
    data = json.dumps({"type": "conversation.item.create", "item": message})
    with connect(f"ws://{server.address}/v1/realtime", proxy=None) as link:
        link.send([data[:1], "", data[1:126], data[126:70_001], data[70_001:]])
        assert json.loads([link.recv(), link.recv()][1])["item"]["content"][0]["text"] == text
    with Socket(server.address) as call:
        call.send(frame(CLEAR[:5], 0x01) + frame(b"hi", 0x89) + 2000 * frame(b"", 0x00))
        call.send(frame(CLEAR[5:], 0x80))
        assert call.until("pong")["data"] == b"hi"
        call.until("input_audio_buffer.cleared")


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (frame(CLEAR, 0xC1), 1002),
        (frame(CLEAR, 0x80), 1002),
        (frame(b"{", 0x01) + frame(CLEAR), 1002),
        (frame(b"", 0x09), 1002),
        (frame(b"", 0x89, claimed=126), 1002),
        (frame(b"\xff"), 1007),
        (frame(b"{", 0x01) + frame(b"", 0x80, claimed=64 * MIB - 1), 1009),
        (frame(b"\x03\xe8", 0x88), 1000),
    ],
    ids=["compressed", "no start", "two starts", "half ping", "long ping", "text", "size", "close"],
)
def test_a_frame_that_breaks_the_protocol_closes_the_socket(server, frames, code):
    with Socket(server.address) as call:
        call.send(frames)
        assert call.until("close")["code"] == code
