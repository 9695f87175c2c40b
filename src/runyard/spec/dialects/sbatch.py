"""Scripts for Slurm's `sbatch`: the header becomes resources, options and a sweep."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from runyard.base.errors import UserError
from runyard.base.places import absolute
from runyard.spec import sbatch
from runyard.spec.dialects.section import stem_of
from runyard.spec.draft import Draft
from runyard.spec.pasted import SavedText
from runyard.spec.sbatch import Option
from runyard.spec.sweep import MAX_TRIALS
from runyard.spec.template import escape
from runyard.spec.values import Tree

_MARK = "#SBATCH"
_TASK = "task"
_IN_THE_LOG = "`runyard logs` shows what the job prints"
_BY_RESUME = "with resume=true, the script gets SIGTERM before its time limit and is requeued"
_WITHOUT_EFFECT = {
    **dict.fromkeys(("output", "error", "open-mode"), _IN_THE_LOG),
    **dict.fromkeys(("signal", "requeue"), _BY_RESUME),
    **dict.fromkeys(("wait", "test-only", "parsable", "quiet", "verbose", "wrap"), "runyard calls sbatch"),
    **dict.fromkeys(("export-file", "get-user-env"), "the job inherits your variables"),
    "input": "redirect the input inside the script",
}
_MEGABYTES = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20}

T = TypeVar("T")


def read(saved: SavedText, path: Path, arguments: Sequence[str]) -> list[Draft]:
    """As under sbatch, the script starts in the current folder, not in its own."""
    header = _Header(saved.text, path)
    directory = Path(absolute(header.take("chdir", str) or os.curdir, Path.cwd()))
    name = header.take("job-name", str) or re.sub(r"\.(?:sbatch|slurm)$", "", stem_of(path))
    data: Tree = {"resources": _resources(header), "env": header.take("export", _exported) or {}}
    config = {}
    if array := header.take("array", _array):
        tasks, step, parallel = array
        config = {_TASK: None}
        data["sweep"] = {"parameters": {_TASK: tasks}, "parallel": parallel}
        facts = {"ID": f"{{{_TASK}}}", "COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": step}
        data["env"] |= {f"SLURM_ARRAY_TASK_{fact}": str(value) for fact, value in facts.items()}
    header.take("no-requeue", str)  # as any command that has no `resume:`
    for option in [option for option in header.options if option in _WITHOUT_EFFECT]:
        header.note(option, f"has no effect: {_WITHOUT_EFFECT[option]}")
        del header.options[option]
    data["sbatch"] = [str(Option(*pair)) for pair in header.options.items()]
    data["command"] = [escape(word, config) for word in (*_program(saved, path, directory), *arguments)]
    return [Draft(data, directory, name, "sbatch", {"": str(path)}, saved.notes + header.notes)]


def add_header(draft: Draft, saved: SavedText, path: Path) -> None:
    """To a draft in which a recipe stands in for the script's program, and runyard starts the processes."""
    (whole,) = read(saved, path, ())
    if "sweep" in whole.data:
        raise UserError(f"{path}: --recipe cannot run a job array. Remove --array, and use --sweep.")
    wanted = _without(whole.data["resources"], "launcher", "processes")
    draft.data["resources"] = draft.data.get("resources", {}) | wanted
    options = _without(sbatch.parse(whole.data["sbatch"]), "ntasks", "ntasks-per-node", "gpus-per-task")
    draft.data["sbatch"] = [str(Option(*pair)) for pair in options.items()]
    draft.data["env"] = whole.data["env"] | draft.data["env"]
    draft.notes += [note for note in whole.notes if note not in draft.notes]


def _without(mapping: Tree, *keys: str) -> Tree:
    return {key: value for key, value in mapping.items() if key not in keys}


class _Header:
    def __init__(self, text: str, path: Path) -> None:
        self.options: sbatch.Options = {}
        self.notes: list[str] = []
        self._places: dict[str, str] = {}
        has_begun = False
        for number, line in enumerate(text.split("\n"), start=1):
            place, bare = f"{path}:{number}", line.strip()
            if not bare.startswith(_MARK):
                has_begun = has_begun or bool(bare and not bare.startswith("#"))
            elif has_begun or not line.startswith(_MARK):
                why = "comes after the first command" if has_begun else "is indented"
                self.notes.append(f"{place}: this line has no effect, as under sbatch, since it {why}.")
            else:
                self._read(line.removeprefix(_MARK), place)

    def _read(self, line: str, place: str) -> None:
        if line.lower().split()[:1] in (["hetjob"], ["packjob"]):
            raise UserError(f"{place}: runyard does not run heterogeneous jobs; give each part its own file.")
        try:
            for name, value in sbatch.parse_line(line):
                earlier = self.options.get(name) if name == "mail-type" else None  # which add up
                self.options[name] = f"{earlier},{value}" if earlier else value
                self._places[name] = place
        except ValueError as error:
            raise UserError(f"{place}: {error}.") from None

    def look(self, name: str, convert: Callable[[str], T]) -> T | None:
        if name not in self.options:
            return None
        try:
            return convert(self.options[name] or "")
        except ValueError as error:
            raise UserError(f"{self._places[name]}: {Option(name, self.options[name])}: {error}.") from None

    def take(self, name: str, convert: Callable[[str], T]) -> T | None:
        """For an option that a key of the job stands for."""
        value = self.look(name, convert)
        if name == "export" and not re.match(r"ALL(,|$)", self.options.get(name) or "ALL", re.IGNORECASE):
            self.note(name, "does not keep your other variables from the job")
        self.options.pop(name, None)
        return value

    def note(self, name: str, remark: str) -> None:
        self.notes.append(f"{self._places[name]}: {Option(name, self.options[name])} {remark}.")


def _resources(header: _Header) -> Tree:
    """Options that say more than a resource can, such as a GPU's type, also stay among the options."""
    tasks, per_node = header.look("ntasks", _count), header.look("ntasks-per-node", _count)
    if not (header.options.get("nodes") or "1").isdecimal():
        header.note("nodes", "is a range, and runyard takes its lowest number")
    nodes = header.take("nodes", lambda text: _count(re.split("[-,:]", text)[0]))
    if nodes is None and tasks and per_node:
        nodes = math.ceil(tasks / per_node)
    elif nodes is None and tasks and tasks > 1:
        header.note("ntasks", "gets one node; resources.nodes=N with resources.processes=M spreads the tasks")
    nodes = nodes or 1
    processes = math.ceil(tasks / nodes) if tasks else per_node
    cpus = header.take("cpus-per-task", _count)
    gpus = sbatch.gpus_of(header.options, nodes, processes or 1)
    megabytes = header.look("mem", _megabytes)
    if megabytes:  # 0 is all that the node has
        del header.options["mem"]
    minutes = header.look("time", _minutes)
    if minutes:  # 0 is no limit
        del header.options["time"]
    wanted = {
        "launcher": "srun",
        "nodes": nodes,
        "processes": processes,
        "cpus": cpus and cpus * (processes or 1),
        "gpus": gpus and gpus.per_node,
        "memory": megabytes and megabytes << 20,
        "time": minutes and minutes * 60,
    }
    return {key: value for key, value in wanted.items() if value}


def _program(saved: SavedText, path: Path, directory: Path) -> list[str]:
    """bash stands in for sh, which it is on most clusters."""
    first_line = saved.text.lstrip().partition("\n")[0]
    words = first_line[2:].partition(" #")[0].split() if first_line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    if not words or os.path.basename(words[0]) in ("sh", "bash"):
        words = ["bash", *words[1:]]
    if saved.notes or not path.is_file() or path.read_bytes() != saved.text.encode():
        return [*words, "-c", saved.text.strip(), *([path.name] if words[0].endswith("sh") else [])]
    script = Path(os.path.abspath(path))
    return [*words, f"./{script.relative_to(directory)}" if script.is_relative_to(directory) else str(script)]


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise ValueError("the value must be a whole number above 0")
    return int(text)


def _megabytes(text: str) -> int:
    if not (size := re.fullmatch(r"([0-9]{1,15})([KMGT]?)(?:I?B)?", text.upper())):
        raise ValueError("the value must be a whole number of megabytes, or a size such as 16G")
    return math.ceil(int(size[1]) * _MEGABYTES[size[2]])


def _minutes(text: str) -> int:
    """A lone number is minutes, and two are minutes and seconds; after days, they begin with hours."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (time := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise ValueError("the value must be a time such as 30, 04:00:00 or 2-12")
    parts = list(map(int, time[2].split(":")))
    units = (3600, 60, 1) if time[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(time[1] or 0) * 1440 + math.ceil(seconds / 60)


def _array(text: str) -> tuple[list[int], int, int | None]:
    """The indexes, their step, and how many may run at once."""
    ranges, _, limit = text.partition("%")
    tasks: set[int] = set()
    step = 1
    for part in ranges.strip("[]").split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError("the value must list indexes, as in 0-15, 1,3,7 or 0-15:4%2")
        step = int(found[3] or 1)
        indexes = range(int(found[1]), int(found[2] or found[1]) + 1, step)
        if len(tasks) + len(indexes) > MAX_TRIALS:
            raise ValueError(f"a sweep has at most {MAX_TRIALS:,} trials")
        tasks.update(indexes)
    return sorted(tasks), 1 if "," in ranges else step, None if limit in ("", "0") else _count(limit)


def _exported(text: str) -> dict[str, str]:
    return dict(item.split("=", 1) for item in text.split(",") if "=" in item)
