"""Steps between a supervisor and its job. Each is run by path, and most become the next program.

`mount` makes the namespace that holds the job's overlays, `cover` adds to it, and `enter` joins it.
`confine` applies Landlock, and `try` finds out whether that would work.
`outside` and `inside` stand around bubblewrap. runyard signals every process of a job. bubblewrap would die
of that at once, and end the job before it had saved, so it is started with those signals ignored.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import signal
import stat
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STEP = [sys.executable, "-I", "-S", __file__]

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 18, 1 << 19
_SHARED = 1 << 20
_KEPT_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which a user namespace may not lift
_NO_SETUID, _NO_LINKS = 2, 256
_NO_LINKS_AS_ATTRIBUTE, _NO_LINKS_AS_STATUS = 0x200000, 0x2000
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_AT_CWD, _AT_RECURSIVE, _NO_NEW_PRIVILEGES = -100, 0x8000, 38
_FILE_WRITES = 1 << 1 | 1 << 14  # Landlock's rights to write and to truncate
_ALL_WRITES = _FILE_WRITES | 0x3FF0  # and to make, remove and move entries
_SET_FILTER, _FILTER_FLAGS = 1, 4 | 8 | 32  # no slower speculation; a listener; signals wait for its answer


def _call(name: str, *arguments: Any) -> int:
    converted = [
        os.fsencode(one) if isinstance(one, str) else ctypes.c_long(one) if isinstance(one, int) else one
        for one in arguments
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def has_landlock() -> bool:
    """Before its third version, Landlock let a file be truncated."""
    try:
        return _call("syscall", _LANDLOCK_CREATE, None, 0, 1) >= 3
    except OSError:
        return False


def can_seal() -> bool:
    """Whether a mount can be kept from following links, as from Linux 5.10."""
    major, minor = os.uname().release.partition("-")[0].split(".")[:2]
    return (int(major), int(minor.rstrip("+"))) >= (5, 10)


def _mount() -> None:
    try:
        _call("unshare", _NEW_MOUNTS)
        print("unshared mnt", flush=True)
    except PermissionError:
        _call("unshare", _NEW_USERS | _NEW_MOUNTS)
        print("unshared user mnt", flush=True)
    plan = marshal.loads(sys.stdin.buffer.read())  # it comes once this process has been given its ids
    _call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)
    _call("mount", "tmpfs", plan["mounts"], "tmpfs", 0, "mode=700")
    os.mkdir(plan["view"])
    _call("mount", "/", plan["view"], None, _BIND | _RECURSIVE, None)
    _call("mount", None, plan["view"], None, _RECURSIVE | _PRIVATE, None)  # a later mount would be writable
    _make_read_only(plan["view"], follows=plan["followed"] is None)
    for folder in plan["followed"] or ():
        _make_read_only(_bound(plan["view"] + folder), follows=True)
    if plan["searched"]:
        _mount_searched(plan["searched_view"], plan["searched"], plan["mirrors"])
    for number, overlay in enumerate(plan["overlays"]):
        _mount_overlay(overlay, f"{plan['mounts']}/{number}", f"{plan['scratch']}/{number}")
    for folder in plan["needed"]:  # last, since no hard link crosses a mount
        _make_read_only(_bound(folder), follows=True)
    _call("mount", None, "/", None, _RECURSIVE | _SHARED, None)  # so that `cover` reaches into bubblewrap


def lay_out(view: str, originals: list[str], mirrors: dict[str, str]) -> list[str]:
    """Make a place for each original that exists, and return those.

    `mirrors` has the working folder's counterparts of the folders above them. What else those hold is linked,
    so that `data/../labels.txt` is the run's own.
    """
    for folder in mirrors:
        os.makedirs(view + folder, exist_ok=True)
    present = list(filter(os.path.exists, originals))
    for path in present:
        os.mkdir(view + path) if os.path.isdir(path) else open(view + path, "wb").close()
    for folder, mirror in mirrors.items():
        for name in {*os.listdir(mirror)} - {*os.listdir(view + folder)} if os.path.isdir(mirror) else ():
            os.symlink(f"{mirror}/{name}", f"{view}{folder}/{name}")
    return present


def _mount_searched(view: str, originals: list[str], mirrors: dict[str, str]) -> None:
    present = lay_out(view, originals, mirrors)
    _bound(view)
    for path in present:
        _call("mount", path, view + path, None, _BIND | _RECURSIVE, None)
    _call("mount", None, view, None, _RECURSIVE | _PRIVATE, None)
    _make_read_only(view, follows=True)


def _cover(namespace: str) -> None:
    """Mount each recorded file over its edited original."""
    pairs = marshal.loads(sys.stdin.buffer.read())
    _enter([namespace])
    for recorded, original in pairs:
        if os.path.exists(original) and not os.path.samefile(recorded, original):
            _call("mount", recorded, original, None, _BIND, None)
            _remount(original, _READ_ONLY, follows=True)


def _bound(folder: str) -> str:
    """Make it a mount of its own, which can have other flags than its surroundings."""
    _call("mount", folder, folder, None, _BIND | _RECURSIVE, None)
    return folder


def _remount(point: str, flags: int, *, follows: bool) -> None:
    """bubblewrap would remount whatever lacks nosuid, and drop nosymfollow as it did."""
    flags |= os.statvfs(point).f_flag & _KEPT_FLAGS | (0 if follows else _NO_LINKS | _NO_SETUID)
    _call("mount", None, point, None, _REMOUNT | _BIND | flags, None)
    if not (follows or os.statvfs(point).f_flag & _NO_LINKS_AS_STATUS):
        raise OSError(f"the kernel would follow the links in {point}")


def _make_read_only(view: str, *, follows: bool) -> None:
    added, lifted = (0, _NO_LINKS_AS_ATTRIBUTE) if follows else (_NO_LINKS_AS_ATTRIBUTE | _NO_SETUID, 0)
    try:
        attributes = (ctypes.c_uint64 * 4)(_READ_ONLY | added, lifted)
        _call("syscall", _MOUNT_SETATTR, _AT_CWD, view, _AT_RECURSIVE, attributes, 32)
    except OSError:  # before Linux 5.14, one mount at a time
        with open("/proc/self/mountinfo", "rb") as table:
            points = [line.split(b" ")[4].decode("unicode_escape").encode("latin-1") for line in table]
        top, mounted = f"{os.path.realpath(view)}/", set(map(os.fsdecode, points))
        for point in sorted(mounted):
            if f"{point}/".startswith(top) and os.access(point, os.F_OK):
                _remount(point, _READ_ONLY, follows=follows)


def _mount_overlay(overlay: dict[str, Any], mask: str, scratch: str) -> None:
    for name in ("", *overlay["folders"]):  # the kernel cannot copy up a folder whose group is not mapped
        os.makedirs(f"{mask}/{name}", exist_ok=True)
    for name in (*overlay["hidden"], *overlay["links"]):
        os.makedirs(os.path.dirname(f"{mask}/{name}"), exist_ok=True)
        if name in overlay["links"]:
            os.symlink(overlay["links"][name], f"{mask}/{name}")
        else:
            os.mknod(f"{mask}/{name}", stat.S_IFCHR, 0)
    for folder, _, _ in os.walk(mask):  # the job sees these folders' modes, and its copies get them
        original = overlay["lower"] + folder[len(mask) :]
        os.chmod(folder, os.stat(original).st_mode & 0o077 | 0o700 if os.path.exists(original) else 0o700)
    os.makedirs(scratch)
    given = [_mount_given(overlay["given"], f"{scratch}-given", f"{mask}-given")] if overlay["given"] else []
    lower = [*given, mask, overlay["lower"]]
    _mount_layers(overlay["upper"], {"lowerdir": lower, "upperdir": [overlay["upper"]], "workdir": [scratch]})
    if os.statvfs(overlay["upper"]).f_flag & os.ST_RDONLY:
        raise OSError(f"an overlay cannot write to {overlay['upper']}")
    os.chmod(f"{scratch}/work", 0o700)  # the kernel gives it no permissions, which would stop `rm`
    upper = os.path.realpath(overlay["upper"])
    for name, follows in overlay["follows"].items():
        folder = f"{upper}/{name}".rstrip("/")
        if os.path.isdir(folder) and os.path.realpath(folder) == folder:  # unless hidden, or replaced
            _remount(_bound(folder) if name else folder, 0, follows=follows)


def _mount_given(files: dict[str, str], folder: str, point: str) -> str:
    """A layer of hard links. It is an overlay itself, since one layer may not lie inside another."""
    for name, source in files.items():
        _make_folders_like(os.path.dirname(source), os.path.dirname(f"{folder}/{name}"))
        try:
            os.link(source, f"{folder}/{name}", follow_symlinks=False)
        except PermissionError:  # another user's file
            import shutil

            shutil.copy2(source, f"{folder}/{name}")
    os.makedirs(f"{point}/empty")
    _mount_layers(point, {"lowerdir": [folder, f"{point}/empty"]})
    return point


def _make_folders_like(original: str, folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folders_like(os.path.dirname(original), os.path.dirname(folder))
        os.mkdir(folder, os.stat(original).st_mode & 0o077 | 0o700)


def _mount_layers(point: str, layers: dict[str, list[str]]) -> None:
    """By descriptor, since a comma or a colon in a path would be read as syntax."""
    opened = {path: os.open(path, os.O_PATH) for paths in layers.values() for path in paths}
    options = [
        f"{name}=" + ":".join(f"/proc/self/fd/{opened[path]}" for path in paths)
        for name, paths in layers.items()
    ]
    _call("mount", "overlay", point, "overlay", 0, ",".join([*options, "userxattr", "index=off"]))
    for descriptor in opened.values():
        os.close(descriptor)


def _enter(argv: list[str]) -> list[str]:
    for descriptor in [os.open(path, os.O_RDONLY) for path in argv[0].split(",")]:
        _call("setns", descriptor, 0)
    return argv[1:]


def _confine(argv: list[str]) -> list[str]:
    ruleset = _call("syscall", _LANDLOCK_CREATE, (ctypes.c_uint64 * 1)(_ALL_WRITES), 8, 0)
    with open(argv[0], "rb") as file:
        allowed, guard = marshal.load(file)
    for path in allowed:
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:  # gone since, or not this user's
            continue
        rights = _ALL_WRITES if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _FILE_WRITES
        rule = rights.to_bytes(8, sys.byteorder) + descriptor.to_bytes(4, sys.byteorder)
        _call("syscall", _LANDLOCK_ADD, ruleset, 1, rule, 0)
        os.close(descriptor)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _ask_about_attributes(*guard)
    _call("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
    return argv[1:]


def _ask_about_attributes(address: str, seccomp: int, steps: bytes) -> None:
    """See attribute_guard.py."""
    import socket

    program = ctypes.create_string_buffer(steps)
    header = (ctypes.c_uint64 * 2)(len(steps) // 8, ctypes.addressof(program))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.connect(address)
        listener = _call("syscall", seccomp, _SET_FILTER, _FILTER_FLAGS, header)
        socket.send_fds(supervisor, [b"listener"], [listener])


def _try_confining(rules: str, own_folder: str) -> None:
    """A process can have only one listener, and a machine may keep the supervisor from reading its calls."""
    _confine([rules])
    os.utime(own_folder)


def _outside(argv: list[str]) -> list[str]:
    """After `--ro-bind-data` stands a variable's name. Its value is handed over in memory."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for at in range(argv.index("--")):
        if argv[at] == "--ro-bind-data":
            descriptor = os.memfd_create("secret", 0)
            os.pwrite(descriptor, os.fsencode(os.environ[argv[at + 1]]), 0)
            argv[at + 1] = str(descriptor)
    return argv


def _inside(argv: list[str]) -> list[str]:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    return argv


def _main(step: str, argv: list[str]) -> None:
    ending: dict[str, Callable[..., None]] = {"mount": _mount, "cover": _cover, "try": _try_confining}
    if step in ending:
        try:
            return ending[step](*argv)
        except OSError as error:
            sys.exit(str(error))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C must not print this file's traceback
    command = {"enter": _enter, "confine": _confine, "outside": _outside, "inside": _inside}[step](argv)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python itself ignores these
        signal.signal(number, signal.SIG_DFL)
    failure_path = None
    if step in ("enter", "confine"):
        folder, failure_path, *command = command
        os.chdir(folder)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        reason = f"could not start {command[0]}: {error.strerror}"
        print(reason, file=sys.stderr)
        if failure_path is not None:
            import json

            with open(failure_path, "w", encoding="utf-8", errors="replace") as file:
                json.dump({"message": reason, "failure": "program"}, file, ensure_ascii=False)  # a Complaint
        sys.exit(127)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
