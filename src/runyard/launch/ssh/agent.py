"""The process that answers the laptop on the other machine. It lives for one exchange."""

import contextlib
import gc
import importlib
import io
import os
import shlex
import shutil
import sys
import tempfile
import traceback
import types
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.base.files import remove_tree
from runyard.launch.ssh import messages as said
from runyard.launch.ssh.messages import GREETING, Channel, Done, Message
from runyard.store.home import Home
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep

_PATIENCE = 60.0  # for numbers, while a second try of the same submission would have to wait
_FOR_SUBMITTING = (
    "spec.settings",
    "plan.planner",
    "launch.submit.submission",
    "launch.ssh.launching",
    "launch.ssh.reporting",
    "launch.slurm.backend",
)


class _Notices(io.TextIOBase):
    """Takes the place of standard error, and passes on what child processes have printed too."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sent = 0
        for descriptor in (1, 2):
            os.dup2(self._file.fileno(), descriptor)
        self._own = ""

    def write(self, text: str) -> int:
        self._own += text
        return len(text)

    def flush(self) -> None:
        printed = os.pread(self._file.fileno(), 1 << 20, self._sent)
        self._sent += len(printed)
        text, self._own = printed.decode(errors="replace") + self._own, ""
        if text.strip():
            with contextlib.suppress(OSError):  # the work goes on without the link
                self._channel.send(said.Notice(text.rstrip("\n")))


class Agent:
    def __init__(self, base: Path, channel: Channel) -> None:
        self._base, self._channel = base, channel
        self._home = Home(base / "runs")

    def serve(self) -> None:
        while True:
            request = self._channel.receive()
            self._home.create()
            answer = self._answer(request)
            sys.stderr.flush()
            if answer is not None:
                self._channel.send(answer)
            if isinstance(request, said.Survey | said.Blobs | said.Prepare):
                self._load_ahead()

    def _load_ahead(self) -> None:
        """A submission follows, and the answer's way to the laptop and back is time to spare."""
        for module in _FOR_SUBMITTING:
            if not self._channel.has_input():
                importlib.import_module(f"runyard.{module}")

    def _answer(self, request: Message) -> Message | None:
        """Each kind loads only what it needs, since a look comes every few seconds."""
        home = self._home
        match request:
            case said.Look():
                from runyard.launch.ssh.reporting import is_busy, news

                was_busy = is_busy(self._base)
                for item in news(home, request):
                    self._channel.send(item)
                return said.Looked(was_busy)
            case said.ListFiles():
                from runyard.launch.ssh.reporting import listing

                return listing(home.run(str(request.run)), request.paths)
            case said.Submit():
                from runyard.launch.ssh.launching import launch

                return launch(self._base, home, request, self._ask)
            case said.Cancel():
                from runyard.launch.backend.wait import cancel_and_wait

                cancel_and_wait(home, home.existing(request.runs))
            case said.Remove():
                self._remove(request)
            case _:
                return self._take_in(request)
        return Done()

    def _take_in(self, request: Message) -> Message | None:
        from runyard.launch.ssh.receiving import Receiver

        receiver = Receiver(self._base, self._home)
        match request:
            case said.Survey():
                return receiver.survey(request)
            case said.Blobs():
                lacking = receiver.store(request)
                return lacking if request.manifests else None
            case said.Prepare():
                receiver.lay_out(request)
                self._enter(request.environment)
            case said.Receive():
                return receiver.receive(request)
            case said.Adopt():
                receiver.adopt(request)
            case said.SweepNews():
                receiver.adopt_sweep(request)
        return Done()

    def _enter(self, wanted: said.Environment | None) -> None:
        """Runs start from this process's Python, so it becomes the environment's."""
        if wanted is not None:
            from runyard.launch.ssh.environments import build
            from runyard.store.snapshots import Snapshots

            folder = build(wanted, self._base.parent / "envs", Snapshots(self._home.path))
            if not folder.samefile(sys.prefix):
                python = str(folder / "bin" / "python")
                os.execv(python, [python, *sys.orig_argv[1:], *map(str, self._channel.descriptors)])

    def _ask(self, request: said.Reserve) -> list[int]:
        self._channel.patience = _PATIENCE
        self._channel.send(request)
        answer = self._channel.receive()
        self._channel.patience = None
        assert isinstance(answer, said.Numbers)
        return answer.numbers

    def _remove(self, request: said.Remove) -> None:
        runs = self._home.existing(request.runs)
        if live := [run for run in runs if state_of(run).status in LIVE]:
            raise RunyardError(f"run {live[0].id} has not ended, so nothing was removed. Cancel it first.")
        for run in runs:
            remove_tree(run.path)
        for number in request.sweeps:
            remove_tree(Sweep(self._home.path, number).path)


def main() -> None:
    gc.set_threshold(200_000)  # it makes many objects and next to no garbage
    base, source, *inherited = sys.argv[1:]
    if inherited:  # in the project's environment, with `Prepare` yet to be answered
        channel = Channel(*map(int, inherited))
        channel.send(Done())
    else:
        channel = Channel(os.dup(0), os.dup(1))
        for descriptor in channel.descriptors:
            os.set_inheritable(descriptor, True)
        channel.write(GREETING + b"A")
        channel.send(said.Hello(base))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _set_variables(base, source)
    try:
        sys.stderr = _Notices(channel)
        Agent(Path(base), channel).serve()
    except (EOFError, BrokenPipeError, TimeoutError):
        return
    except Exception as error:
        text = str(error) if isinstance(error, RunyardError) else traceback.format_exc()
        if isinstance(error, OSError):
            text = f"{error.filename or base}: {error.strerror}."
        elif _is_misfit(error):
            remedy = shlex.join([sys.executable, "-m", "pip", "install", "-r", f"{source}/requirements.txt"])
            text = f"{sys.executable} cannot run this runyard: {error}. On that machine, run: {remedy}"
        with contextlib.suppress(OSError, EOFError):
            sys.stderr.flush()
            channel.send(said.Refusal(text, getattr(error, "exit_code", 1)))
            while True:  # the laptop may still be sending, and must get as far as reading this
                channel.receive()


def _is_misfit(error: Exception) -> bool:
    """Whether a package is missing, or lacks something as its other versions do."""
    return isinstance(error, ImportError) or (
        isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType)
    )


def _set_variables(base: str, source: str) -> None:
    programs, name = os.path.split(sys.executable)
    if shutil.which(name) != sys.executable:
        os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"RUNYARD_HOME": f"{base}/runs", "RUNYARD_SOURCE": source}
    if Path(sys.prefix).parent == Path(base).parent / "envs":  # `uv run` takes it as it is
        os.environ |= {"VIRTUAL_ENV": sys.prefix, "UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_NO_SYNC": "1"}
