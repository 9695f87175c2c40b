"""Inside a rank: keeps torch's rendezvous store off other networks, and answers the watchdog.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

from __future__ import annotations

import os
import sys

from runyard_imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOOPBACK = "127.0.0.1"
_PR_SET_PTRACER = 0x59616D61
_answering: set[int] = set()  # by pid, since a fork has no threads


def install() -> None:
    _let_the_supervisor_read_stacks()
    after_import("torch.distributed.rendezvous", _wrap_store)


def _let_the_supervisor_read_stacks() -> None:
    """Under Yama's usual rule only an ancestor may, and py-spy is the supervisor's child."""
    if os.path.exists("/proc/sys/kernel/yama") and "RUNYARD_SUPERVISOR" in os.environ:
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(
            _PR_SET_PTRACER, ctypes.c_ulong(int(os.environ["RUNYARD_SUPERVISOR"])), 0, 0, 0
        )


def _wrap_store(module: Any) -> None:
    """Left alone, the store listens on every interface, and it has no authentication."""
    import socket

    create = module.TCPStore.__init__
    takes_a_socket = "master_listen_fd" in (create.__doc__ or "")  # from torch 2.1

    def confined(store: Any, *arguments: Any, **options: Any) -> None:
        names = ("host_name", "port", "world_size", "is_master")
        options.update({names[at]: value for at, value in enumerate(arguments[: len(names)])})
        address = os.environ.get("RUNYARD_LEADER")
        if address == _LOOPBACK and options.get("host_name") in ("localhost", socket.gethostname()):
            options["host_name"] = address
        serves_here = options.get("is_master") and options.get("host_name") == address
        if serves_here and takes_a_socket and options.get("master_listen_fd") is None:
            try:
                listener = socket.create_server((address, options["port"]), backlog=socket.SOMAXCONN)
            except OSError:  # this process serves there already, or else torch reports the clash
                pass
            else:
                options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        leading = [options.pop(name) for name in names[: len(arguments)]]
        create(store, *leading, *arguments[len(names) :], **options)
        _start_answering()

    module.TCPStore.__init__ = confined


def _start_answering() -> None:
    import contextlib
    import socket
    import threading

    rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    if os.getpid() in _answering or not rank:
        return
    _answering.add(os.getpid())
    path = os.path.join(os.environ["RUNYARD_WATCH"], "rank-" + rank)
    listener = socket.socket(socket.AF_UNIX)

    def answer() -> None:
        while True:
            with listener.accept()[0] as asker, contextlib.suppress(Exception):
                asker.sendall(_report())

    with contextlib.suppress(OSError):  # a container may hide the folder
        if os.path.exists(path):
            os.unlink(path)
        listener.bind(path)
        listener.listen()
        threading.Thread(target=answer, name="runyard-watchdog", daemon=True).start()


def _report() -> bytes:
    import json
    import threading
    import traceback

    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[::-1]
    collectives: list[Any] = []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):  # the flight recorders of Gloo and NCCL
        dump = getattr(sys.modules["torch"]._C._distributed_c10d, name, None)
        collectives += json.loads(dump()).get("entries", []) if dump else []
    stack = [{"file": frame.filename, "line": frame.lineno or 0, "function": frame.name} for frame in frames]
    return json.dumps({"stack": stack, "source": frames[0].line or "", "collectives": collectives}).encode()
