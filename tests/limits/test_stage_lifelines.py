"""A child dies with its parent, with Linux's F_SETSIG and without it."""

import subprocess
import sys

import pytest

from meshes import eventually, is_alive, write_pipeline

PARENT = """
import os, resource, sys, time
from stagemesh.pipeline.load import load_pipeline
from stagemesh.process.children import Child

# As in a coordinator with many connections, the child's pipes get high numbers.
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
taken = [os.dup(2) for _ in range(1100)]
child = Child("holder", "", load_pipeline(sys.argv[1]), {}, {"PYTHONPATH": sys.argv[2]})
print(*child.events.readline().decode().split('"')[3].split(), flush=True)
time.sleep(60)
"""
# It ties a process in another session as it would vLLM's, and then never lets go of the GIL.
HOLDER = """
import ctypes, fcntl, os, subprocess
{prepare}
from stagemesh.process.children import Parent, kill_at_hangup

parent = Parent()
in_group, apart = (subprocess.Popen(["sleep", "60"], start_new_session=new) for new in (0, 1))
reader, writer = os.pipe()
kill_at_hangup(reader, apart.pid, writer)
parent.tell(pids=f"{{os.getpid()}} {{in_group.pid}} {{apart.pid}}")
ctypes.PyDLL(None).sleep(60)
"""


@pytest.mark.parametrize("prepare", ["", "del fcntl.F_SETSIG"])
def test_a_killed_parent_takes_all_below_it_along(tmp_path, prepare):
    (tmp_path / "holder.py").write_text(HOLDER.format(prepare=prepare))
    command = [sys.executable, "-c", PARENT, write_pipeline(tmp_path, {"a": {"output": "text"}})]
    with subprocess.Popen([*command, tmp_path], stdout=subprocess.PIPE) as parent:
        try:
            pids = [int(pid) for pid in parent.stdout.readline().split()]
            assert len(pids) == 3 and all(map(is_alive, pids))
        finally:
            parent.kill()
    eventually(lambda: not any(map(is_alive, pids)))
