"""Shell scripts: run as they are, or, for a recipe, followed to their Python command."""

import io
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from runyard.spec.dialects.section import stem_of
from runyard.spec.draft import Draft
from runyard.spec.pasted import SavedText

_SHEBANG = re.compile(r"\s*#!.*\b(?:ba|da|z|k)?sh\b")
_YAML_KEY = re.compile(r"^[\w-]+:(?:\s|$)", re.MULTILINE)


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
    if count := re.search(r"--(?:nproc.per.node|num.gpus|num.processes)[ =](\d+)", wrapper):
        nodes = re.search(r"--(?:nnodes|num.nodes)[ =](\d+)", wrapper)
        data["resources"] = {"gpus": int(count[1]), "nodes": int(nodes[1]) if nodes else 1}
    places = {"": str(path), "command": f"{path}:{script.line}"}
    return [Draft(data, path.absolute().parent, stem_of(path), "script", places, saved.notes + script.notes)]
