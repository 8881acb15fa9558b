"""The rules against slow and silent clients spare those that only resemble them."""

import contextlib
import http.client
import time

import pytest

from caps import MIB, capped
from connection_kit import CONVERSE, TOKEN, post_head, served, with_params
from raw_grpc import RawGrpc, connect, message
from stagemesh.v1.mesh_pb2 import ConverseRequest

pytestmark = pytest.mark.slow

TIMEOUT = 1


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with served(tmp_path_factory.mktemp("mesh"), limits={"client_timeout": TIMEOUT}) as mesh:
        yield mesh


@pytest.fixture
def mesh(running):
    with capped(running.pid, 200):
        yield running


@pytest.fixture
def converse(mesh):
    """Opens a conversation, on a connection of its own, which then stays silent."""
    with contextlib.ExitStack() as stack:

        def begin(text):
            raw = stack.enter_context(contextlib.closing(RawGrpc(mesh.grpc, TOKEN)))
            opening = with_params(ConverseRequest(inputs=[{"text": text}]), do="gathered")
            raw.send(raw.call(CONVERSE), message(opening.SerializeToString()))
            return raw

        yield begin


def test_large_requests_in_a_row_are_not_taken_for_a_long_head(mesh):
    body = bytes(100_000)
    with connect(mesh.http) as connection:
        for _ in range(1000):
            connection.sendall(post_head(len(body), path="/nowhere") + body)
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.status == 404, response.read()
            response.read()


def test_a_new_connections_first_message_is_not_taken_for_half_of_its_next(mesh, converse):
    with contextlib.ExitStack() as stack:
        for _ in range(500):  # With these, it takes longer to find a connection's socket.
            stack.enter_context(connect(mesh.grpc))
        clients = [converse("x" * (MIB // 2)) for _ in range(60)]
    time.sleep(2 * TIMEOUT)
    assert not [raw.ended for raw in clients if raw.is_over(1)]
