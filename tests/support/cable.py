"""A TCP proxy on loopback whose connections can be slow, or go silent as a cut cable's do."""

import contextlib
import queue
import socket
import threading
import time

_PIECE = 1 << 12


class Cable:
    """With a `rate` in bytes a second, each way takes in `buffer` bytes ahead of what it passes."""

    def __init__(self, target, rate=None, buffer=1 << 20):
        host, port = target.rsplit(":", 1)
        self.target = (host, int(port))
        self._rate, self._buffer = rate, buffer
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cut_new = False
        # One flag per connection, oldest first. Setting it cuts that connection.
        self.cuts = []
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self.target)
                except OSError:
                    near.close()
                    continue
                cut = threading.Event()
                if self.cut_new:
                    cut.set()
                self.cuts.append(cut)
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    read = self._slowly(source) if self._rate else source.recv
                    threading.Thread(target=_pump, args=(read, sink, cut), daemon=True).start()

    def _slowly(self, source):
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        pieces = queue.Queue(self._buffer // _PIECE)

        def fill():
            with contextlib.suppress(OSError):
                while data := source.recv(_PIECE):
                    pieces.put(data)
            pieces.put(b"")

        def read(_):
            nonlocal due
            # While data waits, what a busy machine oversleeps is made up, so that the rate holds.
            catch_up = 0 if pieces.empty() else 0.5
            data = pieces.get()
            due = max(due, time.monotonic() - catch_up) + len(data) / self._rate
            time.sleep(max(0, due - time.monotonic()))
            return data

        due = time.monotonic()
        threading.Thread(target=fill, daemon=True).start()
        return read

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _pump(read, sink, cut):
    with contextlib.suppress(OSError):
        while (data := read(1 << 16)) and not cut.is_set():
            sink.sendall(data)
    if not cut.is_set():
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
