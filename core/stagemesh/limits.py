"""The fixed limits. Each is far above real use, and its refusal names it."""

KIB = 1 << 10
MIB = 1 << 20

MAX_CHUNK_BYTES = 1024 * MIB
# What a server accepts in one message. A larger chunk comes in fragments.
MAX_MESSAGE_BYTES = 128 * MIB
MAX_TENSOR_RANK = 32
# Protobuf parsers stop at 100 levels, and one level of a map takes three.
MAX_NESTING = 24
# Of one JSON document. Each costs Python far more memory and time than its bytes say.
MAX_VALUES = 1 << 20
# The same for a protobuf message, in which a value is a field around a field.
MAX_FIELDS = 2 * MAX_VALUES
# The pace that a client has to keep up, once it has begun to send something.
MIN_BYTES_PER_SECOND = 1 * KIB
MAX_PARAMS_BYTES = 1 * MIB
# Beside that, for the params that a stage declares as bytes. It is OpenAI's limit for a voice.
MAX_PARAM_FILES_BYTES = 10 * MIB
MAX_OUTPUTS = 1024
MAX_REQUEST_ID_LENGTH = 128
MAX_HEARD_BYTES = 1 * MIB
MAX_TURN_MEDIA_BYTES = 512 * MIB
# No tokenizer has longer tokens, so more text than this for each token of a context cannot fit.
MAX_TOKEN_CHARACTERS = 256
