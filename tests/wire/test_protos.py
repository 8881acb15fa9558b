import subprocess
import sys

from paths import ROOT
from stagemesh.v1 import mesh_pb2, stage_pb2


def test_the_committed_stubs_are_current(tmp_path):
    outs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("protos/**/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos"]
    subprocess.run([*protoc, *outs, *protos], cwd=ROOT, check=True)

    def stubs(folder):
        return {path.name: path.read_text() for path in folder.glob("stagemesh/v1/*_pb2*")}

    assert stubs(ROOT / "core") == stubs(tmp_path), "run `make protos`"


def test_messages_that_stand_in_for_each_other_number_their_fields_alike():
    def numbers(message):
        return {field.name: field.number for field in message.DESCRIPTOR.fields}

    for response in (mesh_pb2.GenerateResponse, mesh_pb2.ConverseResponse, stage_pb2.CallResponse):
        assert numbers(response) == numbers(stage_pb2.EncodedResponse)
    assert numbers(mesh_pb2.GenerateRequest).items() <= numbers(mesh_pb2.ConverseRequest).items()
