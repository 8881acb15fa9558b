import asyncio
import socket

import pytest
import uvloop

from stagemesh.wire.unix_socket import Shortcut


def framed(message):
    return len(message).to_bytes(4) + message


def run(test, receive=print, take=lambda: None):
    """Calls `test` with a running Shortcut's task and the streams of its other end."""

    async def main():
        ours, theirs = socket.socketpair()
        task = asyncio.create_task(Shortcut(receive, take).run(ours))
        reader, writer = await asyncio.open_unix_connection(sock=theirs)
        async with asyncio.timeout(30):
            await test(task, reader, writer)
        writer.close()

    uvloop.run(main())


def test_messages_are_whole_however_the_bytes_arrive():
    messages, got = [b"", b"one", bytes(range(256)) * 2000, b"last"], []
    data = b"".join(map(framed, messages))

    async def test(task, _, writer):
        for piece in (*(data[n : n + 1] for n in range(16)), data[16:-1], data[-1:]):
            writer.write(piece)
            await asyncio.sleep(0.002)
        writer.write_eof()
        await task

    run(test, got.append)
    assert got == messages


@pytest.mark.parametrize(
    ("data", "words"), [(b"\x7f\0\0\0", "a message of"), (framed(b"x"), "invalid literal")]
)
def test_a_bad_message_ends_it_with_the_cause(data, words):
    async def test(task, reader, writer):
        writer.write(data)
        with pytest.raises(ValueError, match=words):
            await task
        assert await reader.read() == b""

    run(test, int)


def test_nothing_is_taken_while_the_peer_does_not_read():
    messages = [bytes([number]) * 100_000 for number in range(100)]
    left = messages[::-1]

    async def test(task, reader, _):
        await asyncio.sleep(0.1)
        assert 50 < len(left) < 100
        assert await reader.readexactly(100 * 100_004) == b"".join(map(framed, messages))

    run(test, take=lambda: left.pop() if left else None)
