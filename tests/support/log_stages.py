"""A stage that puts its client's text into the log in every way that there is."""

import logging
import threading
import warnings

from stagemesh import Chunk, Param

log = logging.getLogger("mine")


class Dying:
    def __init__(self, text):
        self.text = text

    def __del__(self):
        raise ValueError(self.text)


def fail(text):
    raise ValueError(text)


async def careless(request):
    text = "".join([chunk.text async for chunk in request.inputs])
    text = text.replace("SURROGATE", "\ud800")  # Protobuf carries none, but JSON does.
    log.warning("got %s", text)
    log.warning("%d", text)
    warnings.warn(text, stacklevel=1)
    thread = threading.Thread(target=fail, args=(text,))
    thread.start()
    thread.join()
    Dying(text)
    yield Chunk(text="logged")
    try:
        fail(text)
    except ValueError as error:
        error.add_note(text)
        raise RuntimeError(text) from error


careless.params = {"known": Param(int, 0)}
