"""Options of Slurm's `sbatch`, read as it reads them."""

import math
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_SHORT = {
    **{"A": "account", "a": "array", "b": "begin", "B": "extra-node-info", "c": "cpus-per-task"},
    **{"C": "constraint", "d": "dependency", "D": "chdir", "e": "error", "F": "nodefile", "G": "gpus"},
    **{"H": "hold", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "m": "distribution"},
    **{"M": "clusters", "n": "ntasks", "N": "nodes", "o": "output", "O": "overcommit", "p": "partition"},
    **{"q": "qos", "Q": "quiet", "s": "oversubscribe", "S": "core-spec", "t": "time", "v": "verbose"},
    **{"w": "nodelist", "W": "wait", "x": "exclude"},
}
# These take no value, or one only after `=`.
_SWITCHES = (
    "consolidate-segments contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue "
    "oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports spread-job "
    "spread-segments stepmgr test-only use-min-nodes verbose wait"
).split()
_WITH_A_VALUE = (
    "batch bb comment container cpus-per-gpu export export-file gpus-per-node gpus-per-socket gpus-per-task "
    "gres gres-flags mail-type mail-user mem mem-per-cpu mem-per-gpu ntasks-per-core ntasks-per-gpu "
    "ntasks-per-node ntasks-per-socket open-mode reservation signal time-min tmp wrap"
).split()
_KNOWN = {*_SHORT.values(), *_SWITCHES, *_WITH_A_VALUE}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?::|$)")
GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")

Options = dict[str, str | None]
"""By long name. A switch has no value."""


class Option(NamedTuple):
    name: str
    value: str | None

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={shlex.quote(self.value)}"


class Gpus(NamedTuple):
    per_node: int
    kind: str | None


def parse_line(line: str) -> Iterator[Option]:
    """What follows `#SBATCH`. Raises ValueError."""
    words = shlex.split(line, comments=True)[::-1]
    while words:
        word = words.pop()
        if word.startswith("--") and len(word) > 2:
            name, equals, attached = word[2:].partition("=")
            name, value = _in_full(name), attached if equals else None
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:] or None
            if value and name in _SWITCHES:
                words.append(f"-{value}")
                value = None
        else:
            raise ValueError(f"{word!r} is not an option of sbatch")
        if not re.fullmatch(r"[a-z][\w-]*", name):
            raise ValueError(f"{word!r} is not an option of sbatch")
        if value is None and name not in _SWITCHES:
            if words and not words[-1].startswith("--"):
                value = words.pop()
            elif name in _KNOWN:
                raise ValueError(f"{word} needs a value")
        yield Option(name, value)


def parse(lines: Iterable[str]) -> Options:
    """Of two with the same name, the later counts."""
    return dict(option for line in lines for option in parse_line(line))


def gpus_of(options: Options, nodes: int, tasks_per_node: int) -> Gpus | None:
    """None where the options ask for none, or for a number that depends on the node."""
    of_gres = [_GPU_GRES.sub("", one) for one in _gres(options) if _GPU_GRES.match(one)]
    requests = (
        (",".join(of_gres) if of_gres else None, 1, 1),
        (options.get("gpus-per-node"), 1, 1),
        (options.get("gpus"), 1, nodes),
        (options.get("gpus-per-task"), tasks_per_node, 1),
    )
    for text, times, among in requests:
        if text is not None:
            parts = [_kind_and_count(part) for part in text.split(",")]
            return Gpus(math.ceil(sum(number for _, number in parts) * times / among), parts[0][0])
    return None


def other_gres(options: Options) -> list[str]:
    """Such as a node's scratch space."""
    return [one for one in _gres(options) if not _GPU_GRES.match(one)]


def _gres(options: Options) -> list[str]:
    return [one for one in (options.get("gres") or "").split(",") if one]


def _kind_and_count(text: str) -> tuple[str | None, int]:
    kind, _, last = text.rpartition(":")
    return (kind or None, int(last)) if last.isdecimal() else (text or None, 1)


def _in_full(name: str) -> str:
    """sbatch takes any start of a name that fits only one."""
    fitting = [known for known in _KNOWN if known.startswith(name)]
    return _ALIASES.get(name) or (fitting[0] if len(fitting) == 1 else name)
