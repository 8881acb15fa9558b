import asyncio
import socket

import grpc

from stagemesh.v1.stage_pb2 import Hello
from stagemesh.wire.link import Link


def test_hanging_up_ends_a_dial_that_is_still_connecting():
    async def main(port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            link = Link("peer", print)
            dialling = asyncio.create_task(link.dial(channel, Hello(source="input"), ()))
            await asyncio.sleep(0.2)
            link.hang_up()
            return await asyncio.wait_for(dialling, 10), link.closed

    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert asyncio.run(main(silent.getsockname()[1])) == ("the link was closed", True)
