"""Serves the page on this machine's loopback address."""

import errno
import logging
import secrets
import socket
import threading

import waitress

from runyard.base.errors import UserError
from runyard.store.home import Home
from runyard.ui.app import create_app
from runyard.ui.reader import Reader

HOST = "127.0.0.1"
_USUAL_PORTS = range(8765, 8785)


class Server:
    def __init__(self, home: Home, port: int | None) -> None:
        self._reader, self._token = Reader(home), secrets.token_urlsafe(24)
        self._socket = _listening(port)
        self.port: int = self._socket.getsockname()[1]
        self.address = f"http://{HOST}:{self.port}/?token={self._token}"

    def serve(self) -> None:
        """Until interrupted."""
        threading.Thread(target=self._reader.look, daemon=True).start()  # while the user finds a browser
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a gallery's pictures all come at once
        app = create_app(self._reader, self._token)
        waitress.create_server(app, sockets=[self._socket], threads=6, ident="runyard").run()


def _listening(port: int | None) -> socket.socket:
    """On the given port; else on a usual one, for a tunnel's sake; else on any."""
    for candidate in (*_USUAL_PORTS, 0) if port is None else (port,):
        try:
            return socket.create_server((HOST, candidate))
        except OSError as error:
            failure = error
    reason = "it is in use" if failure.errno == errno.EADDRINUSE else failure.strerror
    raise UserError(f"cannot listen on port {port}: {reason}. Choose another, or leave out --port.")
