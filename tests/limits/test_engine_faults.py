"""A plugin that exits fails its request, and one that hangs in a step has its replica replaced."""

import pytest
from grpc import StatusCode

import tiny
import vllm_on_cpu
from caps import capped
from engine_kit import SHAPE
from meshes import background, eventually, failure, free_address, is_ready, replicas
from stagemesh import Client
from unruly import write_unruly

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("engine", vllm_on_cpu.ENGINES)
def test_a_plugin_that_exits_or_hangs(tmp_path, engine):
    stage = {
        "uses": "chat",
        "model": tiny.causal_checkpoint(tmp_path / "model", **SHAPE),
        "engine": engine,
        "devices": "cpu",
        "args": vllm_on_cpu.ARGS if engine == "vllm" else {},
        "params": {"max_tokens": 2},
        "plugin": {"uses": "unruly:UnrulyPlugin"},
        "output": "text",
    }
    path, log = write_unruly(tmp_path, {"a": stage}, limits={"stall_timeout": 3}), tmp_path / "log"
    flags = ("--listen", address := free_address(), "--http", "127.0.0.1:0")
    with (
        vllm_on_cpu.environment(),
        log.open("w") as file,
        background("serve", path, *flags, stderr=file) as serve,
        Client(address) as client,
    ):
        eventually(lambda: is_ready(client) or serve.poll(), 800)
        [before] = replicas(client)
        with capped(serve.pid, 1000):
            for hook in ("add", "step", "logits"):
                error = failure(client.generate("hello", request_id=f"exit-{hook}"))
                assert error.code is StatusCode.INTERNAL and "SystemExit" in error.message
            assert list(client.generate("hello", request_id="exit-remove"))
            assert list(client.generate("hello")) and replicas(client)[0].pid == before.pid

            error = failure(client.generate("hello", request_id="hang-step"))
            assert error.code is StatusCode.DEADLINE_EXCEEDED
            eventually(lambda: "restarting a in" in log.read_text())
    assert "engine made no progress" in log.read_text() and "in hang_here" in log.read_text()
