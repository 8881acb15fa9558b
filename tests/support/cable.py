"""A TCP proxy on loopback whose connections can be made to go silent, as a cut cable's do."""

import contextlib
import socket
import threading


class Cable:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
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
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                cut = threading.Event()
                if self.cut_new:
                    cut.set()
                self.cuts.append(cut)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_pump, args=(*ends, cut), daemon=True).start()

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _pump(source, sink, cut):
    with contextlib.suppress(OSError):
        while (data := source.recv(1 << 16)) and not cut.is_set():
            sink.sendall(data)
    if not cut.is_set():
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
