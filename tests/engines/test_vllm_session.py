"""A session of the vLLM engine, on a stand-in for vLLM whose replies can be held back."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

import vllm_on_cpu
from stagemesh import MeshError
from stagemesh.errors import invalid
from stagemesh.plugin import PluginRequest
from stagemesh_services.engines.vllm.channel import pack


@vllm_on_cpu.needs_vllm
def test_a_plugins_refusal_reaches_the_turn_after_an_interrupted_one():
    with vllm_on_cpu.environment():
        from stagemesh_services.engines.vllm.engine import _Session

    async def main():
        calls, asked, may_reply = [], asyncio.Event(), asyncio.Event()

        async def collective_rpc(method, args):
            calls.append(method)
            asked.set()
            await may_reply.wait()
            return [pack(invalid("the plugin refuses"))]

        llm = SimpleNamespace(collective_rpc=collective_rpc)
        engine = SimpleNamespace(llm=llm, _numbers=itertools.count(), _spawn=asyncio.create_task)
        session = _Session(engine, PluginRequest("id", {}, {}))
        first = asyncio.create_task(session._add_slot())
        await asked.wait()
        first.cancel()
        await asyncio.wait([first])
        may_reply.set()
        with pytest.raises(MeshError, match="the plugin refuses"):
            await session._add_slot()
        assert calls == ["add_slot"]

    asyncio.run(main())
