"""One exchange with the agent, which is installed there if need be, and ends when the exchange does."""

import contextlib
import time
from collections.abc import Iterator
from typing import TypeVar

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.launch.ssh import installation
from runyard.launch.ssh.connection import Connection, LinkError
from runyard.launch.ssh.messages import GREETING, Channel, Hello, Message, Notice, Refusal
from runyard.spec.target import Target
from runyard.store.remote_homes import RemoteHome

M = TypeVar("M", bound=Message)


class Session:
    def __init__(
        self, remote: RemoteHome, target: Target, connection: Connection, channel: Channel, began: float
    ) -> None:
        self.remote = remote
        self.target = target
        self.connection = connection
        self.channel = channel
        self.took = time.monotonic() - began
        self.base = self.expect(Hello).base  # the folder there that holds all of this home's

    def ask(self, message: Message, kind: type[M]) -> M:
        self.channel.send(message)
        return self.expect(kind)

    def expect(self, kind: type[M]) -> M:
        answer = self.receive()
        assert isinstance(answer, kind), answer
        return answer

    def receive(self) -> Message:
        while isinstance(answer := self.channel.receive(), Notice):
            notice(answer.text)
        if isinstance(answer, Refusal):
            kind = UserError if answer.exit_code == UserError.exit_code else RunyardError
            raise kind(f"on {self.target.name}: {answer.text}")
        return answer


@contextlib.contextmanager
def session(
    remote: RemoteHome, target: Target | None = None, *, environment: str = "", patience: float | None = None
) -> Iterator[Session]:
    """With `patience`, in seconds, it is a look in passing, which asks nothing and builds nothing."""
    record = remote.record()
    target = target or record.target
    connection = Connection(target)
    if patience is None:
        connection.sign_in()
    script = installation.agent_script(target, record.id, environment)
    for _ in range(2):
        began = time.monotonic()
        with _shell(connection, script, patience) as channel:
            if (greeting := _greeting(channel)) == b"A":
                yield Session(remote, target, connection, channel, began)
                return
        if greeting == b"E" and patience is not None:
            raise LinkError(f"runyard needs new packages on {target.name}. To install them: runyard pull")
        notice(f"Installing runyard on {target.name}.")
        installing = installation.install_script(target, record.id, may_build=patience is None)
        with _shell(connection, installing, patience, installation.archive()):
            pass
    raise RunyardError(
        f"runyard is gone from {target.ssh.folder} on {target.name} as soon as it is installed."
    )


@contextlib.contextmanager
def _shell(
    connection: Connection, script: bytes, patience: float | None, archive: bytes | None = None
) -> Iterator[Channel]:
    with connection.shell() as (process, said):
        assert process.stdin is not None and process.stdout is not None
        channel = Channel(process.stdout.fileno(), process.stdin.fileno())
        channel.patience = patience
        try:
            channel.write(script)
            if archive is not None:
                _greeting(channel)
                channel.write(archive)
                process.stdin.close()
                _greeting(channel)
            yield channel
        except (EOFError, BrokenPipeError):
            raise connection.failure_of(process, said) from None
        except TimeoutError:
            raise LinkError(f"{connection.name} has not answered for {patience:.0f} s") from None


def _greeting(channel: Channel) -> bytes:
    seen = b""
    while seen != GREETING:
        seen = (seen + channel.read(1))[-len(GREETING) :]
    return channel.read(1)
