"""What an error names as its `param`, and the order in which a stage gets a map's keys."""

import asyncio
import copy
import json
import pickle
from collections import OrderedDict

import grpc
import pytest
from grpc import StatusCode

from http_kit import post, user
from meshes import failure, replicas, write_pipeline
from param_stages import keys, picky
from stagemesh import AsyncClient, Chunk, MeshError, launch
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.v1.stage_pb2 import CallRequest
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire.status import from_rpc_error
from stagemesh_services.kit import run_stage

UNSORTED = {"z": 1, "m": {"y": 1, "b": 2}, "a": [{"q": 1, "c": 2}]}
SHORT_TENSOR = {"dtype": "D_TYPE_UINT8", "shape": [2], "data": b"1"}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    stages = {
        "keys": {"uses": "param_stages:keys", "output": "data"},
        "picky": {"uses": "param_stages:picky", "output": "text"},
    }
    edges = [{"from": "input", "to": "keys", "only": ["text", "messages", "data"]}, "keys picky"]
    with launch(write_pipeline(tmp_path_factory.mktemp("mesh"), stages, edges)) as client:
        yield client


def raw(address, stub, method, request):
    """As a client in another language calls."""
    with grpc.insecure_channel(address) as channel:
        try:
            return [c for each in getattr(stub(channel), method)(request) for c in each.chunks]
        except grpc.RpcError as error:
            return from_rpc_error(error)


@pytest.mark.parametrize(
    ("params", "param"),
    [
        ({"refuse": "INVALID_ARGUMENT"}, "text"),
        ({"refuse": "UNAVAILABLE"}, "text"),
        ({"count": 1.5}, "count"),
        ({"cuont": 1}, "cuont"),
    ],
)
def test_param_survives_every_way_to_a_stage(mesh, params, param):
    async def shared():
        async with AsyncClient(mesh.address) as client:
            await client.describe()
            while not (client._shared._link and client._shared._link.greeted.is_set()):
                [chunk async for chunk in client.generate("a")]
            with pytest.raises(MeshError) as caught:
                [chunk async for chunk in client.generate("a", params={"picky": params})]
            return caught.value

    [(name, value)] = params.items()
    kind = {str: "string_value", float: "double_value", int: "int_value"}[type(value)]
    call = CallRequest(inputs=[{"text": "a"}], params={name: {kind: value}})
    with pytest.raises(MeshError) as in_process:
        run_stage(picky, "a", params=params)
    errors = [
        failure(mesh.generate("a", params={"picky": params})),
        failure(mesh.generate(iter("a"), params={"picky": params})),
        asyncio.run(shared()),
        raw(replicas(mesh, "picky")[0].address, StageServiceStub, "Call", call),
        in_process.value,
        pickle.loads(pickle.dumps(in_process.value)),
        copy.copy(in_process.value),
    ]
    assert [error.param for error in errors] == [param] * len(errors)


def test_param_reaches_http(mesh):
    body = {"messages": [user("a")], "refuse": "INVALID_ARGUMENT"}
    status, answer = post(mesh, "/v1/chat/completions", body)
    assert (status, answer["error"]["param"]) == (400, "messages"), "the route's word for its text"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"outputs": ["nothing"]}, "outputs"),
        ({"outputs": ["keys"], "entry": "picky"}, "outputs"),
        ({"entry": "nowhere"}, "entry"),
        ({"request_id": "\n"}, "request_id"),
        ({"params": {"nobody": {}}}, "params"),
        ({"params": {"keys": {"fields": {"x": {"string_value": "x" * 2**20}}}}}, "params"),
        ({"params": {"keys": {"fields": {"x": {"tensor_value": SHORT_TENSOR}}}}}, "x"),
        ({"inputs": [{"text": "a", "to": ["nobody"]}]}, "to"),
        ({"inputs": [{"image": {"data": b"1"}}]}, "image"),
        ({"inputs": [{"audio": {"pcm": b"12"}}]}, "audio"),
        ({"inputs": [{"embeds": SHORT_TENSOR}]}, "embeds"),
        ({"inputs": [{"data": {"x": {"tensor_value": SHORT_TENSOR}}}]}, "data"),
        ({"inputs": [{"messages": [{"content": "a", "parts": [{"text": "b"}]}]}]}, "messages"),
    ],
)
def test_the_coordinator_names_what_it_refuses(mesh, fields, param):
    assert raw(mesh.address, MeshServiceStub, "Generate", GenerateRequest(**fields)).param == param


def test_a_worker_and_the_client_name_what_they_refuse(mesh):
    address = replicas(mesh, "keys")[0].address
    for fields, param in [
        ({"inputs": [{"audio": {"pcm": b"12"}}]}, "audio"),
        ({"params": {"x": {"tensor_value": SHORT_TENSOR}}}, "x"),
    ]:
        error = raw(address, StageServiceStub, "Call", CallRequest(**fields))
        assert (error.code, error.param) == (StatusCode.INVALID_ARGUMENT, param)
    with pytest.raises(MeshError) as caught:
        mesh.generate("a", params={"keys": {"x": {1}}})
    assert caught.value.param == "x"


def test_an_int_parameter_takes_a_whole_float(mesh):
    [chunk] = mesh.generate("a", params={"picky": {"count": 5.0}}, outputs=["picky"])
    assert chunk.text == "5"


def test_params_and_extras_keep_their_order_and_data_is_sorted(mesh):
    message = {"role": "user", "content": "a", "x": UNSORTED}
    chunk = Chunk(messages=[message], data={"x": UNSORTED, "kept": OrderedDict(z=1, a=2)})
    expected = {
        "params": json.dumps(UNSORTED),
        "extra": json.dumps(UNSORTED),
        "data": json.dumps(UNSORTED, sort_keys=True),
        "kept": '{"z": 1, "a": 2}',
    }
    [sent] = mesh.generate(chunk, params={"keys": {"x": UNSORTED}}, outputs=["keys"])
    [in_process] = run_stage(keys, chunk, params={"x": UNSORTED})
    assert sent.data == in_process.data == expected


@pytest.mark.parametrize(
    ("order", "arrives"),
    [([], "abc"), (["c", "a", "b"], "cab"), (["c"], "cab"), (["b", "gone", "b", "c"], "bca")],
)
def test_an_order_may_be_partial_or_wrong(mesh, order, arrives):
    value = {"map_value": {"fields": {key: {} for key in "abc"}, "order": order}}
    request = GenerateRequest(
        inputs=[{"messages": [{"role": "user", "extra": {"x": value}}]}],
        params={"keys": {"fields": {"x": value}}},
        outputs=["keys"],
    )
    [chunk] = raw(mesh.address, MeshServiceStub, "Generate", request)
    for name in ("params", "extra"):
        assert "".join(json.loads(chunk.data[name].string_value)) == arrives
