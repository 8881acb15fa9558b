from stagemesh.v1 import chunk_pb2 as _chunk_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TalkRequest(_message.Message):
    __slots__ = ("tag", "start", "update", "audio", "commit", "clear", "add", "delete", "truncate", "respond", "cancel", "interrupt")
    class Empty(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Start(_message.Message):
        __slots__ = ("model", "transcribe_only", "settings")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TRANSCRIBE_ONLY_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        model: str
        transcribe_only: bool
        settings: CallSettings
        def __init__(self, model: _Optional[str] = ..., transcribe_only: _Optional[bool] = ..., settings: _Optional[_Union[CallSettings, _Mapping]] = ...) -> None: ...
    class Item(_message.Message):
        __slots__ = ("id", "role", "content", "call_id", "name")
        ID_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        CONTENT_FIELD_NUMBER: _ClassVar[int]
        CALL_ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        id: str
        role: str
        content: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.Part]
        call_id: str
        name: str
        def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., content: _Optional[_Iterable[_Union[_chunk_pb2.Part, _Mapping]]] = ..., call_id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...
    class Add(_message.Message):
        __slots__ = ("item", "previous_item_id")
        ITEM_FIELD_NUMBER: _ClassVar[int]
        PREVIOUS_ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        item: TalkRequest.Item
        previous_item_id: str
        def __init__(self, item: _Optional[_Union[TalkRequest.Item, _Mapping]] = ..., previous_item_id: _Optional[str] = ...) -> None: ...
    class Delete(_message.Message):
        __slots__ = ("item_id",)
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        def __init__(self, item_id: _Optional[str] = ...) -> None: ...
    class Truncate(_message.Message):
        __slots__ = ("item_id", "audio_end_ms")
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        AUDIO_END_MS_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        audio_end_ms: int
        def __init__(self, item_id: _Optional[str] = ..., audio_end_ms: _Optional[int] = ...) -> None: ...
    class Respond(_message.Message):
        __slots__ = ("answer", "aside")
        ANSWER_FIELD_NUMBER: _ClassVar[int]
        ASIDE_FIELD_NUMBER: _ClassVar[int]
        answer: AnswerSettings
        aside: bool
        def __init__(self, answer: _Optional[_Union[AnswerSettings, _Mapping]] = ..., aside: _Optional[bool] = ...) -> None: ...
    class Cancel(_message.Message):
        __slots__ = ("answer_id",)
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        def __init__(self, answer_id: _Optional[str] = ...) -> None: ...
    TAG_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    ADD_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    RESPOND_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    tag: str
    start: TalkRequest.Start
    update: CallSettings
    audio: _chunk_pb2.Audio
    commit: TalkRequest.Empty
    clear: TalkRequest.Empty
    add: TalkRequest.Add
    delete: TalkRequest.Delete
    truncate: TalkRequest.Truncate
    respond: TalkRequest.Respond
    cancel: TalkRequest.Cancel
    interrupt: TalkRequest.Empty
    def __init__(self, tag: _Optional[str] = ..., start: _Optional[_Union[TalkRequest.Start, _Mapping]] = ..., update: _Optional[_Union[CallSettings, _Mapping]] = ..., audio: _Optional[_Union[_chunk_pb2.Audio, _Mapping]] = ..., commit: _Optional[_Union[TalkRequest.Empty, _Mapping]] = ..., clear: _Optional[_Union[TalkRequest.Empty, _Mapping]] = ..., add: _Optional[_Union[TalkRequest.Add, _Mapping]] = ..., delete: _Optional[_Union[TalkRequest.Delete, _Mapping]] = ..., truncate: _Optional[_Union[TalkRequest.Truncate, _Mapping]] = ..., respond: _Optional[_Union[TalkRequest.Respond, _Mapping]] = ..., cancel: _Optional[_Union[TalkRequest.Cancel, _Mapping]] = ..., interrupt: _Optional[_Union[TalkRequest.Empty, _Mapping]] = ...) -> None: ...

class CallSettings(_message.Message):
    __slots__ = ("answer", "turn_detection", "transcription", "retention")
    class TurnDetection(_message.Message):
        __slots__ = ("enabled", "threshold", "prefix_padding_ms", "silence_ms", "semantic", "max_silence_ms", "idle_timeout_ms", "answers", "interrupts", "early_start")
        ENABLED_FIELD_NUMBER: _ClassVar[int]
        THRESHOLD_FIELD_NUMBER: _ClassVar[int]
        PREFIX_PADDING_MS_FIELD_NUMBER: _ClassVar[int]
        SILENCE_MS_FIELD_NUMBER: _ClassVar[int]
        SEMANTIC_FIELD_NUMBER: _ClassVar[int]
        MAX_SILENCE_MS_FIELD_NUMBER: _ClassVar[int]
        IDLE_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
        ANSWERS_FIELD_NUMBER: _ClassVar[int]
        INTERRUPTS_FIELD_NUMBER: _ClassVar[int]
        EARLY_START_FIELD_NUMBER: _ClassVar[int]
        enabled: bool
        threshold: float
        prefix_padding_ms: int
        silence_ms: int
        semantic: bool
        max_silence_ms: int
        idle_timeout_ms: int
        answers: bool
        interrupts: bool
        early_start: bool
        def __init__(self, enabled: _Optional[bool] = ..., threshold: _Optional[float] = ..., prefix_padding_ms: _Optional[int] = ..., silence_ms: _Optional[int] = ..., semantic: _Optional[bool] = ..., max_silence_ms: _Optional[int] = ..., idle_timeout_ms: _Optional[int] = ..., answers: _Optional[bool] = ..., interrupts: _Optional[bool] = ..., early_start: _Optional[bool] = ...) -> None: ...
    class Transcription(_message.Message):
        __slots__ = ("enabled", "options")
        class OptionsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _chunk_pb2.Value
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.Value, _Mapping]] = ...) -> None: ...
        ENABLED_FIELD_NUMBER: _ClassVar[int]
        OPTIONS_FIELD_NUMBER: _ClassVar[int]
        enabled: bool
        options: _containers.MessageMap[str, _chunk_pb2.Value]
        def __init__(self, enabled: _Optional[bool] = ..., options: _Optional[_Mapping[str, _chunk_pb2.Value]] = ...) -> None: ...
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    TURN_DETECTION_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPTION_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    answer: AnswerSettings
    turn_detection: CallSettings.TurnDetection
    transcription: CallSettings.Transcription
    retention: float
    def __init__(self, answer: _Optional[_Union[AnswerSettings, _Mapping]] = ..., turn_detection: _Optional[_Union[CallSettings.TurnDetection, _Mapping]] = ..., transcription: _Optional[_Union[CallSettings.Transcription, _Mapping]] = ..., retention: _Optional[float] = ...) -> None: ...

class AnswerSettings(_message.Message):
    __slots__ = ("instructions", "spoken", "voice", "speed", "options", "params")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.Value, _Mapping]] = ...) -> None: ...
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _chunk_pb2.ValueMap
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_chunk_pb2.ValueMap, _Mapping]] = ...) -> None: ...
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    SPOKEN_FIELD_NUMBER: _ClassVar[int]
    VOICE_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    instructions: str
    spoken: bool
    voice: str
    speed: float
    options: _containers.MessageMap[str, _chunk_pb2.Value]
    params: _containers.MessageMap[str, _chunk_pb2.ValueMap]
    def __init__(self, instructions: _Optional[str] = ..., spoken: _Optional[bool] = ..., voice: _Optional[str] = ..., speed: _Optional[float] = ..., options: _Optional[_Mapping[str, _chunk_pb2.Value]] = ..., params: _Optional[_Mapping[str, _chunk_pb2.ValueMap]] = ...) -> None: ...

class TalkResponse(_message.Message):
    __slots__ = ("tag", "started", "accepted", "problem", "speech_started", "speech_stopped", "timed_out", "item_added", "transcript", "answer_started", "text", "audio", "tool_call", "answer_ended", "truncated")
    class Started(_message.Message):
        __slots__ = ("model",)
        MODEL_FIELD_NUMBER: _ClassVar[int]
        model: str
        def __init__(self, model: _Optional[str] = ...) -> None: ...
    class Accepted(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Error(_message.Message):
        __slots__ = ("code", "message", "param")
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        PARAM_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        param: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., param: _Optional[str] = ...) -> None: ...
    class Problem(_message.Message):
        __slots__ = ("error",)
        ERROR_FIELD_NUMBER: _ClassVar[int]
        error: TalkResponse.Error
        def __init__(self, error: _Optional[_Union[TalkResponse.Error, _Mapping]] = ...) -> None: ...
    class Moment(_message.Message):
        __slots__ = ("item_id", "ms")
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        MS_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        ms: int
        def __init__(self, item_id: _Optional[str] = ..., ms: _Optional[int] = ...) -> None: ...
    class ItemAdded(_message.Message):
        __slots__ = ("item_id",)
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        def __init__(self, item_id: _Optional[str] = ...) -> None: ...
    class Transcript(_message.Message):
        __slots__ = ("item_id", "part", "text", "error")
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        part: int
        text: str
        error: TalkResponse.Error
        def __init__(self, item_id: _Optional[str] = ..., part: _Optional[int] = ..., text: _Optional[str] = ..., error: _Optional[_Union[TalkResponse.Error, _Mapping]] = ...) -> None: ...
    class AnswerStarted(_message.Message):
        __slots__ = ("answer_id",)
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        def __init__(self, answer_id: _Optional[str] = ...) -> None: ...
    class Text(_message.Message):
        __slots__ = ("answer_id", "item_id", "text")
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        item_id: str
        text: str
        def __init__(self, answer_id: _Optional[str] = ..., item_id: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...
    class Sound(_message.Message):
        __slots__ = ("answer_id", "item_id", "audio")
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        AUDIO_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        item_id: str
        audio: _chunk_pb2.Audio
        def __init__(self, answer_id: _Optional[str] = ..., item_id: _Optional[str] = ..., audio: _Optional[_Union[_chunk_pb2.Audio, _Mapping]] = ...) -> None: ...
    class ToolCall(_message.Message):
        __slots__ = ("answer_id", "item_id", "call_id", "name", "arguments")
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        CALL_ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        item_id: str
        call_id: str
        name: str
        arguments: str
        def __init__(self, answer_id: _Optional[str] = ..., item_id: _Optional[str] = ..., call_id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...
    class AnswerEnded(_message.Message):
        __slots__ = ("answer_id", "status", "reason", "error", "input_tokens", "cached_tokens", "output_tokens")
        ANSWER_ID_FIELD_NUMBER: _ClassVar[int]
        STATUS_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
        CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
        answer_id: str
        status: str
        reason: str
        error: TalkResponse.Error
        input_tokens: int
        cached_tokens: int
        output_tokens: int
        def __init__(self, answer_id: _Optional[str] = ..., status: _Optional[str] = ..., reason: _Optional[str] = ..., error: _Optional[_Union[TalkResponse.Error, _Mapping]] = ..., input_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ...) -> None: ...
    class Truncated(_message.Message):
        __slots__ = ("item_id", "ms", "text")
        ITEM_ID_FIELD_NUMBER: _ClassVar[int]
        MS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        item_id: str
        ms: int
        text: str
        def __init__(self, item_id: _Optional[str] = ..., ms: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...
    TAG_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SPEECH_STARTED_FIELD_NUMBER: _ClassVar[int]
    SPEECH_STOPPED_FIELD_NUMBER: _ClassVar[int]
    TIMED_OUT_FIELD_NUMBER: _ClassVar[int]
    ITEM_ADDED_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    ANSWER_STARTED_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_FIELD_NUMBER: _ClassVar[int]
    ANSWER_ENDED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    tag: str
    started: TalkResponse.Started
    accepted: TalkResponse.Accepted
    problem: TalkResponse.Problem
    speech_started: TalkResponse.Moment
    speech_stopped: TalkResponse.Moment
    timed_out: TalkResponse.Moment
    item_added: TalkResponse.ItemAdded
    transcript: TalkResponse.Transcript
    answer_started: TalkResponse.AnswerStarted
    text: TalkResponse.Text
    audio: TalkResponse.Sound
    tool_call: TalkResponse.ToolCall
    answer_ended: TalkResponse.AnswerEnded
    truncated: TalkResponse.Truncated
    def __init__(self, tag: _Optional[str] = ..., started: _Optional[_Union[TalkResponse.Started, _Mapping]] = ..., accepted: _Optional[_Union[TalkResponse.Accepted, _Mapping]] = ..., problem: _Optional[_Union[TalkResponse.Problem, _Mapping]] = ..., speech_started: _Optional[_Union[TalkResponse.Moment, _Mapping]] = ..., speech_stopped: _Optional[_Union[TalkResponse.Moment, _Mapping]] = ..., timed_out: _Optional[_Union[TalkResponse.Moment, _Mapping]] = ..., item_added: _Optional[_Union[TalkResponse.ItemAdded, _Mapping]] = ..., transcript: _Optional[_Union[TalkResponse.Transcript, _Mapping]] = ..., answer_started: _Optional[_Union[TalkResponse.AnswerStarted, _Mapping]] = ..., text: _Optional[_Union[TalkResponse.Text, _Mapping]] = ..., audio: _Optional[_Union[TalkResponse.Sound, _Mapping]] = ..., tool_call: _Optional[_Union[TalkResponse.ToolCall, _Mapping]] = ..., answer_ended: _Optional[_Union[TalkResponse.AnswerEnded, _Mapping]] = ..., truncated: _Optional[_Union[TalkResponse.Truncated, _Mapping]] = ...) -> None: ...
