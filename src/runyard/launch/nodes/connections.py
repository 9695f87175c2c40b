"""The connections between supervisors. They carry the watchdog's messages, so it needs no file system."""

import contextlib
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from runyard.launch.host.threads import map_in_threads
from runyard.launch.nodes.messages import Lost, Message

Inbox = queue.SimpleQueue[tuple[int, Message]]
"""Messages, each with the node that it came from."""

_KEEP_ALIVE_SECONDS = 1.0
_GREETING_SECONDS = 10.0
_WELCOME = b"+"
_PROBES_AT_ONCE = 128


class Door(NamedTuple):
    """Where a supervisor listens. The token, known only through the run's folder, shows who answers."""

    address: str
    port: int
    token: str

    def open(self, timeout: float, joining_as: int = -1) -> socket.socket:
        connection = socket.create_connection((self.address, self.port), timeout)
        try:
            connection.sendall(f"{self.token} {joining_as}\n".encode())
            if connection.recv(1) != _WELCOME:
                raise ConnectionError("another program answered")
        except OSError:
            connection.close()
            raise
        return connection


def probe(doors: Sequence[Door], timeout: float) -> list[str]:
    """For each door, why it could not be reached, or nothing."""

    def error_at(door: Door) -> str:
        try:
            door.open(timeout).close()
        except OSError as error:
            return error.strerror or str(error)
        return ""

    return map_in_threads(error_at, doors, _PROBES_AT_ONCE)


class Links:
    """Node 0 has a link to each other node. Every node answers probes."""

    def __init__(self, inbox: Inbox, timeout: float) -> None:
        self.timeout = timeout
        self.token = os.urandom(16).hex()
        self.doors: dict[int, Door] = {}  # the other nodes', once their interfaces are chosen
        self._inbox = inbox
        self._connections: dict[int, socket.socket] = {}
        self._sending = threading.Lock()
        self._listener = socket.create_server(("", 0), backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def peers(self) -> list[int]:
        return list(self._connections)

    def join(self, node: int) -> None:
        self._keep(0, self.doors[0].open(self.timeout, node))

    def send(self, message: Message) -> None:
        self._write(msgspec.json.encode(message) + b"\n", self.peers)

    def unreachable(self) -> dict[int, str]:
        errors = probe(list(self.doors.values()), self.timeout / 2)
        return {node: error for node, error in zip(self.doors, errors, strict=True) if error}

    def close(self) -> None:
        for connection in (self._listener, *self._connections.values()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # which wakes the thread that reads it
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # closed
            while True:
                threading.Thread(target=self._greet, args=(self._listener.accept()[0],), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            with connection.makefile("rb") as lines:
                token, node = lines.readline(100).decode().split()
            if token == self.token:
                connection.sendall(_WELCOME)
                if int(node) > 0:
                    self._keep(int(node), connection)
                    return
        connection.close()

    def _keep(self, node: int, connection: socket.socket) -> None:
        connection.settimeout(self.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[node] = connection
        threading.Thread(target=self._read, args=(node, connection), daemon=True).start()

    def _read(self, node: int, connection: socket.socket) -> None:
        partial, written = b"", 0.0
        silence = 0.0  # added up, not read from a clock, since a scheduler may suspend all nodes for a while
        waiting = select.poll()
        waiting.register(connection, select.POLLIN)
        with contextlib.suppress(OSError):
            while silence < self.timeout:
                if time.monotonic() - written >= _KEEP_ALIVE_SECONDS:
                    self._write(b"\n", [node])
                    written = time.monotonic()
                if not waiting.poll(1000 * _KEEP_ALIVE_SECONDS):
                    silence += _KEEP_ALIVE_SECONDS
                    continue
                if not (chunk := connection.recv(1 << 16)):
                    break
                *lines, partial = (partial + chunk).split(b"\n")
                silence = 0.0
                for line in filter(None, lines):
                    self._inbox.put((node, msgspec.json.decode(line, type=Message)))
        self._connections.pop(node).close()
        self._inbox.put((node, Lost(is_silent=silence >= self.timeout)))

    def _write(self, content: bytes, to: list[int]) -> None:
        for node in to:
            with self._sending, contextlib.suppress(OSError, KeyError):  # its reader reports the loss
                self._connections[node].sendall(content)
