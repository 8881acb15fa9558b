"""stagemesh with its defaults, through its public client."""

import contextlib
from pathlib import Path

import stagemesh


class Client:
    def __init__(self, address):
        self.client = stagemesh.AsyncClient(address)

    async def tokens(self, count):
        stream = self.client.generate("", params={"source": {"count": count}})
        return [chunk.token_ids[0] async for chunk in stream]


@contextlib.contextmanager
def start():
    with stagemesh.launch(Path(__file__).with_name("relay.yaml")) as client:
        yield Client(client.address)
