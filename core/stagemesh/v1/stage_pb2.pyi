from stagemesh.v1 import chunk_pb2 as _chunk_pb2
from stagemesh.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CallRequest(_message.Message):
    __slots__ = ("inputs", "params")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.Value, _Mapping]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    params: _containers.MessageMap[str, _chunk_pb2.Value]
    def __init__(self, inputs: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., params: _Optional[_Mapping[str, _chunk_pb2.Value]] = ...) -> None: ...

class CallResponse(_message.Message):
    __slots__ = ("request_id", "chunks", "fragment", "summary")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    chunks: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Chunk]
    fragment: _chunk_pb2.Fragment
    summary: _mesh_pb2.Summary
    def __init__(self, request_id: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[_chunk_pb2.Chunk, _Mapping]]] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., summary: _Optional[_Union[_mesh_pb2.Summary, _Mapping]] = ...) -> None: ...

class EncodedResponse(_message.Message):
    __slots__ = ("request_id", "chunks", "fragment", "summary")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    chunks: _containers.RepeatedScalarFieldContainer[bytes]
    fragment: _chunk_pb2.Fragment
    summary: _mesh_pb2.Summary
    def __init__(self, request_id: _Optional[str] = ..., chunks: _Optional[_Iterable[bytes]] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., summary: _Optional[_Union[_mesh_pb2.Summary, _Mapping]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("stage", "fingerprint", "replica", "params", "tasks", "message_parts", "takes_files")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_PARTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_FILES_FIELD_NUMBER: _ClassVar[int]
    stage: str
    fingerprint: str
    replica: _mesh_pb2.ReplicaDescription
    params: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.ParamDescription]
    tasks: _containers.RepeatedScalarFieldContainer[str]
    message_parts: _containers.RepeatedScalarFieldContainer[str]
    takes_files: bool
    def __init__(self, stage: _Optional[str] = ..., fingerprint: _Optional[str] = ..., replica: _Optional[_Union[_mesh_pb2.ReplicaDescription, _Mapping]] = ..., params: _Optional[_Iterable[_Union[_mesh_pb2.ParamDescription, _Mapping]]] = ..., tasks: _Optional[_Iterable[str]] = ..., message_parts: _Optional[_Iterable[str]] = ..., takes_files: _Optional[bool] = ...) -> None: ...

class LinkRequest(_message.Message):
    __slots__ = ("frames", "hello", "wants_receipt", "receipts")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    hello: Hello
    wants_receipt: bool
    receipts: int
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., wants_receipt: _Optional[bool] = ..., receipts: _Optional[int] = ...) -> None: ...

class LinkResponse(_message.Message):
    __slots__ = ("frames", "welcome", "wants_receipt", "receipts")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    welcome: Welcome
    wants_receipt: bool
    receipts: int
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., wants_receipt: _Optional[bool] = ..., receipts: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("source", "session", "pool", "shortcut")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    source: str
    session: int
    pool: PoolOffer
    shortcut: ShortcutOffer
    def __init__(self, source: _Optional[str] = ..., session: _Optional[int] = ..., pool: _Optional[_Union[PoolOffer, _Mapping]] = ..., shortcut: _Optional[_Union[ShortcutOffer, _Mapping]] = ...) -> None: ...

class ShortcutOffer(_message.Message):
    __slots__ = ("name", "secret")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    secret: bytes
    def __init__(self, name: _Optional[bytes] = ..., secret: _Optional[bytes] = ...) -> None: ...

class PoolOffer(_message.Message):
    __slots__ = ("pid", "fd", "nonce")
    PID_FIELD_NUMBER: _ClassVar[int]
    FD_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    fd: int
    nonce: bytes
    def __init__(self, pid: _Optional[int] = ..., fd: _Optional[int] = ..., nonce: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("pool_accepted", "shortcut_accepted", "leases_accepted")
    POOL_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    LEASES_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    pool_accepted: bool
    shortcut_accepted: bool
    leases_accepted: bool
    def __init__(self, pool_accepted: _Optional[bool] = ..., shortcut_accepted: _Optional[bool] = ..., leases_accepted: _Optional[bool] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("key", "open", "elapsed_seconds", "blocks", "chunks", "fragment", "credit", "stop", "reports", "end", "failure", "cancel", "released", "status", "lost_link", "interrupt", "cuda_offer", "cuda_accepted", "cuda_released", "call", "listener", "cuda_returnable", "cuda_withdrawn", "copies_wanted")
    KEY_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LOST_LINK_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    CUDA_OFFER_FIELD_NUMBER: _ClassVar[int]
    CUDA_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CUDA_RELEASED_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    LISTENER_FIELD_NUMBER: _ClassVar[int]
    CUDA_RETURNABLE_FIELD_NUMBER: _ClassVar[int]
    CUDA_WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    COPIES_WANTED_FIELD_NUMBER: _ClassVar[int]
    key: int
    open: bytes
    elapsed_seconds: float
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    chunks: _containers.RepeatedScalarFieldContainer[bytes]
    fragment: _chunk_pb2.Fragment
    credit: int
    stop: bool
    reports: _containers.RepeatedScalarFieldContainer[bytes]
    end: bool
    failure: Failure
    cancel: bool
    released: _containers.RepeatedScalarFieldContainer[int]
    status: StatusResponse
    lost_link: LostLink
    interrupt: _mesh_pb2.Interrupt
    cuda_offer: CudaOffer
    cuda_accepted: bool
    cuda_released: _containers.RepeatedScalarFieldContainer[int]
    call: ClientCall
    listener: Listener
    cuda_returnable: bool
    cuda_withdrawn: bool
    copies_wanted: bool
    def __init__(self, key: _Optional[int] = ..., open: _Optional[bytes] = ..., elapsed_seconds: _Optional[float] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., chunks: _Optional[_Iterable[bytes]] = ..., fragment: _Optional[_Union[_chunk_pb2.Fragment, _Mapping]] = ..., credit: _Optional[int] = ..., stop: _Optional[bool] = ..., reports: _Optional[_Iterable[bytes]] = ..., end: _Optional[bool] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., cancel: _Optional[bool] = ..., released: _Optional[_Iterable[int]] = ..., status: _Optional[_Union[StatusResponse, _Mapping]] = ..., lost_link: _Optional[_Union[LostLink, _Mapping]] = ..., interrupt: _Optional[_Union[_mesh_pb2.Interrupt, _Mapping]] = ..., cuda_offer: _Optional[_Union[CudaOffer, _Mapping]] = ..., cuda_accepted: _Optional[bool] = ..., cuda_released: _Optional[_Iterable[int]] = ..., call: _Optional[_Union[ClientCall, _Mapping]] = ..., listener: _Optional[_Union[Listener, _Mapping]] = ..., cuda_returnable: _Optional[bool] = ..., cuda_withdrawn: _Optional[bool] = ..., copies_wanted: _Optional[bool] = ...) -> None: ...

class Listener(_message.Message):
    __slots__ = ("slack_seconds",)
    SLACK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    slack_seconds: float
    def __init__(self, slack_seconds: _Optional[float] = ...) -> None: ...

class ClientCall(_message.Message):
    __slots__ = ("request", "traceparent", "timeout_seconds")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request: _mesh_pb2.GenerateRequest
    traceparent: str
    timeout_seconds: float
    def __init__(self, request: _Optional[_Union[_mesh_pb2.GenerateRequest, _Mapping]] = ..., traceparent: _Optional[str] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class CudaOffer(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    def __init__(self, handle: _Optional[bytes] = ...) -> None: ...

class LostLink(_message.Message):
    __slots__ = ("address", "reason")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    address: str
    reason: str
    def __init__(self, address: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("request_id", "route", "traceparent", "params", "priority", "caller")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.ValueMap
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.ValueMap, _Mapping]] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    route: bytes
    traceparent: str
    params: _containers.MessageMap[str, _chunk_pb2.ValueMap]
    priority: _mesh_pb2.Priority
    caller: int
    def __init__(self, request_id: _Optional[str] = ..., route: _Optional[bytes] = ..., traceparent: _Optional[str] = ..., params: _Optional[_Mapping[str, _chunk_pb2.ValueMap]] = ..., priority: _Optional[_Union[_mesh_pb2.Priority, str]] = ..., caller: _Optional[int] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("hops",)
    HOPS_FIELD_NUMBER: _ClassVar[int]
    hops: _containers.RepeatedCompositeFieldContainer[Hop]
    def __init__(self, hops: _Optional[_Iterable[_Union[Hop, _Mapping]]] = ...) -> None: ...

class Hop(_message.Message):
    __slots__ = ("stage", "address", "session", "sources", "output", "server_name")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SERVER_NAME_FIELD_NUMBER: _ClassVar[int]
    stage: str
    address: str
    session: int
    sources: _containers.RepeatedScalarFieldContainer[str]
    output: str
    server_name: str
    def __init__(self, stage: _Optional[str] = ..., address: _Optional[str] = ..., session: _Optional[int] = ..., sources: _Optional[_Iterable[str]] = ..., output: _Optional[str] = ..., server_name: _Optional[str] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("chunk", "offset", "size", "cuda", "leased")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    chunk: int
    offset: int
    size: int
    cuda: bool
    leased: bool
    def __init__(self, chunk: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., cuda: _Optional[bool] = ..., leased: _Optional[bool] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("summary", "traffic")
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    summary: _mesh_pb2.StageSummary
    traffic: _containers.RepeatedCompositeFieldContainer[Traffic]
    def __init__(self, summary: _Optional[_Union[_mesh_pb2.StageSummary, _Mapping]] = ..., traffic: _Optional[_Iterable[_Union[Traffic, _Mapping]]] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("target", "transport", "size")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    target: str
    transport: str
    size: int
    def __init__(self, target: _Optional[str] = ..., transport: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "stage", "param", "retry_after_seconds")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PARAM_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    stage: str
    param: str
    retry_after_seconds: float
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., stage: _Optional[str] = ..., param: _Optional[str] = ..., retry_after_seconds: _Optional[float] = ...) -> None: ...
