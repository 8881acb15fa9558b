"""How many threads each replica on this machine computes with."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator

from stagemesh.pipeline import builtins
from stagemesh.pipeline.placement import machine
from stagemesh.pipeline.placement.gpu_memory import Tenant

# A step of a small model waits for its slowest thread, so more would mostly be in others' way.
_MOST_IN_A_TURN = 8
# Idle threads of GNU's and LLVM's OpenMP spin for 10 to 200 ms, on cores that another stage needs.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}


def thread_variables(replicas: list[tuple[Tenant, bool]]) -> Iterator[dict[str, str]]:
    """For pairs of a stage and whether its replica has a GPU.

    Stages that take turns may each use the shares of all. Those of their replicas that are equally
    far from the input work at the same time, and divide them.
    """
    shares = [max(share, 1) for share in _even_shares(replicas)]
    turns = [None if has_gpu else _turn(tenant) for tenant, has_gpu in replicas]
    pooled: Counter[str] = Counter()
    for turn, share in zip(turns, shares, strict=True):
        if turn:
            pooled[turn[0]] += share
    most = min(machine.usable_cores(), machine.physical_cores(), _MOST_IN_A_TURN)
    for turn, share in zip(turns, shares, strict=True):
        in_turn = min(pooled[turn[0]], most) // turns.count(turn) if turn else 0
        yield _variables(share, in_turn)


def _even_shares(replicas: list[tuple[Tenant, bool]]) -> Iterator[int]:
    """A standalone replica takes none from the rest."""
    cores = machine.usable_cores()
    in_graph = [has_gpu for tenant, has_gpu in replicas if not tenant.stage.standalone]
    on_cpu = in_graph.count(False)
    parts = iter(cores // on_cpu + (index < cores % on_cpu) for index in range(on_cpu))
    for tenant, has_gpu in replicas:
        if tenant.stage.standalone:
            yield cores // len(replicas)
        else:
            yield cores // len(in_graph) if has_gpu else next(parts)


def _turn(tenant: Tenant) -> tuple[str, int] | None:
    """Its pipeline and its distance from the input, if the stage is known to take turns."""
    stage = tenant.stage
    if stage.standalone or stage.uses not in builtins.builtin("take_turns"):
        return None
    depths = {"input": 0}
    for name in tenant.pipeline.graph_stages:
        depths[name] = 1 + max(depths[edge.source] for edge in tenant.pipeline.edges_into(name))
    return tenant.pipeline.name, depths[tenant.name]


def _variables(share: int, in_turn: int) -> dict[str, str]:
    # The other two outrank OMP_NUM_THREADS, so they follow a value that the user gave it.
    given = os.environ.get("OMP_NUM_THREADS")
    most = given or str(max(share, in_turn))
    # NumPy's threads spin for about 0.1 s after each product, so it keeps to its own share.
    defaults = {
        "OMP_NUM_THREADS": most,
        "MKL_NUM_THREADS": most,
        "OPENBLAS_NUM_THREADS": given or str(share),
    }
    if in_turn > share and not given and "OMP_WAIT_POLICY" not in os.environ:
        defaults |= _SHORT_SPIN
    return {name: os.environ.get(name) or value for name, value in defaults.items()}
