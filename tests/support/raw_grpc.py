"""A gRPC client made of HTTP/2 frames, which can stop where no library would."""

import contextlib
import socket
import struct
import threading

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END = _ACK = 1
_INITIAL_WINDOW, _DEFAULT_WINDOW, _FRAME_BYTES = 4, 65535, 16384


def connect(address, tls=None):
    host, port = address.rsplit(":", 1)
    plain = socket.create_connection((host, int(port)), 30)
    return tls.wrap_socket(plain, server_hostname=host) if tls else plain


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def greeting(window=_DEFAULT_WINDOW):
    return PREFACE + frame(SETTINGS, payload=struct.pack(">HI", _INITIAL_WINDOW, window))


def opening(stream, path, token=""):
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    if token:
        headers["authorization"] = f"Bearer {token}"
    fields = (f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    return frame(HEADERS, 4, stream, "".join(fields).encode())


def message(data, size=None):
    """`size` is what its prefix promises."""
    return struct.pack(">BI", 0, len(data) if size is None else size) + data


class RawGrpc:
    """Answers pings and keeps to flow control, so only its calls are at fault."""

    def __init__(self, address, token="", window=_DEFAULT_WINDOW):
        self._socket, self._token = connect(address), token
        self._socket.settimeout(None)
        self._changed, self._writing = threading.Condition(), threading.Lock()
        self._initial, self._credit = _DEFAULT_WINDOW, {0: 0}
        # The trailers of each stream that is over. gRPC writes its message there as plain text.
        self.ended = {}
        self.is_closed = False
        self._write(greeting(window))
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, path):
        stream = 2 * len(self._credit) - 1
        self._credit[stream] = 0
        self._write(opening(stream, path, self._token))
        return stream

    def send(self, stream, data):
        """False if the server ended the call first."""

        def room():
            return min(self._credit[0] + _DEFAULT_WINDOW, self._credit[stream] + self._initial)

        data = memoryview(data)
        while data:
            with self._changed:
                self._changed.wait_for(lambda: self.is_over(stream) or room() > 0)
                if self.is_over(stream):
                    return False
                size = min(room(), len(data), _FRAME_BYTES)
                self._credit[0] -= size
                self._credit[stream] -= size
            self._write(frame(DATA, 0, stream, data[:size]))
            data = data[size:]
        return True

    def grant(self, stream, size):
        self._write(frame(WINDOW_UPDATE, 0, stream, size.to_bytes(4)))

    def cancel(self, stream):
        self._write(frame(RESET, 0, stream, (8).to_bytes(4)))

    def is_over(self, stream):
        return self.is_closed or stream in self.ended

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _write(self, data):
        with self._writing, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def _read(self):
        with contextlib.suppress(OSError), self._socket.makefile("rb") as file:
            while len(head := file.read(9)) == 9:
                kind, flags, stream = struct.unpack(">BBI", head[3:])
                payload = file.read(int.from_bytes(head[:3]))
                if kind == PING and not flags & _ACK:
                    self._write(frame(PING, _ACK, 0, payload))
                with self._changed:
                    self._take(kind, flags, stream, payload)
                    self._changed.notify_all()
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _take(self, kind, flags, stream, payload):
        if kind == SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._initial = settings.get(_INITIAL_WINDOW, self._initial)
            self._write(frame(SETTINGS, _ACK))
        elif kind == WINDOW_UPDATE:
            self._credit[stream] += int.from_bytes(payload)
        elif kind == RESET or (kind == HEADERS and flags & _END):
            self.ended.setdefault(stream, payload)
