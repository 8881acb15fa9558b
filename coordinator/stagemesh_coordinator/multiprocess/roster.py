"""The hub starts or finds the replicas. Each front links to the same ones, and knows the load."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from stagemesh.v1.stage_pb2 import StatusResponse
from stagemesh.wire.channels import join_address, split_address
from stagemesh_coordinator.mesh.commons import Count
from stagemesh_coordinator.multiprocess.board import REPLICA_SLOTS, Board
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.replica import Replica, Routed


class Member(NamedTuple):
    # Its row on the board.
    slot: int
    stage: str
    address: str
    server_name: str


class Roster(NamedTuple):
    """One pipeline's Membership, as the hub has it."""

    # With whether each is ready.
    members: dict[Member, bool]
    declared: dict[str, bytes]
    left_out: set[str]
    absent: dict[str, str]
    unresolved: dict[str, str]


class Registrar:
    """The hub's side."""

    def __init__(self, memberships: list[Membership], board: Board) -> None:
        self._memberships, self._board = memberships, board
        self._slots: dict[Replica, int] = {}
        # In turn, since a front may still have requests on a replica that the hub has forgotten.
        self._next = itertools.cycle(range(REPLICA_SLOTS))

    def rosters(self) -> list[Roster]:
        replicas = [replica for each in self._memberships for replica in each.all()]
        self._slots = {each: self._slots[each] for each in replicas if each in self._slots}
        taken = set(self._slots.values())
        for replica in replicas:
            if replica not in self._slots:
                slot = self._slots[replica] = next(each for each in self._next if each not in taken)
                replica.load = self._board.row(slot).total
        return list(map(self._roster, self._memberships))

    def _roster(self, membership: Membership) -> Roster:
        members = {
            Member(self._slots[each], each.stage, each.address, each.server_name): (
                each.state == "ready"
            )
            for each in membership.all()
            if not each.retired
        }
        declared = {name: each.SerializeToString() for name, each in membership.declared.items()}
        reasons = dict(membership.absent), dict(membership.unresolved)
        return Roster(members, declared, membership.left_out, *reasons)


class Follower:
    """A front's side, for one pipeline."""

    def __init__(self, membership: Membership, board: Board) -> None:
        self._membership, self._board = membership, board
        self._replicas: dict[Member, Replica] = {}
        self._is_ready: dict[Member, bool] = {}

    def follow(self, roster: Roster) -> None:
        membership, self._is_ready = self._membership, roster.members
        membership.left_out, membership.absent = roster.left_out, roster.absent
        membership.unresolved = roster.unresolved
        for stage, status in roster.declared.items():
            # A front that starts while a stage is down would not know what that stage can do.
            if stage not in membership.declared:
                membership.declared[stage] = StatusResponse.FromString(status)
        for member in self._replicas.keys() - roster.members.keys():
            self._replicas.pop(member).retire()
        for member in roster.members:
            if member not in self._replicas:
                name = join_address(member.server_name, split_address(member.address)[1])
                replica = membership.add(member.stage, member.address, name)
                count = self._board.row(member.slot)
                replica.requests, replica.load = _CountedRequests(count), count.total
                self._replicas[member] = replica

    def is_behind(self) -> bool:
        """Whether the hub can reach a replica that this front cannot yet."""
        return any(
            self._is_ready[member] and replica.state != "ready"
            for member, replica in self._replicas.items()
        )


class _CountedRequests(dict[int, Routed]):
    def __init__(self, count: Count) -> None:
        self._count = count

    def __setitem__(self, key: int, request: Routed) -> None:
        super().__setitem__(key, request)
        self._count.add(1)

    def __delitem__(self, key: int) -> None:
        super().__delitem__(key)
        self._count.add(-1)
