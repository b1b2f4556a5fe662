"""Stands between the callers of a local port and that port, to record and to change what passes."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self._server, self._port = socket.create_server(("127.0.0.1", 0)), port
        self.address = self._server.getsockname()
        self.streams = []  # for each connection, what the caller sent and what it was sent
        self.change = None  # gets the callers' next bytes, and returns those to pass on
        self.changed_bytes = 0  # how many it gets, once
        threading.Thread(target=self._accept, daemon=True).start()

    def change_next(self, size, change):
        self.change, self.changed_bytes = change, size

    def saw(self, text):
        return any(text in stream for pair in self.streams for stream in pair)

    def close(self):
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._server.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self.streams.append(pair := (bytearray(), bytearray()))
                for side in (0, 1):
                    ends[side].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = ends[side], ends[1 - side], pair[side], side == 0
                    threading.Thread(target=self._pass_on, args=arguments, daemon=True).start()

    def _pass_on(self, source, target, stream, from_caller):
        with contextlib.suppress(OSError):
            while source.recv(1, socket.MSG_PEEK):
                size, change = (self.changed_bytes, self.change) if from_caller else (0, None)
                if change:
                    self.change = None
                data = source.recv(size, socket.MSG_WAITALL) if change else source.recv(1 << 20)
                stream += data
                target.sendall(change(data) if change else data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
