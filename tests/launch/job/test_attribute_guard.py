"""Under Landlock, nothing changes the mode, owner, times or flags of an original."""

import errno
import json
import os

import pytest

from runyard.launch.job.sandbox import has_landlock

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_landlock(), reason="needs Landlock")]

CHANGES = """
import ctypes, fcntl, json, os, struct, sys

def call(*arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(ctypes.get_errno(), "")

def change(path):
    file, value = os.open(path, os.O_RDONLY), ctypes.create_string_buffer(b"v")
    setting = struct.pack("QII", ctypes.addressof(value), 1, 0)
    for action in (
        lambda: os.fchmod(file, 0o600),
        lambda: os.chmod(f"/dev/fd/{file}", 0o600),
        lambda: os.fchown(file, -1, os.getgid()),
        lambda: os.utime(file, (5, 5)),
        lambda: os.setxattr(file, "user.a", b"v"),
        lambda: os.removexattr(file, "user.a"),
        lambda: call(463, -100, path.encode(), 0, b"user.b", setting, ctypes.c_size_t(16)),
        lambda: call(466, file, b"", 0x1000, b"user.b"),
        lambda: fcntl.ioctl(file, 0x40086602, fcntl.ioctl(file, 0x80086601, bytes(8))),
    ):
        try:
            action()
            yield 0
        except OSError as error:
            yield error.errno

open("own", "w").close()
print(json.dumps({path: list(change(path)) for path in ("model.pt", "own")}))
"""


def test_calls_on_an_open_file_change_only_the_runs_own(runyard):
    runyard.write(".gitignore", "*.pt")
    runyard.write("t.py", CHANGES)
    original = runyard.write("model.pt", "mine" * 500_000)
    before = original.stat().st_ctime_ns
    errors = json.loads(runyard("run", "env.RUNYARD_ISOLATION=landlock", "--", "python", "t.py").stdout)
    assert errors["model.pt"] == [errno.EACCES] * 9 and original.stat().st_ctime_ns == before
    assert errno.EACCES not in errors["own"]
    assert (runyard.home / "1/work/project/own").stat().st_mtime == 5


@pytest.mark.parametrize("obstacle", ["listener", "processor"])
def test_where_those_calls_cannot_be_guarded_the_next_method_is_used(runyard, obstacle):
    runyard.write(".gitignore", "*.pt")
    original = runyard.write("model.pt", "mine" * 500_000)
    mode, plain = original.stat().st_mode, runyard.command
    holding_a_listener = """if True:
        import ctypes, os, struct, subprocess, sys
        libc, allow = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0)))
        number = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
        assert libc.syscall(number, 1, 8, struct.pack("QQ", 1, ctypes.addressof(allow))) > 0
        sys.exit(subprocess.call(sys.argv[1:]))"""
    start = {"listener": [plain()[0], "-c", holding_a_listener], "processor": ["linux32"]}[obstacle]
    runyard.command = lambda *arguments: [*start, *plain(*arguments)]
    runyard("run", "env.RUNYARD_ISOLATION=landlock", "--", "chmod", "700", "model.pt")
    assert os.stat(original).st_mode == mode
    assert json.loads((runyard.home / "1/work.json").read_text())["isolation"] == "copies"
