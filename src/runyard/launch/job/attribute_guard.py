"""Landlock has no say over a file's mode, owner or times. So seccomp asks the supervisor about those calls.

This stops accidents, and is no barrier to a job that sets out to pass it. Calls on an open descriptor are not
asked about, since tar and cp make them for every file.
"""

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
import tempfile
import threading
from typing import NamedTuple

from runyard.launch.project.survey import nearest


class _Call(NamedTuple):
    path: int  # the argument's index; after a folder's descriptor, it is 1
    follows: bool = True
    flags: int | None = None  # the argument that may say not to


_PLAIN, _OF_A_LINK, _AT, _AT_WITH_FLAGS, _CHOWN_AT = (
    _Call(0),
    _Call(0, follows=False),
    _Call(1),
    _Call(1, flags=3),
    _Call(1, flags=4),
)
# By processor: its code for seccomp, the number of that call itself, and the calls to ask about.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        317,
        {
            **dict.fromkeys((90, 92, 132, 235, 188, 197), _PLAIN),  # chmod, chown, utime(s), set/removexattr
            **dict.fromkeys((94, 189, 198), _OF_A_LINK),  # lchown, lsetxattr, lremovexattr
            **dict.fromkeys((261, 268), _AT),  # futimesat, fchmodat
            **dict.fromkeys((280, 452), _AT_WITH_FLAGS),  # utimensat, fchmodat2
            260: _CHOWN_AT,
        },
    ),
    "aarch64": (
        0xC00000B7,
        277,
        {
            **dict.fromkeys((5, 14), _PLAIN),
            **dict.fromkeys((6, 15), _OF_A_LINK),
            53: _AT,
            **dict.fromkeys((88, 452), _AT_WITH_FLAGS),
            54: _CHOWN_AT,
        },
    ),
}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK, _GO_ON = 0x7FFF0000, 0x7FC00000, 1
_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("QIIiIQ6Q")
_AT_CWD, _AT_NO_FOLLOW = -100, 0x100


def guard_attributes(
    is_guarded: dict[str, bool], held: contextlib.ExitStack
) -> tuple[str, int, bytes] | None:
    """Answer until `held` is closed. Returns where to send a listener, seccomp's number, and the filter."""
    if (machine := _MACHINES.get(os.uname().machine)) is None:
        return None
    architecture, seccomp, calls = machine
    folder = os.open(held.enter_context(tempfile.TemporaryDirectory("", "runyard-")), os.O_PATH)
    held.callback(os.close, folder)
    address = f"/proc/{os.getpid()}/fd/{folder}/listeners"  # short enough, wherever TMPDIR is
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.bind(address)
    threading.Thread(target=_serve, args=(inbox, calls, is_guarded), daemon=True).start()
    held.callback(inbox.sendto, b"stop", address)
    return address, seccomp, _filter(architecture, calls)


def _filter(architecture: int, calls: dict[int, _Call]) -> bytes:
    """In classic BPF, where a jump says how many steps to skip."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, len(calls) + 1, architecture), (_LOAD, 0, 0, 0)]
    for index, (number, call) in enumerate(calls.items()):
        steps.append((_IF_EQUAL, len(calls) - index + (0 if call.path else 4), 0, number))
    steps.append((_RETURN, 0, 0, _ALLOW))
    # A second argument of zero is no path, but a call on the descriptor itself.
    steps += [(_LOAD, 0, 0, 24), (_IF_EQUAL, 0, 2, 0), (_LOAD, 0, 0, 28), (_IF_EQUAL, 1, 0, 0)]
    steps += [(_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _serve(inbox: socket.socket, calls: dict[int, _Call], is_guarded: dict[str, bool]) -> None:
    listeners: set[int] = set()
    poll = select.poll()
    poll.register(inbox, select.POLLIN)
    with inbox:
        while True:
            for descriptor, events in poll.poll():
                if descriptor == inbox.fileno():
                    if not (received := socket.recv_fds(inbox, 16, 1)[1]):
                        for listener in listeners:
                            os.close(listener)
                        return
                    listeners.add(received[0])
                    poll.register(received[0], select.POLLIN)
                elif events & select.POLLIN:
                    with contextlib.suppress(OSError):  # the caller has been killed
                        _answer(descriptor, calls, is_guarded)
                elif events & select.POLLHUP:
                    poll.unregister(descriptor)
                    listeners.remove(descriptor)
                    os.close(descriptor)


def _answer(listener: int, calls: dict[int, _Call], is_guarded: dict[str, bool]) -> None:
    question = bytearray(_QUESTION.size)
    fcntl.ioctl(listener, _RECEIVE, question)
    ticket, pid, _, number, _, _, *arguments = _QUESTION.unpack(question)
    try:
        is_refused = nearest(is_guarded, _file_of(pid, calls[number], arguments))
    except (
        OSError,
        OverflowError,
    ):  # a bad argument, which the kernel reports, or memory that is closed to us
        is_refused = False
    answer = (-errno.EACCES, 0) if is_refused else (0, _GO_ON)
    fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", ticket, 0, *answer))


def _file_of(pid: int, call: _Call, arguments: list[int]) -> str:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), 4096, arguments[call.path]).partition(b"\0")[0])
    (folder,) = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF)) if call.path else (_AT_CWD,)
    start = f"/proc/{pid}/cwd" if folder == _AT_CWD else f"/proc/{pid}/fd/{folder}"
    path = os.path.join(start, path.replace("/proc/self/", f"/proc/{pid}/"))
    if call.follows and (call.flags is None or not arguments[call.flags] & _AT_NO_FOLLOW):
        return os.path.realpath(path)
    above, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(above), name))
