"""Names the rank, node or link that is at fault, from the ranks' states and exits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from runyard.base.units import format_duration
from runyard.launch.nodes.messages import Exit
from runyard.launch.nodes.rendezvous import Rendezvous
from runyard.store.records import Incident, RankState

PATIENCE = 5  # times `hang_timeout`, for work that may rightly take long and shows no sign of life
FINALIZE = "MPI_Finalize"  # where a rank that has left the job waits for the others to leave
_LONG_PHASES = ("start", "compile", "evaluate", "save")
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|ncclRemoteError"
    r"|Timed out (waiting \d+ms|after \d+ seconds waiting for clients)|collective operation timeout"
    r"|Dist(Network|Store)Error|Gloo connectFullMesh failed|Application timeout caused pair closure"
    r"|gloo/transport/tcp/\w+\.cc:\d+\] (Read|write|Socket|Conn)|Horovod has been shut down"
)
# A download or a pipe can break in the same words.
_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d|torch[./]distributed|horovod", re.IGNORECASE)
_ECHO_LINES = 40  # a C++ stack may follow the message
_NOT_FROM_AN_ERROR = (0, 137, 139)


def is_echo(ended: Exit) -> bool:
    """Whether the rank failed only because another had gone, or never came."""
    if ended.verdict.exit_code in _NOT_FROM_AN_ERROR:
        return False
    lines = ended.last_lines[-_ECHO_LINES:]
    start = max((at for at, line in enumerate(lines) if "Traceback (most recent" in line), default=0)
    error = "\n".join(lines[start:])
    return bool(_ECHO.search(error) and _FROM_A_COLLECTIVE.search(error))


def works_on(state: RankState) -> bool:
    """Whether it is in a phase that may take long, and waits for no other rank."""
    return state.phase in _LONG_PHASES and is_on_its_own(state)


def is_on_its_own(state: RankState) -> bool:
    return not state.collective and state.state != "exited"


def hang(opening: str, states: list[RankState]) -> Incident:
    """`opening` says what was seen, such as "nothing advanced for 10s"."""
    suspects, finding, remedy = _suspects(states)
    return Incident(
        kind="hang",
        summary=f"{opening}: {finding}" if finding else opening,
        remedy=remedy,
        evidence=[state.describe() for state in states],
        suspects=[state.rank for state in suspects],
        hosts=sorted({state.host for state in suspects}),
        ranks=states,
    )


def stalled_files(host: str, seconds: float, states: list[RankState]) -> Incident:
    return Incident(
        kind="file-system",
        summary=f"the run's file system has not answered on {host} for {format_duration(seconds)}",
        remedy=f"Check the mount on {host} and its server, then resume the run.",
        evidence=[state.describe() for state in states],
        hosts=[host],
        ranks=states,
    )


def _suspects(states: list[RankState]) -> tuple[list[RankState], str, str]:
    """The ranks, what is wrong with them, and the remedy."""
    if frozen := [state for state in states if state.state == "frozen"]:
        remedy = "Find what stopped the process: SIGSTOP, a debugger, or a scheduler that suspends jobs."
        return frozen, f"{_named(frozen)} frozen", remedy
    living = [state for state in states if state.state != "exited"]
    waiting = [state for state in living if state.collective]
    leaving = [state for state in waiting if state.collective == FINALIZE]
    if len(waiting) < len(states) or 0 < len(leaving) < len(waiting):
        absent = [state for state in living if not state.collective]
        if not absent:
            gone = [state for state in states if state.state == "exited"] or leaving
            gone = [state for state in gone if state.exit_code == 0] or gone
            remedy = (
                "Give every rank the same number of steps, and let none leave before the last collective."
            )
            return gone, f"{_named(gone)} gone, while the others wait for it", remedy
        others = ", while the others wait for it" if len(absent) < len(states) else ""
        first = absent[0]
        place = f" at {first.place}" if first.place else ""
        remedy = "See what that line waits for. If it is only slow, raise hang_timeout."
        if first.state == "blocked on I/O":
            remedy = f"Check the disks and mounts of {first.host}."
        if len(states) > 1 and not others:
            if not any(state.stack for state in states):
                return [], "the ranks show no stacks", "If it is only slow, raise hang_timeout."
            return [], "no rank waits for another", remedy.replace("that line waits", "their lines wait")
        subject = _named(absent) if len(states) > 1 else "it is"
        return absent, f"{subject} {first.state}{place}{others}", remedy
    return _odd_ones_out(waiting)


def _odd_ones_out(states: list[RankState]) -> tuple[list[RankState], str, str]:
    by_call = defaultdict(list)
    for state in states:
        by_call[state.collective].append(state)
    if not by_call:
        return [], "", "If it is only quiet, raise hang_timeout."
    if all(re.search("(?i)recv|send", call) for call in by_call):
        remedy = "Give each receive a send that comes before it. If they have one, suspect the network."
        return [], f"every rank waits for another, in {' or '.join(by_call)}", remedy
    if len(by_call) == 1:
        remedy = "Suspect the network or the devices: run `runyard doctor`, and set NCCL_DEBUG=INFO on GPUs."
        return [], f"every rank waits in {states[0].collective}, so none holds up the others", remedy
    remedy = "Make every rank call the same collectives in the same order, whatever its data or rank."
    # The usual call is the majority's, else the one made most often before, else that of the furthest step.
    measures: list[Callable[[list[RankState]], float]] = [
        lambda group: 2 * len(group) > len(states),
        lambda group: max(state.precedents for state in group),
    ]
    if all(state.step is not None for state in states):
        measures.append(lambda group: max(state.step or 0 for state in group))
    for measure in measures:
        lowest = min(map(measure, by_call.values()))
        odd = [state for group in by_call.values() if measure(group) == lowest for state in group]
        if rest := [state for state in states if state not in odd]:
            place = f" at {odd[0].place}" if odd[0].place else ""
            calls = f"{odd[0].collective}{place}, while the others wait in {rest[0].collective}"
            return odd, f"{_named(odd)} in {calls}", remedy
    return [], f"the ranks wait in different collectives: {', '.join(by_call)}", remedy


def _named(states: Iterable[RankState]) -> str:
    numbers = [str(state.rank) for state in states]
    if len(numbers) == 1:
        return f"rank {numbers[0]} is"
    return f"ranks {', '.join(numbers[:8])}{' and more' if len(numbers) > 8 else ''} are"


_OTHER_NODES = "With `retries`, the job is started again on nodes that answer."


def lost_node(rendezvous: Rendezvous, node: int, is_silent: bool) -> Incident:
    label, host = rendezvous.node.label(node), rendezvous.node.host_of(node)
    if is_silent:
        seen = f"Nothing came from {rendezvous.interfaces[node]} for {format_duration(rendezvous.timeout)}."
        summary = f"{label} was lost: it is down, frozen, or cut off from every network"
    else:
        seen = "Its connection to node 0 was closed without a report."
        summary = f"{label} was lost: its supervisor was killed"
    return Incident(
        kind="node", summary=summary, remedy=f"Check {host}. {_OTHER_NODES}", evidence=[seen], hosts=[host]
    )


def cut_link(rendezvous: Rendezvous, node: int) -> Incident:
    seen = "The supervisors lost each other, while both continued to write in the run's folder."
    return _broken_link(rendezvous, 0, node, seen)


def unreachable_node(rendezvous: Rendezvous, source: int, target: int, error: str) -> Incident:
    return _broken_link(rendezvous, source, target, f"A new connection to node {target} failed: {error}.")


def _broken_link(rendezvous: Rendezvous, source: int, target: int, seen: str) -> Incident:
    ends = [f"{rendezvous.node.label(end)} at {rendezvous.interfaces[end]}" for end in (source, target)]
    return Incident(
        kind="link",
        summary=f"the link between {ends[0]} and {ends[1]} is cut",
        remedy=f"Check the network and the firewalls between them. No rank is at fault. {_OTHER_NODES}",
        evidence=[seen],
        hosts=[rendezvous.node.host_of(end) for end in (source, target)],
    )
