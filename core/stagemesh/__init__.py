"""stagemesh: a gRPC mesh that serves multi-stage models."""

from stagemesh.batcher import Batcher
from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError
from stagemesh.media import Audio, Image
from stagemesh.params import Param
from stagemesh.request import Request

__all__ = ["Audio", "Batcher", "Chunk", "Image", "MeshError", "Param", "Request"]
