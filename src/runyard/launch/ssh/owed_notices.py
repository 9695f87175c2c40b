"""A webhook that the other machine cannot reach is posted to from this one, once."""

import contextlib
import json
import time
from collections.abc import Iterator

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.files import revalidate, write_atomic
from runyard.launch.notices import delivery
from runyard.launch.notices.announce import Try, ending_of, hang_stem
from runyard.launch.ssh.messages import Owed
from runyard.spec.notify import is_webhook
from runyard.store.launchers import is_fresh
from runyard.store.remote_homes import RemoteHome
from runyard.store.run import Run


def owed(runs: list[Run], *, have_ended: bool) -> Iterator[Owed]:
    """On the other machine. These runs have all ended, or are all running."""
    told: set[int] = set()  # sweeps
    for run in reversed(runs):
        with contextlib.suppress(OSError, RunyardError):
            entries = enumerate(run.latest().request().job.notify)
            if not (webhooks := [number for number, entry in entries if delivery.names_webhook(entry)]):
                continue
            if (trial := run.record().trial) is not None:
                if trial.sweep in told:
                    continue
                told.add(trial.sweep)
            yield from _of_end(run, webhooks) if have_ended else _of_hang(run, webhooks)


def _of_end(run: Run, webhooks: list[int]) -> Iterator[Owed]:
    if (ending := ending_of(run)) is None:
        return
    revalidate(ending.stem.parent)
    for number in webhooks:
        first = Try.first(ending.stem, number)
        if (facts := _left_by(first)) is not None:
            yield Owed(run.id, number, _name_of(first, run), facts)
        elif _is_under_way(first, ending.runs):
            yield Owed(run.id, number, _name_of(first, run), None)


def _is_under_way(first: Try, runs: list[Run]) -> bool:
    """A try that is old and not over was killed. It may have been delivered, so it is not repeated."""
    if first.over_path.exists() or first.second.over_path.exists():
        return False
    return is_fresh(first.claim, first.second.claim, *(run.latest().outcome_path for run in runs))


def _of_hang(run: Run, webhooks: list[int]) -> Iterator[Owed]:
    for number in webhooks:
        if (facts := _left_by(first := Try.first(hang_stem(run), number))) is not None:
            yield Owed(run.id, number, _name_of(first, run), facts)


def _left_by(first: Try) -> bytes | None:
    """The notice, once it is sure that no host of this machine has sent it, or ever will."""
    second = first.second
    if first.unsent_path.exists() and second.take():
        write_atomic(second.unsent_path, first.unsent_path.read_bytes(), "owner")
    return second.unsent_path.read_bytes() if second.unsent_path.exists() else None


def _name_of(first: Try, run: Run) -> str:
    return "-".join(first.claim.relative_to(run.path.parent).parts)


def send(remote: RemoteHome, debts: list[Owed]) -> set[int]:
    """On this machine. Returns the runs to ask about again."""
    deadline, waiting = time.monotonic() + delivery.SECONDS, set()
    for debt in debts:
        seconds = deadline - time.monotonic()
        if debt.facts is None or seconds < delivery.SECONDS / 3:
            waiting.add(debt.run)
        elif remote.claim_notice(debt.name):
            _post(Run(remote.home / str(debt.run)), debt.entry, debt.facts, seconds)
    return waiting


def _post(run: Run, number: int, facts: bytes, seconds: float) -> None:
    """Never to a command, which is meant for the other machine, and known only from its records."""
    secrets = delivery.known_secrets()
    try:
        written = run.latest().request().job.notify[number]
        address = delivery.revealed(written, run, secrets) if delivery.names_webhook(written) else ""
        if is_webhook(address):
            delivery.post(address, json.loads(facts), seconds)
    except Exception as error:  # a notice never fails a command that looks at a run
        notice(secrets.scrub(f"warning: neither machine could send the notice of run {run.id}: {error}."))
