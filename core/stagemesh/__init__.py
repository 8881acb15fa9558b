"""stagemesh: a gRPC mesh that serves multi-stage models."""

from stagemesh.batcher import Batcher
from stagemesh.chunk import Chunk, parts_of
from stagemesh.client.aio import AsyncClient
from stagemesh.client.blocking import Client
from stagemesh.client.launch import launch
from stagemesh.conversation import Conversation, Turn
from stagemesh.errors import MeshError, invalid, unknown_name
from stagemesh.media import Audio, Image, Video
from stagemesh.params import Param
from stagemesh.pipeline.errors import PipelineError
from stagemesh.plugin import ModelPlugin
from stagemesh.request import Request
from stagemesh.stepper import Stepper

__all__ = [
    "AsyncClient",
    "Audio",
    "Batcher",
    "Chunk",
    "Client",
    "Conversation",
    "Image",
    "MeshError",
    "ModelPlugin",
    "Param",
    "PipelineError",
    "Request",
    "Stepper",
    "Turn",
    "Video",
    "invalid",
    "launch",
    "parts_of",
    "unknown_name",
]
