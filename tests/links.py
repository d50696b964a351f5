"""Proxies on loopback that stand for a thin link, or for a proxy with a limit on a request's size."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET = 0, 1, 3


class Link:
    """Passes everything on. A subclass changes `upload` and `download`, which serve one connection."""

    def __init__(self, target):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def upload(self, client, server):
        while data := client.recv(65536):
            server.sendall(data)

    def download(self, client, server):
        while data := server.recv(65536):
            client.sendall(data)

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                threading.Thread(target=self._serve, args=ends, daemon=True).start()

    def _serve(self, client, server):
        def pump(direction):
            with suppress(OSError):
                direction(client, server)
            for end in (client, server):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        with client, server:
            other = threading.Thread(target=pump, args=[self.download], daemon=True)
            other.start()
            pump(self.upload)
            other.join()


class ThinLink(Link):
    def __init__(self, target, bits_a_second):
        super().__init__(target)
        self._rate, self._wire = bits_a_second, threading.Lock()

    def upload(self, client, server):
        while data := client.recv(512):
            with self._wire:
                time.sleep(8 * len(data) / self._rate)
            server.sendall(data)


class DroppingLink(Link):
    """No connection lives long enough to carry more than so many bytes."""

    def __init__(self, target, most_bytes):
        super().__init__(target)
        self._most_bytes = most_bytes

    def upload(self, client, server):
        left = self._most_bytes
        while left and (data := client.recv(left)):
            server.sendall(data)
            left -= len(data)


class LimitingProxy(Link):
    """Answers a request of more than so many bytes with HTTP's status 413, as nginx does."""

    def __init__(self, target, most_bytes):
        super().__init__(target)
        self._most_bytes, self._writing = most_bytes, threading.Lock()
        self.refused = 0

    def upload(self, client, server):
        server.sendall(client.recv(len(PREFACE), socket.MSG_WAITALL))
        sizes = Counter()
        for kind, stream, frame in frames_from(client):
            was_allowed = sizes[stream] <= self._most_bytes
            sizes[stream] += (len(frame) - 9) * (kind == DATA)
            if was_allowed and sizes[stream] > self._most_bytes:
                self.refused += 1
                server.sendall(frame_of(RESET, 0, stream, (8).to_bytes(4)))
                with self._writing:
                    client.sendall(frame_of(HEADERS, 5, stream, b"\x08\x03413"))
            server.sendall(frame)  # on a stream that was reset, the server only returns its credit

    def download(self, client, server):
        for _, _, frame in frames_from(server):
            with self._writing:
                client.sendall(frame)


def frames_from(end):
    """The kind, the stream and all the bytes of each HTTP/2 frame."""
    while len(head := end.recv(9, socket.MSG_WAITALL)) == 9:
        length = int.from_bytes(head[:3])
        yield (
            head[3],
            int.from_bytes(head[5:]),
            head + (end.recv(length, socket.MSG_WAITALL) if length else b""),
        )


def frame_of(kind, flags, stream, content):
    return len(content).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + content
