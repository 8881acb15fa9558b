"""stagemesh: a gRPC mesh that serves multi-stage models."""

from stagemesh.batcher import Batcher
from stagemesh.chunk import Chunk
from stagemesh.client.aio import AsyncClient
from stagemesh.client.blocking import Client
from stagemesh.client.launch import launch
from stagemesh.errors import MeshError
from stagemesh.media import Audio, Image
from stagemesh.params import Param
from stagemesh.pipeline.errors import PipelineError
from stagemesh.plugin import ModelPlugin
from stagemesh.request import Request

__all__ = [
    "AsyncClient",
    "Audio",
    "Batcher",
    "Chunk",
    "Client",
    "Image",
    "MeshError",
    "ModelPlugin",
    "Param",
    "PipelineError",
    "Request",
    "launch",
]
