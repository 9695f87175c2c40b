"""`ui`."""

import contextlib
import os
import socket
import threading
import time
from typing import TYPE_CHECKING

import click

from runyard.base.console import notice
from runyard.base.errors import RunyardError

if TYPE_CHECKING:
    from runyard.store.home import Home


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="By default 8765, or the next that is free."
)
def ui(port: int | None) -> None:
    """Serve a read-only web page of the runs, until interrupted.

    It listens on this machine only. The address that it prints holds the token that the page asks for.
    """
    from runyard.store.home import Home
    from runyard.ui.server import HOST, Server

    home = Home.find()
    server = Server(home, port)
    notice(f"Showing the runs in {home.path}. Ctrl-C ends it.")
    if "SSH_CONNECTION" in os.environ:
        tunnel = f"ssh -N -L {server.port}:{HOST}:{server.port} {socket.gethostname()}"
        notice(f"To see it from your own computer, first run this there: {tunnel}")
    print(server.address, flush=True)
    threading.Thread(target=_keep_fresh, args=(home,), daemon=True).start()
    server.serve()


def _keep_fresh(home: "Home") -> None:
    """The page only reads, so the news of clusters is fetched beside it."""
    from runyard.launch.backend.interface import refresh

    while True:
        with contextlib.suppress(OSError, RunyardError):
            refresh(home)
        time.sleep(0.5)
