"""A replica that makes no progress is replaced, and one that is only busy is not."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from caps import capped
from meshes import background, eventually, failure, free_address, replicas, serving
from unruly import pid_that_answers, tell, write_unruly

pytestmark = pytest.mark.slow

LIMITS = {"stall_timeout": 1.5}
PIPED = {"stderr": subprocess.PIPE, "text": True}
# What the log then says.
HANGS = {
    "hang_in_batcher": "the engine 'batch' made no progress",
    "hang_in_stepper": "the engine 'stepper' made no progress",
    "hang_in_threads": "threads of asyncio.to_thread made no progress",
    "hang_on_loop": "its event loop was blocked",
    "hang_with_gil": "Timeout (",
}


def hang(client, name):
    before = eventually(lambda: pid_that_answers(client, name))
    error = failure(tell(client, name, name))
    assert (error.code, error.stage) == (StatusCode.DEADLINE_EXCEEDED, name)
    eventually(lambda: all(replica.pid != before for replica in replicas(client, name)))
    eventually(lambda: pid_that_answers(client, name) not in (None, before), 60)


def stay(client, name):
    before = eventually(lambda: pid_that_answers(client, name))
    if name == "slow":
        for how in ("long_call", "long_threads"):
            assert len(list(tell(client, name, how))) > 1
    else:
        list(tell(client, name, "long_queues"))
        for how in ("await_for_ever", "swallow_cancel"):
            assert failure(tell(client, name, how)).code is StatusCode.DEADLINE_EXCEEDED
        assert failure(tell(client, name, "hang_one_thread")).code is StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: not replicas(client, name)[0].active_requests)
    assert eventually(lambda: pid_that_answers(client, name)) == before


def hang_alone(client, process):
    """Under `stagemesh stage`, whoever started it has to see it fail."""
    assert failure(tell(client, "alone", "hang_in_batcher")).code is StatusCode.DEADLINE_EXCEEDED
    assert process.wait(30) == 1
    log = process.stderr.read()
    assert "made no progress for 1.5 s (limits.stall_timeout)" in log and "in hang_here" in log


def warm_up_slowly(folder):
    """It blocks its loop for longer than a ready replica may. No mesh has to wait for it."""
    folder.mkdir()
    path = write_unruly(folder, {"a": {"args": {"warmup_seconds": 6}}}, limits=LIMITS)
    with background("stage", path, "a", "--listen", free_address(), **PIPED) as process:
        assert any("ready on cpu" in line for line in process.stderr)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)


def test_what_hangs_is_replaced_with_its_stacks_in_the_log_and_nothing_else_is(tmp_path):
    """All at once, since each has to wait for the timeout."""
    address = free_address()
    stages = {name: {} for name in (*HANGS, "busy", "slow")} | {"alone": {"address": address}}
    path = write_unruly(tmp_path, stages, limits=LIMITS)
    with (
        (tmp_path / "log").open("w") as file,
        background("stage", path, "alone", "--listen", address, **PIPED) as alone,
        serving(path, stderr=file) as (serve, client),
        capped(serve.pid, 200, 120),
        ThreadPoolExecutor(len(stages) + 1) as pool,
    ):
        trials = [pool.submit(hang, client, name) for name in HANGS]
        trials += [pool.submit(stay, client, name) for name in ("busy", "slow")]
        trials.append(pool.submit(warm_up_slowly, tmp_path / "warming"))
        for trial in [*trials, pool.submit(hang_alone, client, alone)]:
            trial.result()
    log = (tmp_path / "log").read_text()
    for name, cause in HANGS.items():
        assert cause in log and f"restarting {name} in" in log
    assert log.count("in hang_here") >= 4 and "in hang_with_gil" in log
    assert "restarting busy" not in log and "restarting slow" not in log
