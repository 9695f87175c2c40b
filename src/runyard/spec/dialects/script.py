"""Shell scripts: run as they are, or, for a recipe, followed to their Python command."""

import io
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec.dialects.section import stem_of
from runyard.spec.draft import Draft
from runyard.spec.pasted import SavedText

_SHEBANG = re.compile(r"\s*#!.*\b(?:ba|da|z|k)?sh\b")
_YAML_KEY = re.compile(r"^[\w-]+:(?:\s|$)", re.MULTILINE)
_PROCESSES = r"--(?:nproc.per.node|num.gpus|num.processes)\b"
_NODES = r"--(?:nnodes|num.nodes)\b"


def is_script(text: str, path: Path) -> bool:
    is_named_so = re.search(r"\.(?:sh|bash|sbatch|slurm)(?:\.txt)?$", path.name, re.IGNORECASE)
    return bool(_SHEBANG.match(text[:100_000]) or (is_named_so and not _YAML_KEY.search(text)))


def is_for_sbatch(text: str) -> bool:
    """sbatch reads only the comments before the first command. A job file in YAML may begin with some too."""
    header = itertools.takewhile(lambda line: line.lstrip()[:1] in ("", "#"), io.StringIO(text))
    has_options = any(line.lstrip().startswith("#SBATCH") for line in header)
    return has_options and (text.lstrip().startswith("#!") or not _YAML_KEY.search(text))


def read(saved: SavedText, path: Path, arguments: Sequence[str]) -> list[Draft]:
    """bash runs it whatever its first line says, since many `#!/bin/sh` scripts use `source`."""
    is_intact = not saved.notes and path.is_file() and path.read_bytes() == saved.text.encode()
    program = [os.path.join(os.curdir, path.name)] if is_intact else ["-c", saved.text.strip(), path.name]
    data = {"command": ["bash", *program, *arguments]}
    notes = list(saved.notes)
    if "\n#SBATCH" in saved.text:
        notes.append(f"{path}: #SBATCH lines after the first command have no effect, as under sbatch.")
    return [Draft(data, path.absolute().parent, stem_of(path), "script", {"": str(path)}, notes)]


def read_python_command(
    saved: SavedText, path: Path, arguments: Sequence[str], env: dict[str, str]
) -> list[Draft]:
    from runyard.spec.dialects.shell import read_launch_script

    script = read_launch_script(saved.text, path, {**os.environ, **env}, arguments)
    data = {
        "command": ["python", script.program, *(word.text for word in script.flags)],
        "directory": str(script.directory),
        "env": {name: word.text for name, word in script.env.items()},
    }
    wrapper = " ".join(script.wrapper)
    if not is_for_sbatch(saved.text):  # whose header has the counts
        _check_counts(script.wrapper, saved.text, f"{path}:{script.line}")
    if count := re.search(rf"{_PROCESSES}[ =](\d+)", wrapper):
        nodes = re.search(rf"{_NODES}[ =](\d+)", wrapper)
        data["resources"] = {"gpus": int(count[1]), "nodes": int(nodes[1]) if nodes else 1}
    places = {"": str(path), "command": f"{path}:{script.line}"}
    return [Draft(data, path.absolute().parent, stem_of(path), "script", places, saved.notes + script.notes)]


def _check_counts(wrapper: list[str], text: str, place: str) -> None:
    """A word such as `--nnodes=$(...)` is unknown as a whole, so only the script's text shows its flag."""
    line = " ".join(wrapper)
    written = re.sub(r"(?m)^[ \t]*#.*", "", text) if "?" in wrapper else ""
    for flag in (_PROCESSES, _NODES):
        given = re.search(flag, line) or re.search(rf"{flag}(?==\"?[$`])", written)
        if given and not re.search(rf"{flag}[ =]\d", line):
            raise UserError(
                f"{place}: {given[0]} is not a number until the script runs, and the global batch depends "
                "on it. Write the number into the script, or give the flags after `--`."
            )
