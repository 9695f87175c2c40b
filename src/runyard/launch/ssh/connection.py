"""The system's ssh and rsync, over one shared connection that only a command in the foreground may open."""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from runyard.base.errors import RunyardError, UserError
from runyard.spec.target import Target

_KEPT_OPEN = "4h"  # after its last use
_SSH_FAILED = 255
_FILES_VANISHED = 24  # rsync's code, as when a live run prunes a checkpoint
# Ctrl-C while a run is followed must not end the jump host's ssh, and with it the shared connection.
_DEAF = ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh"]


class LinkError(RunyardError):
    """The other machine cannot be reached, or no longer answers."""


class Connection:
    def __init__(self, target: Target) -> None:
        self.name = target.name
        self._words = [
            os.path.expanduser(word) if word.startswith("~") else word
            for word in shlex.split(target.ssh.destination)
        ]

    def sign_in(self) -> None:
        """At a terminal, open the shared connection, so that ssh can ask for whatever it needs."""
        if not _is_in_foreground():
            return
        check = [*self._command(), "-O", "check", *self._words]
        if subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return
        with tempfile.TemporaryFile() as said:
            command = [*_DEAF, *self._command(), *self._words, "true"]
            if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said).returncode:
                raise self.failure(said)

    @contextlib.contextmanager
    def shell(self) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
        """A login shell that reads its script from its input, and the file of what it and ssh complain of.

        The command is a constant, so no name or secret passes through the user's shell or a process list.
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self._started([*self._unattended(), "bash -l -s"], **pipes) as started:
            yield started

    def copy(
        self, near: Path, far: str, names: Sequence[str], *, upward: bool, options: Sequence[str]
    ) -> None:
        """Copy the named entries between two folders that exist."""
        if shutil.which("rsync") is None:
            raise UserError(f"the target {self.name} needs rsync on this machine's PATH.")
        # rsync names a host to its shell, but the target's own words name the real one.
        shell = ["sh", "-c", f'shift; exec {shlex.join(self._unattended())} "$@"', "sh"]
        quoted = " ".join("'" + word.replace("'", "''") + "'" for word in shell)  # rsync's own quoting
        # The folder is quoted here, since versions of rsync differ in how they pass on a remote path.
        command = ["rsync", "-e", quoted, f"--rsync-path=cd {shlex.quote(far)} && rsync", "-pt", *options]
        ends = [f"{near}/".replace("//", "/"), "remote:./"]
        command += ["--from0", "--files-from=-", *(ends if upward else ends[::-1])]
        with self._started(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as (process, said):
            process.communicate(b"".join(b"./" + os.fsencode(name) + b"\0" for name in names))
            if process.returncode not in (0, _FILES_VANISHED):
                raise self.failure(said, f"could not copy files {'to' if upward else 'from'}")

    def failure(self, said: IO[bytes], what: str = "cannot reach") -> LinkError:
        return LinkError(f"{what} {self.name}: {last_words(said) or 'the connection was closed'}")

    def failure_of(self, process: "subprocess.Popen[bytes]", said: IO[bytes]) -> RunyardError:
        """Why a shell has ended too soon."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if 0 <= process.wait(5) != _SSH_FAILED:
                return RunyardError(f"on {self.name}: {last_words(said, 12) or 'the shell ended at once'}")
        return self.failure(said)

    @contextlib.contextmanager
    def _started(
        self, command: list[str], **streams: Any
    ) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
        """Without a terminal, since BatchMode does not reach the ssh that goes to a jump host."""
        env = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}
        with tempfile.TemporaryFile() as said:  # not a pipe, which the shared connection would hold open
            process = subprocess.Popen(
                command, env=env, stderr=said, bufsize=0, start_new_session=True, **streams
            )
            try:
                yield process, said
            except BaseException:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)
                raise
            finally:
                for pipe in filter(None, (process.stdin, process.stdout)):
                    pipe.close()
                process.terminate()
                process.wait()

    def _unattended(self) -> list[str]:
        return [*self._command(), "-o", "BatchMode=yes", *self._words]

    def _command(self) -> list[str]:
        return ["ssh", "-T", *(f"-o{option}" for option in self._options)]

    @functools.cached_property
    def _options(self) -> list[str]:
        """What the user's own configuration says of sharing and of timeouts holds."""
        if shutil.which("ssh") is None:
            raise UserError(f"the target {self.name} needs ssh on this machine's PATH.")
        asked = subprocess.run(["ssh", "-G", *self._words], stdin=subprocess.DEVNULL, capture_output=True)
        if asked.returncode:
            said = asked.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise UserError(f"ssh refuses the target {self.name}: {said}")
        own = dict(line.partition(" ")[::2] for line in asked.stdout.decode(errors="replace").splitlines())
        options = ["RemoteCommand=none", "ClearAllForwardings=yes", "ControlMaster=auto"]
        if "controlpath" not in own:
            options.append(f"ControlPath={_sockets()}/%C")
        if own.get("controlpersist", "no") == "no":
            options.append(f"ControlPersist={_KEPT_OPEN}")
        if own.get("serveraliveinterval", "0") == "0":
            options.append("ServerAliveInterval=10")
        if own.get("connecttimeout", "none") == "none":
            options.append("ConnectTimeout=60")
        return options


def last_words(said: IO[bytes], most: int = 3) -> str:
    said.seek(max(0, os.fstat(said.fileno()).st_size - 4000))
    lines = [line.strip() for line in said.read().decode(errors="replace").splitlines()]
    return "\n  ".join([line for line in lines if line][-most:])


def _sockets() -> Path:
    """A socket's path must be short, so it cannot be below the home or macOS's TMPDIR."""
    own = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = Path(own if os.access(own, os.W_OK) else "/tmp", f"runyard-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise UserError(
            f"{folder} is not private to you, so ssh cannot keep its connection there. Remove it."
        )
    return folder


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
