"""What NCCL_DEBUG=INFO says of each host, and the faults that show only when the hosts are compared."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runyard.diagnose import causes
from runyard.diagnose.findings import Finding, listing
from runyard.diagnose.reading import Line

WORDS = ("Using", "NET/IB", "NCCL version", "set by environment", "Init START", " COMPLETE", "Launch mode")

# The bracket is the CUDA device, not the rank.
_PREFIX = re.compile(r"(?<![\w.-])([\w.-]+):(\d+):\d+ \[-?\d+\] (?:NCCL )?INFO (.*)")
_VERSION = re.compile(r"NCCL version (\d+\.\d+\.\d+)(?:\S*?\+cuda| compiled with CUDA )?(\d+\.\d+)?")
_INTERFACE = re.compile(r"([\w.@-]+):(\d+\.\d+\.\d+\.\d+|[0-9a-f]*:[0-9a-f:]+)(?:%[\w.@-]+)?(?:<\d+>|\s|$)")
_ADAPTER = re.compile(r"\[\d+\] ?([\w.]+):(?:\w+:)?(\d+)/(IB|RoCE)")
_VIRTUAL = ("docker", "br-", "veth", "virbr", "flannel", "cni", "cali", "tun", "vxlan", "lxcbr", "podman")
_PER_HOST = ("NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE")
_TRANSPORT_CHOSEN = 2


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    line: Line


@dataclass
class Host:
    name: str
    processes: set[str] = field(default_factory=set)
    control: dict[str, Interface] = field(default_factory=dict)  # the first is the one in use
    sockets: dict[str, Interface] = field(default_factory=dict)
    adapters: dict[str, None] = field(default_factory=dict)
    transport: str = ""
    transport_line: Line | None = None
    variables: dict[str, tuple[Line, int]] = field(default_factory=dict)  # with the stage that printed each

    @property
    def stage(self) -> int:
        return _TRANSPORT_CHOSEN if self.transport else int(bool(self.control or self.sockets))

    def in_use(self) -> list[Interface]:
        """Over InfiniBand, only the first carries anything."""
        known = list((self.control | self.sockets).values())
        return known if self.transport == "Socket" or not (self.transport or self.adapters) else known[:1]

    def describe(self) -> str:
        interfaces = listing(f"{interface.name} ({interface.address})" for interface in self.in_use())
        parts = [
            f"{len(self.processes)} process{'es' if len(self.processes) > 1 else ''}",
            interfaces and f"interface {interfaces}",
            self.transport and f"transport {self.transport}",
            self.adapters and f"adapter {listing(self.adapters)}",
        ]
        return f"{self.name}: {', '.join(str(part) for part in parts if part)}."


class NcclSetup:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self._versions: dict[str, Line] = {}
        self._cuda: set[str] = set()
        self._starting: set[tuple[str, str]] = set()  # the processes between Init START and Init COMPLETE
        self._has_completed = False

    @property
    def is_complete(self) -> bool:
        return self._has_completed and not self._starting

    def read(self, line: Line) -> None:
        if version := _VERSION.search(line.text):
            self._versions.setdefault(version[1], line)
            self._cuda.update(filter(None, [version[2]]))
        if "INFO" not in line.text or not (match := _PREFIX.search(line.text)):
            return
        name, process, message = match.groups()
        host = self.hosts.get(name) or self.hosts.setdefault(name, Host(name))
        host.processes.add(process)
        if variable := re.match(r"(\w+) set by environment", message):
            host.variables.setdefault(variable[1], (line, host.stage))
        elif transport := re.match(r"Using (?:internal Network|network) (.+)", message):
            host.transport, host.transport_line = transport[1].strip(), line
        elif message.startswith(("Bootstrap", "NET : Using", "NET/Socket : Using")):
            known = host.sockets if message.startswith("NET/") else host.control
            for interface, address in _INTERFACE.findall(message):
                known.setdefault(interface, Interface(interface, address, line))
        elif message.startswith("NET/IB"):
            host.adapters |= {"{}:{}/{}".format(*parts): None for parts in _ADAPTER.findall(message)}
        elif "Init START" in message:
            self._starting.add((name, process))
        elif re.search(r"- (?:Init )?COMPLETE|^Launch mode", message):
            self._starting.discard((name, process))
            self._has_completed |= " nranks 1 " not in message

    def describe(self) -> list[str]:
        cuda = f", CUDA {listing(sorted(self._cuda))}" if self._cuda else ""
        notes = [f"NCCL {listing(self._versions)}{cuda}."] if self._versions else []
        if self.hosts:
            processes = sum(len(host.processes) for host in self.hosts.values())
            state = (
                "NCCL finished its set-up" if self.is_complete else "no line says that its set-up finished"
            )
            notes.append(
                f"NCCL reports from {processes} process{'es' if processes > 1 else ''} "
                f"on {listing(self.hosts)}; {state}."
            )
        return notes + [host.describe() for host in list(self.hosts.values())[:8]]

    def wrong_addresses(self) -> Iterator[Finding]:
        """Choices that work on one host, and seldom between two."""
        used = [(host, interface) for host in self.hosts.values() for interface in host.in_use()]
        if virtual := [interface for _, interface in used if interface.name.startswith(_VIRTUAL)]:
            names = listing(dict.fromkeys(interface.name for interface in virtual))
            yield causes.UNROUTED.found([interface.line for interface in virtual[:4]], names)
        owners = defaultdict(set)
        for host, interface in used:
            owners[interface.address].add(host.name)
        unreachable = [
            interface
            for _, interface in used
            if interface not in virtual
            and (interface.address.startswith(("127.", "::1", "fe80:")) or len(owners[interface.address]) > 1)
        ]
        if unreachable and len(self.hosts) > 1:
            addresses = listing(dict.fromkeys(f"{one.name} ({one.address})" for one in unreachable))
            yield causes.LOOPBACK.found([interface.line for interface in unreachable[:4]], addresses)

    def far_apart(self) -> list[Interface]:
        """One interface from each network, if there are several. NCCL prints no masks, so this is a hint."""
        firsts = [interface for host in self.hosts.values() for interface in host.in_use()[:1]]
        networks = {tuple(one.address.split(".")[:2]): one for one in firsts if "." in one.address}
        return list(networks.values()) if len(networks) > 1 else []

    def differences(self) -> Iterator[Finding]:
        if len(self._versions) > 1:
            yield causes.VERSIONS.found(self._versions.values(), listing(self._versions))
        hosts = list(self.hosts.values())
        details, evidence = [], []
        if len(transports := {host.transport: host for host in hosts if host.transport}) > 1:
            details.append(listing(f"{host.name} uses {name}" for name, host in transports.items()))
            evidence += [host.transport_line for host in transports.values()]
        for name, (line, stage) in {k: v for host in hosts for k, v in host.variables.items()}.items():
            # A host whose log stops before the point where it would have printed the variable proves nothing.
            reached = min(stage + 1, _TRANSPORT_CHOSEN)
            without = [host.name for host in hosts if name not in host.variables and host.stage >= reached]
            if without and name not in _PER_HOST:
                details.append(f"{name} is not set on {listing(without)}")
                evidence.append(line)
        if details:
            yield causes.ENVIRONMENT.found(evidence[:6], "; ".join(details[:4]))
