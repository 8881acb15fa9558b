"""Well-behaved requests by each door, whose answers are checked word by word."""

import asyncio
import contextlib
import json
import random

import aiohttp
from benchmarks.soak.fleet import DEADLINE_SECONDS
from benchmarks.soak.stages import expected, script
from grpc import StatusCode

from stagemesh import AsyncClient, Chunk, MeshError

# How many in a hundred take each.
DOORS = {"shared stream": 70, "Generate": 8, "Converse": 4, "HTTP": 9, "HTTP events": 9}
# In a flood, a connection that stays mute for a moment may be closed before its request is written.
UNSENT = "closed before it was sent"


def named(error):
    is_unsent = isinstance(error, aiohttp.ClientConnectionResetError)
    return UNSENT if is_unsent else type(error).__name__


class _Refused(Exception):
    """With the name of the status."""


class Requests:
    def __init__(self, fleet):
        self._fleet = fleet
        self._plain = {}
        self.http = aiohttp.ClientSession()

    async def close(self):
        await self.http.close()
        for client in self._plain.values():
            await client.close()

    async def random(self, number):
        """Its door and its outcome. A tenth are cancelled, and a tenth carry tensors."""
        rng = random.Random(number)
        (door,) = rng.choices(list(DOORS), list(DOORS.values()))
        words, size = rng.randint(0, 8), 30_000 * (rng.random() < 0.1)
        cancel_after = rng.randrange(words + 2) if rng.random() < 0.1 else None
        return door, await self.send(door, f"n{number}", words, size, cancel_after)

    async def send(self, door, name, words, tensor_size=0, cancel_after=None):
        system = {"role": "system", "content": script(name, words, tensor_size=tensor_size)}
        read = self._over_http if door.startswith("HTTP") else self._over_grpc
        got, outcome = [], "whole"
        patience = random.random() * 0.02 if cancel_after == 0 else DEADLINE_SECONDS
        try:
            async with asyncio.timeout(patience), contextlib.aclosing(read(door, system)) as texts:
                async for text in texts:
                    got += text.split()
                    if cancel_after and len(got) >= cancel_after:
                        outcome = "cancelled"
                        break
        except TimeoutError:
            outcome = "cancelled" if cancel_after == 0 else "hung"
        except MeshError as error:
            outcome = "unavailable" if error.code is StatusCode.UNAVAILABLE else str(error)
        except _Refused as error:
            outcome = str(error)
        except aiohttp.ClientError as error:
            outcome = named(error)
        right = expected(name, words)
        return outcome if got == (right if outcome == "whole" else right[: len(got)]) else "wrong"

    async def _over_grpc(self, door, system):
        front, inputs = self._fleet.front, [Chunk(messages=[system]), Chunk(text="Go.")]
        client = front.client
        if door != "shared stream":
            if front not in self._plain:
                self._plain[front] = AsyncClient(front.grpc, shared_stream=False)
            client = self._plain[front]
        inputs = iter(inputs) if door == "Converse" else inputs
        async with client.generate(inputs, outputs=["say"]) as stream:
            async for chunk in stream:
                yield chunk.text

    async def _over_http(self, door, system):
        body = {
            "model": "soak",
            "messages": [system, {"role": "user", "content": "Go."}],
            "stream": door == "HTTP events",
        }
        url = f"http://{self._fleet.front.http}/v1/chat/completions"
        async with self.http.post(url, json=body) as response:
            if not response.ok or not body["stream"]:
                yield _choice(await response.json())["message"]["content"]
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield _choice(json.loads(line[6:]))["delta"].get("content") or ""


def _choice(answer):
    if "error" in answer:
        raise _Refused(answer["error"]["code"])
    return answer["choices"][0]
