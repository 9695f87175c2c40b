"""Drives the real command line, in a project and a home of the test's own."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil


class Runyard:
    def __init__(self, folder: Path, cache: Path):
        self.project = folder / "project"
        self.project.mkdir(parents=True, exist_ok=True)
        self.home = folder / "home"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RUNYARD_")}
        self.env = {
            **inherited,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RUNYARD_HOME": str(self.home),
            "RUNYARD_CACHE": str(cache),
            "RUNYARD_QUEUE": str(folder / "queue"),
            "XDG_CONFIG_HOME": str(folder / "config"),
        }
        self._started = []

    def __call__(self, *arguments, code=0, env=None, cwd=None, **options):
        """Run to the end and check the exit code, unless `code` is None. No traceback may be runyard's."""
        result = subprocess.run(
            self.command(*arguments), capture_output=True, text=True, **self._place(env, cwd), **options
        )
        assert code is None or result.returncode == code, (
            f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        )
        assert "runyard/cli/main.py" not in result.stderr, result.stderr
        assert code != 2 or "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, command, *arguments, **options):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self(command, "--json", *arguments, **options).stdout, parse_constant=refuse)

    def refuses(self, *arguments, **options):
        """The message of a command that must exit 2 and make no run."""
        before = self.run_folders()
        message = self(*arguments, code=2, **options).stderr
        assert self.run_folders() == before
        return message

    def start(self, *arguments, env=None, cwd=None, **options):
        """Start in a session of its own, without waiting. The fixture ends whatever is left."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            self.command(*arguments),
            start_new_session=True,
            **self._place(env, cwd),
            **{**streams, **options},
        )
        self._started.append(process)
        return process

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def statuses(self, *references):
        return [run["status"] for run in self.json("ls", *references)]

    def run_folders(self):
        return sorted(self.home.glob("[0-9]*"))

    @staticmethod
    def command(*arguments):
        return [sys.executable, "-P", "-m", "runyard", *map(str, arguments)]

    def close(self):
        """Kill what this test started and left behind, known by the test's own queue folder."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if (
                    process.environ().get("RUNYARD_QUEUE") == self.env["RUNYARD_QUEUE"]
                    and process.pid != os.getpid()
                ):
                    process.kill()
        for process in self._started:
            process.kill()
            process.wait()

    def _place(self, env, cwd):
        merged = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        return {"env": merged, "cwd": cwd or self.project}


def wait_until(condition, timeout=120, interval=0.02):
    """The condition's first true value. The limit allows for a machine twenty times slower than usual."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(interval)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
