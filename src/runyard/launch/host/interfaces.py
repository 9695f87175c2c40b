"""This machine's network interfaces, read from the kernel: nothing is sent."""

import ipaddress
import socket
import sys

import msgspec
import psutil

_VIRTUAL = ("docker", "br-", "virbr", "veth", "flannel", "cni", "cali", "tun", "tap", "lxc", "podman", "wg")


class Interface(msgspec.Struct, frozen=True):
    name: str
    address: str
    network: str
    speed: int = 0  # Mbit/s; 0 if unknown

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def is_loopback(self) -> bool:
        return self.address.startswith("127.")

    @property
    def is_virtual(self) -> bool:
        return self.name.startswith(_VIRTUAL)


LOOPBACK = Interface("lo" if sys.platform == "linux" else "lo0", "127.0.0.1", "127.0.0.0/8")


def interfaces() -> list[Interface]:
    """Those that are up, in the kernel's order, each with its first IPv4 address as Gloo would take it."""
    statistics, found = psutil.net_if_stats(), []
    for name, addresses in psutil.net_if_addrs().items():
        first = next((entry for entry in addresses if entry.family == socket.AF_INET), None)
        if first is not None and name in statistics and statistics[name].isup:
            network = ipaddress.ip_network(f"{first.address}/{first.netmask or 32}", strict=False)
            found.append(Interface(name, first.address, str(network), statistics[name].speed))
    return found


def selected_by(variable: str, value: str, among: list[Interface]) -> list[Interface]:
    """The interfaces that must work, given that setting. Gloo uses all that it names; NCCL meets on one."""
    if variable.startswith("GLOO"):
        named = [interface for name in value.split(",") for interface in among if interface.name == name]
        return named if len(named) == len(value.split(",")) else []
    excludes, value = value.startswith("^"), value.removeprefix("^")
    is_exact, names = value.startswith("="), tuple(filter(None, value.removeprefix("=").split(",")))
    matches = [
        interface
        for interface in among
        if (interface.name in names if is_exact else interface.name.startswith(names)) != excludes
    ]
    return matches[:1]
