"""An async client leaves a draining coordinator, and loses no request by it."""

import asyncio

from caps import capped
from meshes import serving, write_pipeline
from stagemesh import AsyncClient
from stagemesh.client.shared_stream import SharedCall


def test_a_draining_link_takes_no_new_call_and_finishes_its_own(tmp_path):
    async def main():
        async with AsyncClient(blocking.address) as client, asyncio.timeout(60):
            while not isinstance((stream := client.generate("warm"))._call, SharedCall):
                await anext(stream)
            link = client._shared._link
            running = client.generate("", params={"a": {"do": "count", "n": 20, "pause": 0.1}})
            await anext(running)
            process.terminate()
            while not link.is_draining:
                await asyncio.sleep(0.01)
            # This dials anew, and that link's failure is none of the old one's.
            client._shared._next_dial = 0
            assert not isinstance(client.generate("late")._call, SharedCall)
            assert [chunk.token_ids[0] async for chunk in running] == list(range(1, 20))
            while not link.closed:
                await asyncio.sleep(0.01)

    path = write_pipeline(tmp_path, {"a": {"output": "text"}})
    with serving(path) as (process, blocking), capped(process.pid, 100):
        asyncio.run(main())
