"""Watches runs that a cluster owns, through their folders. Ending the watch does not end them."""

import time

from runyard.launch.backend.cancel import request_cancel
from runyard.launch.backend.interface import Listener, backend_of, refresh
from runyard.launch.host.signals import Signals
from runyard.store.home import Home
from runyard.store.records import DamagedRecord
from runyard.store.remote_homes import remote_homes
from runyard.store.run import Run
from runyard.store.status import LIVE, State, state_of

_POLL_SECONDS = 0.2
_NOTICE_SECONDS = 20.0
_REST = 10  # times as long as a round took, since a large sweep's folders may be on a shared server


def follow(home: Home, runs: list[Run], listener: Listener) -> int | None:
    """Until every run has ended. Returns the signal that cut it short, if one did."""
    signals, started, followed = Signals(), set(), runs
    speakers: dict[str, Run] = {}  # one run for each reason to wait, not every trial of a sweep
    try:
        while runs and signals.received is None:
            refresh(home)
            began, live = time.monotonic(), []
            for run in runs:
                state = _state_of(run)
                if run not in started and (state.status == "running" or state.exit_code is not None):
                    started.add(run)
                    listener.started(run)
                if state.status not in LIVE:
                    listener.ended(run)
                    continue
                live.append(run)
                if (why := _waiting_for(state)) and speakers.setdefault(why, run) is run:
                    listener.waiting(run, why)
            listener.tick()
            if runs := live:
                signals.sleep(max(_POLL_SECONDS, min(_REST * (time.monotonic() - began), 10.0)))
    finally:
        signals.restore()
    if signals.received is None:
        await_notices(home, followed)
    return signals.received


def await_notices(home: Home, runs: list[Run]) -> None:
    """A node behind ssh may yet find that it cannot reach a webhook, and leave that to this machine."""
    remotes, deadline = remote_homes(home.path), time.monotonic() + _NOTICE_SECONDS
    while time.monotonic() < deadline and any(
        remote.is_open(run) and _has_ended_with_notices(run) and not remote.contact().silence
        for remote in remotes
        for run in runs
    ):
        time.sleep(_POLL_SECONDS)
        refresh(home)


def _has_ended_with_notices(run: Run) -> bool:
    return _state_of(run).outcome is not None and bool(run.latest().request().job.notify)


def cancel_and_wait(home: Home, runs: list[Run]) -> None:
    """The queued ones come first, so that none starts in the place of one that ends."""
    remaining = [run for run in reversed(runs) if state_of(run).status in (*LIVE, "lost")]
    while remaining:
        going = [run for run in remaining if request_cancel(run)]
        ended = set(remaining) - set(going)
        for target in {(found := run.latest().request().target).backend: found for run in ended}.values():
            backend_of(target).cancel(list(ended))
        if remaining := going:
            time.sleep(_POLL_SECONDS / 2)
            refresh(home)


def _waiting_for(state: State) -> str:
    """Without the job's id, which differs from trial to trial."""
    if state.status != "queued":
        return ""
    if (news := state.news) is None:
        if state.remark.startswith("as of"):  # which would be news every second
            return ""
        if state.reason.startswith("for "):
            return state.reason
        return "" if state.remark in ("", state.reason) else f"in its queue ({state.remark})"
    return f"for {news.scheduler}, where it is {news.condition()}" if news.is_pending else ""


def _state_of(run: Run) -> State:
    try:
        return state_of(run)
    except (FileNotFoundError, DamagedRecord):  # it has been removed
        return State("lost")
