"""The reports of what can go wrong between nodes once a job runs."""

from runyard.base.units import format_duration
from runyard.launch.placement import Placement
from runyard.store.incidents import Incident

_OTHER_NODES = "With `retries`, the job is started again on nodes that answer."


def lost_node(placement: Placement, node: int, is_silent: bool) -> Incident:
    label, host = placement.node.label(node), placement.node.host_of(node)
    if is_silent:
        seen = f"Nothing came from {placement.interfaces[node]} for {format_duration(placement.timeout)}."
        summary = f"{label} was lost: it is down, frozen, or cut off from every network"
    else:
        seen = "Its connection to node 0 was closed without a report."
        summary = f"{label} was lost: its supervisor was killed"
    return Incident(
        kind="node", summary=summary, remedy=f"Check {host}. {_OTHER_NODES}", evidence=[seen], hosts=[host]
    )


def cut_link(placement: Placement, node: int) -> Incident:
    seen = "The supervisors lost each other, while both went on writing in the run's folder."
    return _broken_link(placement, 0, node, seen)


def unreachable_node(placement: Placement, source: int, target: int, error: str) -> Incident:
    return _broken_link(placement, source, target, f"A new connection to node {target} failed: {error}.")


def _broken_link(placement: Placement, source: int, target: int, seen: str) -> Incident:
    ends = [f"{placement.node.label(end)} at {placement.interfaces[end]}" for end in (source, target)]
    return Incident(
        kind="link",
        summary=f"the link between {ends[0]} and {ends[1]} is cut",
        remedy=f"Check the network and the firewalls between them. No rank is at fault. {_OTHER_NODES}",
        evidence=[seen],
        hosts=[placement.node.host_of(end) for end in (source, target)],
    )
