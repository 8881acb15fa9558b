"""A replica whose CUDA context is broken is replaced, on a real GPU."""

import time

import pytest
from grpc import StatusCode

from meshes import eventually, failure, serving
from unruly import pid_that_answers, tell, write_unruly


@pytest.mark.gpu
def test_a_device_side_assert_replaces_the_replica_and_a_lack_of_memory_does_not(tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    path = write_unruly(tmp_path, {"a": {"devices": 0}})
    with (tmp_path / "log").open("w") as log, serving(path, stderr=log) as (_, client):
        [first] = tell(client, "a", "on_gpu", index=0, size=4)
        error = failure(tell(client, "a", "on_gpu", index=0, size=1 << 40))
        assert "OutOfMemoryError" in error.message
        time.sleep(1)
        [second] = tell(client, "a", "on_gpu", index=0, size=4)
        assert second.data == first.data

        error = failure(tell(client, "a", "on_gpu", index=1 << 20, size=4))
        assert error.code is StatusCode.INTERNAL and "CUDA error" in error.message
        eventually(lambda: pid_that_answers(client, "a") not in (None, first.data["pid"]), 120)
        [third] = tell(client, "a", "on_gpu", index=0, size=4)
        assert third.data["result"] == 0
    assert "its GPU context is broken" in (tmp_path / "log").read_text()
