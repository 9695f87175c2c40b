"""`ui`."""

import os
import socket

import click

from runyard.base.console import notice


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
        notice(f"From your own computer, first: {tunnel}")
    print(server.address, flush=True)
    server.serve()
