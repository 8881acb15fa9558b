"""A stage's code that exits, or ends a child, harms only its request. No worker ends `serve`."""

import os
import resource
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
from grpc import StatusCode

from caps import capped, descriptors
from meshes import eventually, failure, replicas, serving
from stagemesh import MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh.process.children import Child
from stagemesh_services.kit import run_stage
from unruly import Unruly, pid_that_answers, tell, write_unruly

# The calls of the CUDA driver that a worker makes. As there, an error that sticks fails them.
DRIVER = """
static int error;
void set_error(int code) { error = code; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *on) { *on = device == 1; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return device ? 0 : 700; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemGetInfo_v2(long *free, long *total) { return error; }
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    edges = [{"from": "input", "to": "a", "receive": "unruly:exiting_transform"}]
    path = write_unruly(folder, ["a"], edges)
    with (folder / "log").open("w") as file, serving(path, stderr=file) as (serve, client):
        yield SimpleNamespace(serve=serve, client=client, log=(folder / "log").read_text)


@pytest.fixture
def mesh(running):
    running.pid = eventually(lambda: pid_that_answers(running.client, "a"), 60)
    with capped(running.serve.pid, 200):
        yield running
    assert running.serve.poll() is None


@pytest.fixture
def client(mesh):
    """Of a worker that has to outlive the test."""
    yield mesh.client
    assert pid_that_answers(mesh.client, "a") == mesh.pid


def wait_for_another(mesh):
    eventually(lambda: pid_that_answers(mesh.client, "a") not in (None, mesh.pid), 60)


@pytest.mark.parametrize("error", ["SystemExit", "KeyboardInterrupt", "Base"])
def test_an_exit_anywhere_fails_only_its_request(client, error):
    for place in ("wait_for", "gather", "task", "task_group", "thread", "batcher", "stepper"):
        got = failure(tell(client, "a", f"in_{place}", error=error))
        assert (got.code, got.stage) == (StatusCode.INTERNAL, "a") and error in got.message
    # Like any error that nobody awaits, these are only logged.
    assert list(tell(client, "a", "unawaited", error=error))


def test_an_exit_in_a_transform_a_close_or_an_errors_text(client):
    assert "SystemExit: 3" in failure(tell(client, "a", "in_transform")).message
    assert failure(tell(client, "a", "unprintable")).message == "Unprintable"
    assert not list(tell(client, "a", "keeps_state"))


@pytest.mark.timeout(60)
def test_run_stage_outlives_an_exit():
    with pytest.raises(MeshError, match="SystemExit"):
        run_stage(Unruly, "in_gather", params={"error": "SystemExit"})
    assert run_stage(Unruly, "fine")


@pytest.mark.parametrize("where", ["child", "child_on_loop"])
@pytest.mark.parametrize("of", ["pool", "process", "executor", "fork", "popen"])
def test_a_forked_child_ends_and_its_worker_does_not(client, of, where):
    [chunk] = tell(client, "a", where, of=of, method="fork")
    assert chunk.data["result"] == -signal.SIGTERM


def test_other_children_end_too(client):
    for method, params in [("child", {"of": "process", "method": "spawn"}), ("asyncio_child", {})]:
        [chunk] = tell(client, "a", method, **params)
        assert chunk.data["result"] == -signal.SIGTERM


@pytest.mark.parametrize("where", ["child", "child_on_loop"])
def test_a_fork_that_exits_does_not_go_on_as_a_second_worker(client, where):
    [chunk] = tell(client, "a", where, of="fork_that_exits")
    assert chunk.data["result"] == 7


def test_a_forked_child_can_catch_the_error_of_its_own_batcher(client):
    [chunk] = tell(client, "a", "child_on_loop", of="fork_with_a_batcher", method="fork")
    assert chunk.data["result"] == 7


def test_only_an_error_that_sticks_to_the_gpu_context_replaces_the_replica(mesh, tmp_path):
    driver = str(tmp_path / "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    healthy, out_of_memory, device_side_assert = 0, 2, 710
    for code in (healthy, out_of_memory, device_side_assert):
        assert pid_that_answers(mesh.client, "a") == mesh.pid
        error = failure(tell(mesh.client, "a", "fail_with_driver", driver=driver, code=code))
        assert error.code is StatusCode.INTERNAL
        time.sleep(0.3)
    wait_for_another(mesh)
    assert "its GPU context is broken by a device-side assert" in mesh.log()


def test_junk_on_the_events_pipe_is_ignored(mesh, tmp_path):
    """And a worker that is stopped has flushed what its stage logged.

    Between the tests that kill one, its clean stop also shortens the delay before a restart.
    """
    list(tell(mesh.client, "a", "write_junk"))
    list(tell(mesh.client, "a", "log_to_a_buffer", path=str(tmp_path / "own")))
    os.kill(mesh.pid, signal.SIGTERM)
    wait_for_another(mesh)
    # The one that was stopped is listed for a second more, in which the next may be ready.
    eventually(lambda: len(replicas(mesh.client)) == 1)
    assert "it was stopped" in mesh.log()
    assert (tmp_path / "own").read_text() == "the last words\n"


def test_a_real_time_signal_and_spawns_that_fail_end_only_the_worker(mesh):
    serve, files = psutil.Process(mesh.serve.pid), resource.RLIMIT_NOFILE
    before, limits = descriptors(serve.pid), serve.rlimit(files)
    serve.rlimit(files, (3, limits[1]))
    try:
        error = failure(tell(mesh.client, "a", "die", signal=signal.SIGRTMIN + 3))
        assert error.code is StatusCode.UNAVAILABLE
        eventually(lambda: "Too many open files" in mesh.log() or mesh.serve.poll())
    finally:
        serve.rlimit(files, limits)
    wait_for_another(mesh)
    assert f"killed by signal {signal.SIGRTMIN + 3}" in mesh.log()
    eventually(lambda: descriptors(serve.pid) <= before)


def test_a_spawn_that_fails_at_any_step_leaves_no_descriptor_open(tmp_path):
    pipeline, files = load_pipeline(write_unruly(tmp_path, ["a"])), resource.RLIMIT_NOFILE
    limits, errors = resource.getrlimit(files), []
    before = descriptors(os.getpid())
    for most in range(limits[0]):
        resource.setrlimit(files, (most, limits[1]))
        try:
            Child("this", "", pipeline, {}, {}).reap()
            break
        except OSError as error:
            errors.append(error)  # Its traceback keeps what only the collector would close.
        finally:
            resource.setrlimit(files, limits)
    assert len(errors) > 4 and descriptors(os.getpid()) <= before
