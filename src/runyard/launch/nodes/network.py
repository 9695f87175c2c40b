"""From what each node has and reaches to the interfaces that the job will use, or to why there are none.

Only the addresses of the job's own nodes are tried. Among the interfaces that all nodes reach, the order of
preference is: on node 0's network, not a bridge or tunnel, InfiniBand, fastest.
"""

from collections import Counter

from runyard.base.errors import RunyardError
from runyard.launch.host.interfaces import Interface, selected_by
from runyard.launch.nodes.rendezvous import Node
from runyard.store.records import Incident, Record


class Hello(Record, kw_only=True):
    """`node-K/hello.json`."""

    network: str  # equal for supervisors that share a loopback interface
    port: int
    token: str
    interfaces: list[Interface]
    forced: dict[str, str]  # the *_SOCKET_IFNAME variables that are set for the job
    versions: dict[str, str]

    def required(self) -> list[Interface]:
        return [
            interface
            for variable, value in self.forced.items()
            for interface in selected_by(variable, value, self.interfaces)
        ]


Reach = dict[int, dict[str, str]]
"""`node-K/reach.json`: for each other node and each address tried, the error, or nothing."""


class CheckFailed(RunyardError):
    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.summary)
        self.incident = incident


def compare_versions(node: Node, hellos: list[Hello]) -> None:
    for rank, hello in enumerate(hellos):
        for name in sorted(hello.versions.keys() | hellos[0].versions.keys()):
            first, other = (one.versions.get(name, "missing") for one in (hellos[0], hello))
            if first != other:
                incident = Incident(
                    kind="versions",
                    summary=f"{name} is {other} on {node.label(rank)}, but {first} on {node.label(0)}",
                    remedy="Use one environment on every node: a shared one, named by the target's `python`.",
                    hosts=[node.host_of(rank)],
                )
                raise CheckFailed(incident)


def candidates(hellos: list[Hello], *, routed: bool) -> list[list[Interface]]:
    """For each node, the addresses worth trying. Unless `routed`, only those of networks that all are on."""
    if len({hello.network for hello in hellos}) == 1:
        return [
            [one for one in hello.interfaces if one.is_loopback or one in hello.required()]
            for hello in hellos
        ]
    common = set.intersection(*({one.network for one in hello.interfaces} for hello in hellos))
    # An address that two machines have, such as Docker's bridge or loopback, leads to neither from outside.
    owners = Counter(
        address for _, address in {(h.network, one.address) for h in hellos for one in h.interfaces}
    )
    return [
        [
            one
            for one in hello.interfaces
            if owners[one.address] == 1
            and (one.network in common or one in hello.required() or (routed and not one.is_virtual))
        ]
        for hello in hellos
    ]


def choose(node: Node, hellos: list[Hello], reaches: list[Reach]) -> list[Interface]:
    chosen: list[Interface] = []
    for rank, hello in enumerate(hellos):
        tried = {source: reach[rank] for source, reach in enumerate(reaches) if source != rank}
        working = [
            one for one in hello.interfaces if all(seen.get(one.address) == "" for seen in tried.values())
        ]
        working.sort(
            key=lambda one: (
                bool(chosen) and one.network != chosen[0].network,
                one.is_virtual,
                not one.name.startswith("ib"),
                -one.speed,
            )
        )
        evidence = [f"{node.label(rank)} has {', '.join(map(str, hello.interfaces))}."] + [
            f"{node.label(source)} to {address} port {hello.port}: {error}"
            for source, seen in tried.items()
            for address, error in seen.items()
            if error
        ]
        if not working:
            raise CheckFailed(_unreachable(node, rank, tried, evidence))
        for variable, value in hello.forced.items():
            selected = selected_by(variable, value, hello.interfaces)
            if not selected or not set(selected) <= set(working):
                wrong = next((one for one in selected if one not in working), None)
                problem = (
                    f"selects {wrong}, which the other nodes cannot reach"
                    if wrong
                    else "matches no interface"
                )
                incident = Incident(
                    kind="interface",
                    summary=f"on {node.label(rank)}, {variable}={value} {problem}",
                    remedy=f"Unset {variable}, so that runyard chooses, or set it to {working[0].name}.",
                    evidence=evidence,
                    hosts=[node.host_of(rank)],
                )
                raise CheckFailed(incident)
        chosen.append((hello.required() or working)[0])
    return chosen


def _unreachable(node: Node, rank: int, tried: Reach, evidence: list[str]) -> Incident:
    host = node.host_of(rank)
    if not any(tried.values()):
        return Incident(
            kind="interface",
            summary=f"{node.label(rank)} has no IPv4 address that the other nodes could use",
            remedy=f"Give {host} an IPv4 address on a network that reaches the other nodes.",
            evidence=evidence,
            hosts=[host],
        )
    source = max(tried, key=lambda source: (all(tried[source].values()), any(tried[source].values())))
    errors = ", ".join(f"{address}: {error}" for address, error in tried[source].items() if error)
    return Incident(
        kind="link",
        summary=f"the link from {node.label(source)} to {node.label(rank)} is blocked ({errors})",
        remedy=f"Check the route to {host} and its firewall. Ranks listen on any port of "
        "net.ipv4.ip_local_port_range, so open that whole range between the nodes.",
        evidence=evidence,
        hosts=[node.host_of(source), host],
    )
