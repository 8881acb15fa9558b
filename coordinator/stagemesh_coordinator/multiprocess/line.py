"""Calls between the hub and a front, over a pair of sockets that no other process has."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import logging
import pickle
import socket
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError

log = logging.getLogger(__name__)

# A number, a function's name and its arguments. Number 0 wants no answer, and an answer no name.
Message = tuple[int, str, Any]
_LENGTH_BYTES = 8
_MENTION_SECONDS = 0.01


class Line:
    """Each end calls the functions that the other serves. They begin in the order of the calls."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._functions: dict[str, Callable[..., Any]] = {}
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._unsent: list[Message] = []
        self._writer: asyncio.StreamWriter | None = None
        self._is_over = self._is_flush_due = False

    def serve(self, *functions: Callable[..., Any]) -> None:
        self._functions |= {each.__name__: each for each in functions}

    def tell(self, name: str, *arguments: Any) -> None:
        self._send((0, name, arguments))

    def mention(self, name: str, *arguments: Any) -> None:
        """As `tell`, but it waits a moment for company, so that the other is woken less often."""
        if not self._unsent:
            asyncio.get_running_loop().call_later(_MENTION_SECONDS, self._flush)
        self._unsent.append((0, name, arguments))

    async def ask(self, name: str, *arguments: Any) -> Any:
        """Raises the function's MeshError. The answer of a process that has gone is None."""
        if self._is_over:
            return None
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self._send((number, name, arguments))
        try:
            return _result(await self._asked[number])
        finally:
            del self._asked[number]

    async def run(self) -> None:
        """Returns when the other process has gone."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        self._flush()
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                    self._receive(pickle.loads(await reader.readexactly(size)))
        finally:
            self._is_over = True
            self._writer.transport.abort()
            self._receive([(number, "", None) for number in self._asked])

    def _receive(self, messages: list[Message]) -> None:
        for number, name, content in messages:
            if name:
                self._call(number, name, content)
            elif (asked := self._asked.get(number)) and not asked.done():
                asked.set_result(content)

    def _call(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = self._functions[name](*arguments)
        except Exception as error:
            result = _failure(error)
        if inspect.iscoroutine(result):
            self._answering.add(task := asyncio.create_task(self._answer(number, result)))
            task.add_done_callback(self._answering.remove)
        elif number:
            self._send((number, "", result))

    async def _answer(self, number: int, work: Awaitable[Any]) -> None:
        try:
            result = await work
        except Exception as error:
            result = _failure(error)
        self._send((number, "", result))

    def _send(self, message: Message) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._writer and self._unsent:
            messages, self._unsent = self._unsent, []
            if not self._writer.is_closing():
                self._writer.writelines(_framed(messages))


class BlockingLine:
    """A front's way to the hub for code that cannot await, on any thread.

    The hub answers such calls from memory, and never blocks on a front.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._questions: SimpleQueue[tuple[bytes, SimpleQueue[bytes]]] = SimpleQueue()
        threading.Thread(target=self._carry, args=[connection], daemon=True).start()

    def ask(self, name: str, *arguments: Any) -> Any:
        answer: SimpleQueue[bytes] = SimpleQueue()
        self._questions.put((b"".join(_framed([(1, name, arguments)])), answer))
        return _result(pickle.loads(answer.get())[0][2])

    def _carry(self, connection: socket.socket) -> None:
        """Work on a `bulk` thread can be stopped anywhere, and would leave half an exchange."""
        answers = connection.makefile("rb")
        while True:
            question, answer = self._questions.get()
            try:
                connection.sendall(question)
                answer.put(answers.read(int.from_bytes(answers.read(_LENGTH_BYTES))))
            except OSError:  # The hub has gone, and this process is about to.
                answer.put(b"")


def _framed(messages: list[Message]) -> tuple[bytes, bytes]:
    data = pickle.dumps(messages)
    return len(data).to_bytes(_LENGTH_BYTES), data


def _failure(error: Exception) -> MeshError:
    if isinstance(error, MeshError):
        return error
    log.error("a call from another of the coordinator's processes failed", exc_info=error)
    return MeshError(StatusCode.INTERNAL, "the server failed; its log has the cause")


def _result(answer: Any) -> Any:
    if isinstance(answer, MeshError):
        raise answer
    return answer
