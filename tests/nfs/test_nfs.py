"""A home on a kernel NFS server, seen by two clients that cache apart. `guest.py` has the cases."""

import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from nfs.guest import CASES

import runyard

pytestmark = pytest.mark.slow

PROGRAMS = ("linux.uml", "exportfs", "mount.nfs4", "modprobe")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """User-mode Linux boots once, with this machine's files read-only and no network."""
    if lacking := [program for program in PROGRAMS if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(lacking)}")
    compileall.compile_dir(Path(runyard.__file__).parent, quiet=1)  # the guest is slow, and cannot
    folder = tmp_path_factory.mktemp("nfs")
    init = folder / "init"
    tests = Path(__file__).parents[1]
    init.write_text(f"#!/bin/sh\nexport PYTHONPATH='{tests}'\nexec '{sys.executable}' -B -u -m nfs.guest\n")
    init.chmod(0o755)
    words = [
        "linux.uml",
        "mem=1500M",
        "rootfstype=hostfs",
        "ro",
        "quiet",
        f"init={init}",
        f"uml_dir={folder}",
    ]
    with (
        (folder / "console").open("wb") as console,
        subprocess.Popen(
            [*words, "con=null", "con0=null,fd:1"],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        ) as guest,
    ):
        try:
            guest.wait(900)
        finally:
            if guest.poll() is None:
                os.killpg(guest.pid, signal.SIGKILL)
    said = (folder / "console").read_text(errors="replace")
    assert "FINISHED" in said, said
    return dict(json.loads(line[5:]) for line in said.splitlines() if line.startswith("CASE "))


@pytest.mark.parametrize("case", CASES)
def test_on_nfs(results, case):
    assert not results[case], results[case]
