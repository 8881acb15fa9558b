"""A coordinator's two ports, with all that they serve, from their opening to their drain."""

from __future__ import annotations

import asyncio
import gc
import time

from stagemesh.limits import MIB
from stagemesh.process.heap import give_back_when_quiet
from stagemesh.process.server import Server
from stagemesh.v1 import live_pb2, mesh_pb2, stage_pb2
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.http import add_routes
from stagemesh_coordinator.live.grpc_door import LiveService
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.mesh.shared_stream import ClientLinks
from stagemesh_coordinator.replicas.discovery import add_discovery
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.tasks.gateway import Gateway


class Doors:
    def __init__(self, gateway: Gateway, security: Security, listen: str, http: str) -> None:
        self._service = service = gateway.service
        self._sessions = Sessions(gateway)
        self._memberships = [each.membership for each in service.served]
        self._listen, self._http = listen, http
        mesh = mesh_pb2.DESCRIPTOR.services_by_name["MeshService"]
        live = live_pb2.DESCRIPTOR.services_by_name["LiveService"]
        link = stage_pb2.DESCRIPTOR.services_by_name["StageService"].methods_by_name["Link"]
        server = Server(mesh, service, service.render_metrics, security, security.client_tokens())
        server.add_service(live, LiveService(self._sessions))
        server.add_method(link, ClientLinks(service).link)
        add_discovery(server.app, self._memberships)
        add_routes(server, http, security, gateway, self._sessions)
        self.server = server

    @property
    def addresses(self) -> tuple[str, str]:
        return self.server.address, self.server.http_address

    async def open(self, is_shared: bool = False) -> None:
        await self.server.start(self._listen, self._http, is_shared)
        self._service.http_address = self.server.http_address

    async def run(self) -> None:
        """Never returns."""
        await first_of(*(each.drop_stalled_clients() for each in self._service.served))

    async def note_launch(self) -> None:
        """Until this is called, the coordinator is not ready."""
        gc.freeze()
        give_back_when_quiet(worth=MIB)  # Most of its requests need next to no memory.
        await self._update_readiness()

    async def follow_readiness(self) -> None:
        """Never returns."""
        await first_of(*map(self._follow, self._memberships))

    async def _follow(self, membership: Membership) -> None:
        while True:
            await self._update_readiness()
            await membership.changed()

    async def _update_readiness(self) -> None:
        await self.server.set_ready(not any(each.missing() for each in self._memberships))

    async def drain(self, grace: float, keeps_ports: bool = True) -> None:
        await self.server.send_clients_away(self._service.leaving.set, keeps_ports)
        deadline = time.monotonic() + grace
        await self.server.set_ready(False)
        await asyncio.gather(self._sessions.drain(grace), self._service.drain(grace))
        await first_of(self.server.delivered(), timeout=max(deadline - time.monotonic(), 0))

    async def close(self) -> None:
        await self.server.stop()
