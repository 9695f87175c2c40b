"""Landlock has no say over a file's mode, owner or times. So seccomp asks the supervisor about those calls.

This stops accidents, and is no barrier to a job that sets out to pass it.
"""

import contextlib
import errno
import fcntl
import os
import re
import select
import socket
import struct
import tempfile
import threading
from collections.abc import Iterable
from typing import NamedTuple

from runyard.launch.project.survey import nearest


class _Call(NamedTuple):
    path: int | None  # the argument's index; after a folder's descriptor, it is 1
    follows: bool = True
    flags: int | None = None  # the argument that may say not to


_PLAIN, _OF_A_LINK, _OF_A_DESCRIPTOR, _AT = _Call(0), _Call(0, follows=False), _Call(None), _Call(1)
_ON_EVERY_MACHINE = {
    452: _Call(1, flags=3),  # fchmodat2
    **dict.fromkeys((463, 466), _Call(1, flags=2)),  # setxattrat, removexattrat
    469: _Call(1, flags=4),  # file_setattr
}
# By processor: its code for seccomp, the numbers of that call and of ioctl, and the calls to ask about.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        317,
        16,
        {
            **dict.fromkeys((90, 92, 132, 235, 188, 197), _PLAIN),  # chmod, chown, utime(s), set/removexattr
            **dict.fromkeys((94, 189, 198), _OF_A_LINK),  # lchown, lsetxattr, lremovexattr
            **dict.fromkeys((91, 93, 190, 199), _OF_A_DESCRIPTOR),  # fchmod, fchown, fsetxattr, fremovexattr
            **dict.fromkeys((261, 268), _AT),  # futimesat, fchmodat
            280: _Call(1, flags=3),  # utimensat
            260: _Call(1, flags=4),  # fchownat
            **_ON_EVERY_MACHINE,
        },
    ),
    "aarch64": (
        0xC00000B7,
        277,
        29,
        {
            **dict.fromkeys((5, 14), _PLAIN),
            **dict.fromkeys((6, 15), _OF_A_LINK),
            **dict.fromkeys((52, 55, 7, 16), _OF_A_DESCRIPTOR),
            53: _AT,
            88: _Call(1, flags=3),
            54: _Call(1, flags=4),
            **_ON_EVERY_MACHINE,
        },
    ),
}
_CHATTR = (0x40086602, 0x40087602, 0x401C5820)  # FS_IOC_SETFLAGS, FS_IOC_SETVERSION and FS_IOC_FSSETXATTR
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _SECOND_ARGUMENT = 0, 4, 24  # where a filter finds them
_ALLOW, _ASK, _GO_ON = 0x7FFF0000, 0x7FC00000, 1
_RECEIVE, _ANSWER, _SET_FLAGS, _WAKE_ON_ONE_CORE = 0xC0502100, 0xC0182101, 0x40082104, 1
_QUESTION = struct.Struct("QIIiIQ6Q")
_AT_CWD, _AT_NO_FOLLOW = -100, 0x100
_OWN_PROCESS = re.compile(r"^/proc/(thread-)?self/|^/dev/(?=fd/)")


def knows_processor() -> bool:
    return os.uname().machine in _MACHINES


def guard_attributes(is_guarded: dict[str, bool], held: contextlib.ExitStack) -> tuple[str, int, bytes]:
    """Answer until `held` is closed. Returns where to send a listener, seccomp's number, and the filter."""
    architecture, seccomp, ioctl, calls = _MACHINES[os.uname().machine]
    folder = os.open(held.enter_context(tempfile.TemporaryDirectory("", "runyard-")), os.O_PATH)
    held.callback(os.close, folder)
    address = f"/proc/{os.getpid()}/fd/{folder}/listeners"  # short enough, wherever TMPDIR is
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.bind(address)
    threading.Thread(target=_serve, args=(inbox, calls, is_guarded), daemon=True).start()
    held.callback(inbox.sendto, b"stop", address)
    return address, seccomp, _filter(architecture, ioctl, list(calls))


def _filter(architecture: int, ioctl: int, calls: list[int]) -> bytes:
    """In classic BPF, where a jump says how many steps to skip."""
    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)

    def ask_if_among(values: Iterable[int]) -> list[tuple[int, int, int, int]]:
        return [step for value in values for step in ((_IF_EQUAL, 0, 1, value), ask)]

    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), allow]
    steps += [(_LOAD, 0, 0, _NUMBER), *ask_if_among(calls), (_IF_EQUAL, 1, 0, ioctl), allow]
    steps += [(_LOAD, 0, 0, _SECOND_ARGUMENT), *ask_if_among(_CHATTR), allow]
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
                    with contextlib.suppress(OSError):  # before Linux 6.6
                        fcntl.ioctl(received[0], _SET_FLAGS, _WAKE_ON_ONE_CORE)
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
        is_refused = nearest(is_guarded, _file_of(pid, calls.get(number, _OF_A_DESCRIPTOR), arguments))
    except (FileNotFoundError, NotADirectoryError):  # which the kernel reports
        is_refused = False
    except (OSError, OverflowError):  # as when the process is closed to us
        is_refused = True
    answer = (-errno.EACCES, 0) if is_refused else (0, _GO_ON)
    fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", ticket, 0, *answer))


def _file_of(pid: int, call: _Call, arguments: list[int]) -> str:
    (descriptor,) = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))
    start = f"/proc/{pid}/cwd" if call.path == 0 or descriptor == _AT_CWD else f"/proc/{pid}/fd/{descriptor}"
    path = ""
    if call.path is not None and arguments[call.path]:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            path = os.fsdecode(os.pread(memory.fileno(), 4096, arguments[call.path]).partition(b"\0")[0])
    if not path:
        return os.readlink(start)
    follows = call.follows and (call.flags is None or not arguments[call.flags] & _AT_NO_FOLLOW)
    path = os.path.join(start, _OWN_PROCESS.sub(f"/proc/{pid}/", path))
    file = os.open(path, os.O_PATH | (0 if follows else os.O_NOFOLLOW))
    try:
        return os.readlink(f"/proc/self/fd/{file}")
    finally:
        os.close(file)
