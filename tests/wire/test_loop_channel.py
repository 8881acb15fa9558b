"""The coordinator's own gRPC client, against gRPC's server."""

import asyncio
import contextlib
import os

import grpc
import pytest

from stagemesh.limits import MIB
from stagemesh.v1.chunk_pb2 import Fragment
from stagemesh.wire import http2, http2_headers
from stagemesh.wire.channels import SERVER_OPTIONS
from stagemesh.wire.loop_channel import LoopChannel

REASON = "100% d\u00e9j\u00e0 vu " * 20


async def echo(requests, context):
    if token := dict(context.invocation_metadata()).get("authorization"):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{len(token)} {REASON}")
    async for request in requests:
        yield request


@contextlib.asynccontextmanager
async def served(port=0):
    methods = {"Link": grpc.stream_stream_rpc_method_handler(echo)}
    handler = grpc.method_handlers_generic_handler("stagemesh.v1.StageService", methods)
    options = dict(SERVER_OPTIONS) | {
        "grpc.absolute_max_metadata_size": MIB,
        "grpc.max_metadata_size": MIB,
    }
    server = grpc.aio.server(handlers=[handler], options=list(options.items()))
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    try:
        with contextlib.closing(LoopChannel(f"127.0.0.1:{port}", "", None)) as channel:
            yield server, port, channel
    finally:
        await server.stop(0)


async def echoed(call, data):
    await call.write(Fragment(data=data))
    return (await call.read()).data


def test_more_than_any_window_goes_both_ways_beside_another_call():
    async def main():
        async with served() as (_, _, channel):
            large, small = (channel.call("Link", Fragment, ()) for _ in range(2))
            for data in (b"", os.urandom(20 * MIB), b"x", os.urandom(5 * MIB)):
                assert await asyncio.gather(echoed(large, data), echoed(small, b"y")) == [
                    data,
                    b"y",
                ]
            await large.write(Fragment(), is_last=True)
            assert [await large.read(), await large.read()] == [Fragment(), grpc.aio.EOF]

    asyncio.run(main())


def test_a_refusal_has_its_code_and_its_words_whatever_the_length_of_a_header():
    async def main():
        async with served() as (_, _, channel):
            for size in (1, 126, 127, 128, 254, 255, 256, 40_000):
                with pytest.raises(grpc.aio.AioRpcError) as caught:
                    await echoed(
                        channel.call("Link", Fragment, (("authorization", "t" * size),)), b""
                    )
                assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
                assert caught.value.details() == f"{size} {REASON}"

    asyncio.run(main())


def test_a_call_outlives_a_goaway_and_the_next_finds_the_new_server():
    async def main():
        async with served() as (server, port, channel):
            old = channel.call("Link", Fragment, ())
            assert await echoed(old, b"1") == b"1"
            stopping = asyncio.create_task(server.stop(30))
            while old._connection.takes_streams:
                await asyncio.sleep(0.01)
            async with served(port):
                assert await echoed(channel.call("Link", Fragment, ()), b"2") == b"2"
                assert await echoed(old, b"3") == b"3"
            old.cancel()
            await stopping

    asyncio.run(main())


def test_what_a_handler_raises_ends_its_call_and_no_other():
    async def main():
        async with served() as (_, _, channel):
            call, other = (channel.call("Link", Fragment, ()) for _ in range(2))
            await call.write(Fragment())
            with pytest.raises(ZeroDivisionError):
                await call.hand_each(lambda message: 1 / len(message))
            assert await echoed(other, b"x") == b"x"

    asyncio.run(main())


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


async def answers_of(reply):
    """From a server that says this, a byte at a time, and then nothing."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"trailers")
            for byte in reply:
                writer.write(bytes([byte]))
                await asyncio.sleep(0.001)
            await reader.read()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with contextlib.closing(LoopChannel(address, "", None)) as channel:
            call, answers = channel.call("Link", Fragment, ()), []
            await call.write(Fragment())
            await call.hand_each(lambda data: answers.append(Fragment.FromString(data)))
            return answers


def test_frames_may_be_padded_split_and_unknown_as_a_proxy_makes_them():
    message = bytes([0, 0, 0, 0, 2]) + Fragment(total_size=7).SerializeToString()
    status = b"\x20\x88" + http2_headers.encode([("grpc-status", "0")])
    reply = [
        frame(4, 0, 0),
        frame(0x42, 0, 0, b"?"),
        frame(0, 0x08, 1, b"\x02" + message[:3] + bytes(2)),
        frame(0, 0, 1, message[3:] + message),
        frame(1, 0x29, 1, b"\x01" + bytes(5) + status[:6] + bytes(1)),
        frame(9, 0x04, 1, status[6:]),
    ]
    assert asyncio.run(answers_of(b"".join(reply))) == [Fragment(total_size=7)] * 2


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak gRPC"),
        (frame(4, 0, 0) + frame(1, 0x05, 1, b"\x00\x05ab"), "cut short"),
        (frame(4, 0, 0) + frame(0, 0, 1, b"<html>502 Bad Gateway"), "a proxy's error page"),
        (frame(4, 0, 0) + frame(3, 0, 1, (7).to_bytes(4)), "reset the stream"),
        (frame(4, 0, 0) + frame(7, 0, 0, bytes(8)), "shutting down"),
        (frame(4, 0, 0), "answered no ping"),
    ],
)
def test_a_server_that_does_not_serve_is_unavailable(reply, why, monkeypatch):
    monkeypatch.setattr(http2, "SILENCE_SECONDS", 0.3 if "ping" in why else 30)
    with pytest.raises(grpc.aio.AioRpcError, match=why) as caught:
        asyncio.run(answers_of(reply))
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


def test_a_status_in_huffmans_code_is_read_as_a_proxy_writes_it():
    # The package hpack encoded these.
    block = bytes.fromhex(
        "2040889acac8b21234da8f820b9f40899acac8b5254207317fdd53f8fe7febff2afc7fafebfbf9ff7f4b2ec002"
        "265a6dc75e7ee7dfffc83feffcffd4376f5fc187163c997367d1a756bd9b776fe1c797e73fdffdffff0ffe7ff9"
        "17ffd1c6490b2cd39ba75a29a8f5f6b109b7bf8f3ebdfffeff9ffefff7"
    )
    printable = bytes(range(32, 127)).decode()
    assert http2_headers.decode(block) == {"grpc-status": "16", "grpc-message": printable}
