from stagemesh.v1 import chunk_pb2 as _chunk_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRIORITY_UNSPECIFIED: _ClassVar[Priority]
    PRIORITY_LOW: _ClassVar[Priority]
    PRIORITY_HIGH: _ClassVar[Priority]
PRIORITY_UNSPECIFIED: Priority
PRIORITY_LOW: Priority
PRIORITY_HIGH: Priority

class GenerateRequest(_message.Message):
    __slots__ = ("inputs", "outputs", "params", "request_id", "entry", "model", "priority")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.ValueMap
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.ValueMap, _Mapping]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    params: _containers.MessageMap[str, _chunk_pb2.ValueMap]
    request_id: str
    entry: str
    model: str
    priority: Priority
    def __init__(self, inputs: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., params: _Optional[_Mapping[str, _chunk_pb2.ValueMap]] = ..., request_id: _Optional[str] = ..., entry: _Optional[str] = ..., model: _Optional[str] = ..., priority: _Optional[_Union[Priority, str]] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("request_id", "chunks", "fragment", "summary")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    chunks: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    fragment: _chunk_pb2.Fragment
    summary: Summary
    def __init__(self, request_id: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class ConverseRequest(_message.Message):
    __slots__ = ("inputs", "outputs", "params", "request_id", "entry", "fragment", "interrupt", "model", "priority")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.ValueMap
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.ValueMap, _Mapping]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    params: _containers.MessageMap[str, _chunk_pb2.ValueMap]
    request_id: str
    entry: str
    fragment: _chunk_pb2.Fragment
    interrupt: Interrupt
    model: str
    priority: Priority
    def __init__(self, inputs: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., params: _Optional[_Mapping[str, _chunk_pb2.ValueMap]] = ..., request_id: _Optional[str] = ..., entry: _Optional[str] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., interrupt: _Optional[_Union[Interrupt, _Mapping]] = ..., model: _Optional[str] = ..., priority: _Optional[_Union[Priority, str]] = ...) -> None: ...

class Interrupt(_message.Message):
    __slots__ = ("turn", "heard")
    TURN_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    turn: int
    heard: str
    def __init__(self, turn: _Optional[int] = ..., heard: _Optional[str] = ...) -> None: ...

class ConverseResponse(_message.Message):
    __slots__ = ("request_id", "chunks", "fragment", "summary")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    chunks: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    fragment: _chunk_pb2.Fragment
    summary: Summary
    def __init__(self, request_id: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("stages", "duration_seconds")
    STAGES_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    stages: _containers.RepeatedCompositeFieldContainer[StageSummary]
    duration_seconds: float
    def __init__(self, stages: _Optional[_Iterable[_Union[StageSummary, _Mapping]]] = ..., duration_seconds: _Optional[float] = ...) -> None: ...

class StageSummary(_message.Message):
    __slots__ = ("stage", "input_tokens", "output_tokens", "chunks", "start_seconds", "queue_seconds", "first_chunk_seconds", "duration_seconds", "audio_seconds", "audio_underruns", "working_seconds", "cached_tokens", "context_tokens")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AUDIO_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AUDIO_UNDERRUNS_FIELD_NUMBER: _ClassVar[int]
    WORKING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    input_tokens: int
    output_tokens: int
    chunks: int
    start_seconds: float
    queue_seconds: float
    first_chunk_seconds: float
    duration_seconds: float
    audio_seconds: float
    audio_underruns: int
    working_seconds: float
    cached_tokens: int
    context_tokens: int
    def __init__(self, stage: _Optional[str] = ..., input_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., chunks: _Optional[int] = ..., start_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., first_chunk_seconds: _Optional[float] = ..., duration_seconds: _Optional[float] = ..., audio_seconds: _Optional[float] = ..., audio_underruns: _Optional[int] = ..., working_seconds: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., context_tokens: _Optional[int] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("cancelled",)
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    cancelled: bool
    def __init__(self, cancelled: _Optional[bool] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("name", "stages", "edges", "http_address", "pipelines")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    HTTP_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PIPELINES_FIELD_NUMBER: _ClassVar[int]
    name: str
    stages: _containers.RepeatedCompositeFieldContainer[StageDescription]
    edges: _containers.RepeatedCompositeFieldContainer[EdgeDescription]
    http_address: str
    pipelines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[StageDescription, _Mapping]]] = ..., edges: _Optional[_Iterable[_Union[EdgeDescription, _Mapping]]] = ..., http_address: _Optional[str] = ..., pipelines: _Optional[_Iterable[str]] = ...) -> None: ...

class StageDescription(_message.Message):
    __slots__ = ("name", "output", "params", "replicas")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    name: str
    output: str
    params: _containers.RepeatedCompositeFieldContainer[ParamDescription]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaDescription]
    def __init__(self, name: _Optional[str] = ..., output: _Optional[str] = ..., params: _Optional[_Iterable[_Union[ParamDescription, _Mapping]]] = ..., replicas: _Optional[_Iterable[_Union[ReplicaDescription, _Mapping]]] = ...) -> None: ...

class ParamDescription(_message.Message):
    __slots__ = ("name", "type", "default_value", "description", "choices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    default_value: _chunk_pb2.Value
    description: str
    choices: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Value]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., default_value: _Optional[_Union[_chunk_pb2.Value, _Mapping]] = ..., description: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[_chunk_pb2.Value, _Mapping]]] = ...) -> None: ...

class ReplicaDescription(_message.Message):
    __slots__ = ("address", "pid", "state", "active_requests", "waiting_requests", "detail", "http_address", "fingerprint", "host")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    HTTP_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    address: str
    pid: int
    state: str
    active_requests: int
    waiting_requests: int
    detail: str
    http_address: str
    fingerprint: str
    host: str
    def __init__(self, address: _Optional[str] = ..., pid: _Optional[int] = ..., state: _Optional[str] = ..., active_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., detail: _Optional[str] = ..., http_address: _Optional[str] = ..., fingerprint: _Optional[str] = ..., host: _Optional[str] = ...) -> None: ...

class EdgeDescription(_message.Message):
    __slots__ = ("source", "target")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...
