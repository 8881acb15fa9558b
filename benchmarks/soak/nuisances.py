"""Clients that stall, hoard, flood or crawl.

Each takes a `front` with `grpc` and `http` addresses, misbehaves once, and returns when the server
has dealt with it. It raises AssertionError if it was given what it should not have been.
"""

import asyncio
import contextlib
import functools
import gzip
import json
import socket

import grpc
from benchmarks.soak.stages import expected, script
from grpc import StatusCode

from stagemesh import Chunk
from stagemesh.v1.chunk_pb2 import Fragment
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest, GenerateResponse
from stagemesh.wire import codec
from stagemesh.wire.channels import split_address

MIB = 1 << 20
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
_ESTABLISHED = 1


def _messages(**keys):
    return [{"role": "system", "content": script("n", **keys)}, {"role": "user", "content": "Go."}]


def _head(length, *more):
    lines = ["POST /v1/chat/completions HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "Content-Type: application/json", *more, "", ""]).encode()


def _chat(**keys):
    body = json.dumps({"model": "soak", "messages": _messages(**keys)}).encode()
    return _head(len(body), "Connection: close") + body


@contextlib.asynccontextmanager
async def _sent(address, *pieces):
    """A connection that has sent these, or as much as the server took, and reads little ahead."""
    loop = asyncio.get_running_loop()
    with socket.socket() as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        with contextlib.suppress(ConnectionError):
            await loop.sock_connect(connection, split_address(address))
            for piece in pieces:
                await loop.sock_sendall(connection, piece)
        yield connection


async def _stall(address, *pieces):
    """Reads until the server hangs up, and returns what it said."""
    said = b""
    async with _sent(address, *pieces) as connection:
        with contextlib.suppress(ConnectionError):
            while data := await asyncio.get_running_loop().sock_recv(connection, 1 << 16):
                said += data
    return said


@contextlib.asynccontextmanager
async def _method(front, name):
    """It takes serialized messages."""
    async with grpc.aio.insecure_channel(front.grpc, _OWN_CONNECTION) as channel:
        path = f"/stagemesh.v1.MeshService/{name}"
        yield channel.stream_stream(path, None, GenerateResponse.FromString)


async def _generate(front, message):
    async with _method(front, "Generate") as method:
        call = method(iter([message]))
        with contextlib.suppress(grpc.RpcError):
            async for _ in call:
                pass
        return await call.code()


@functools.cache
def _opening():
    inputs = [codec.encode(Chunk(messages=_messages(words=1)))]
    return GenerateRequest(inputs=inputs, outputs=["say"]).SerializeToString()


def _field(number, content):
    return bytes([number << 3 | 2]) + Fragment(data=content).SerializeToString()[1:]


@functools.cache
def _with_values(count):
    entry = _field(1, b"x") + _field(2, _field(2, b"\x0a\x02\x30\x01" * count))
    return _field(1, _field(7, entry)) + _opening()


async def stalled_uploads(front):
    """Sixteen bodies of 59 MB that never end."""
    pieces = [_head(60_000_000), *[b" " * 1_000_000] * 59]
    for said in await asyncio.gather(*(_stall(front.http, *pieces) for _ in range(16))):
        assert not said.startswith(b"HTTP/1.1 200"), said


async def unread_answer(front):
    """An HTTP answer of 20 MB that is never read."""
    async with _sent(front.http, _chat(words=18, padding=1_000_000)) as connection:
        while connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _ESTABLISHED:
            await asyncio.sleep(0.2)


async def slow_reader(front):
    """An HTTP answer of 1 MB, read at 1 Mbit/s."""
    said = b""
    async with _sent(front.http, _chat(words=8, padding=100_000)) as connection:
        while data := await asyncio.get_running_loop().sock_recv(connection, 12_500):
            said += data
            await asyncio.sleep(len(data) / 125_000)
    answer = json.loads(said.partition(b"\r\n\r\n")[2])
    if "error" not in answer:
        assert answer["choices"][0]["message"]["content"].split() == expected("n", 8)


async def cancelled_upload(front):
    """Cancels after 50 MiB of a chunk in fragments."""
    fragment = {"total_size": 100 * MIB, "data": bytes(MIB // 4)}
    message = ConverseRequest(fragment=fragment).SerializeToString()
    async with _method(front, "Converse") as method:
        call = method()
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            for _ in range(200):
                await call.write(message)
        call.cancel()


@functools.cache
def _zipped_arrays():
    return gzip.compress(b'{"messages":[' + b"[]," * 5_300_000 + b"[]]}")


async def gzip_of_empty_arrays(front):
    """16 KB that stand for 16 MB of them."""
    body = _zipped_arrays()
    head = _head(len(body), "Content-Encoding: gzip", "Connection: close")
    said = await _stall(front.http, head, body)
    assert not said.startswith(b"HTTP/1.1 200"), said


async def idle_connections(front):
    """1,030 that send nothing, half a head or half a body, to both ports."""
    kinds = [
        (front.grpc, b""),
        (front.http, b""),
        (front.http, b"GET / HT"),
        (front.http, _head(9)),
    ]
    await asyncio.gather(*(_stall(*kinds[number % 4]) for number in range(1030)))


async def too_many_values(front):
    """A chunk of five million numbers in a list."""
    code = await _generate(front, _with_values(5_000_000))
    assert code is not StatusCode.OK


async def many_values(front):
    """A chunk of a million numbers in a list, which is just within the limit."""
    code = await _generate(front, _with_values(1_000_000))
    assert code in (StatusCode.OK, StatusCode.UNAVAILABLE), code


async def tiny_chunks(front):
    """A request of 100,000 empty chunks."""
    code = await _generate(front, b"\x0a\x00" * 100_000 + _opening())
    assert code in (StatusCode.OK, StatusCode.UNAVAILABLE), code


async def cancels(front):
    """200 uploads that are all cancelled at once, each second."""
    async with _method(front, "Converse") as method:
        calls = [method() for _ in range(200)]
        await asyncio.gather(*(call.write(_opening()) for call in calls), return_exceptions=True)
        await asyncio.sleep(1)
        for call in calls:
            call.cancel()


async def burst_of_tensors(front):
    """Ten tensors of 16 MiB along an edge, each second."""
    inputs = [codec.encode(Chunk(messages=_messages(words=8, tensor_size=4 * MIB)))]
    request = GenerateRequest(inputs=inputs, outputs=["say"])
    code = await _generate(front, request.SerializeToString())
    assert code in (StatusCode.OK, StatusCode.UNAVAILABLE), code
    await asyncio.sleep(1)


NUISANCES = (
    stalled_uploads,
    unread_answer,
    slow_reader,
    cancelled_upload,
    gzip_of_empty_arrays,
    idle_connections,
    too_many_values,
    many_values,
    tiny_chunks,
    cancels,
    burst_of_tensors,
)
