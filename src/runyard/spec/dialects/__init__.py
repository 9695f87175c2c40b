"""Readers of job files. Each turns one format into drafts in the native form, and knows no recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec.dialects import native, script
from runyard.spec.dialects.document import Document, load_document
from runyard.spec.draft import Draft
from runyard.spec.pasted import read_text


@dataclass(frozen=True)
class Request:
    """What the command line says about how to read the file."""

    configs: Sequence[str] = ()  # the named configs to take
    words: Sequence[str] = ()  # after `--`
    for_recipe: bool = False  # a recipe takes the place of the file's program
    env: dict[str, str] = field(default_factory=dict)  # variables that a shell script would see


def read_drafts(path: Path, request: Request | None = None) -> list[Draft]:
    request = request or Request()
    saved = read_text(path)
    is_for_sbatch = script.is_for_sbatch(saved.text)
    if is_for_sbatch or script.is_script(saved.text, path):
        if request.configs:
            raise _no_named_configs(path)
        if request.for_recipe:
            drafts = script.read_python_command(saved, path, request.words, request.env)
            if is_for_sbatch:
                from runyard.spec.dialects import sbatch

                sbatch.add_header(drafts[0], saved, path)
            return drafts
        if is_for_sbatch:
            from runyard.spec.dialects import sbatch

            return sbatch.read(saved, path, request.words)
        return script.read(saved, path, request.words)
    document = load_document(saved, path, has_named_configs=bool(request.configs))
    drafts = _read(document, path, request)
    drafts[0].notes[:0] = document.notes
    return drafts


def _read(document: Document, path: Path, request: Request) -> list[Draft]:
    """A reader is imported only for a file of its format, which keeps `plan` quick."""
    if document.dialect == "graphcore":
        from runyard.spec.dialects import graphcore

        return graphcore.read(document.tree, path, request.configs, request.words, request.for_recipe)
    if request.configs:
        raise _no_named_configs(path)
    command = () if request.for_recipe else request.words  # a recipe takes the words as flags
    if command and command[0].startswith("-"):
        raise UserError(
            f"a command must follow `--`, not the flag {command[0]}. "
            "To give flags to a recipe, add --recipe NAME."
        )
    if document.dialect == "beaker":
        from runyard.spec.dialects import beaker

        return beaker.read(document.tree, path, command, request.for_recipe)
    if document.dialect == "wandb":
        from runyard.spec.dialects import wandb

        return wandb.read(document.tree, path, command)
    if command:
        raise UserError(f"give either {path} or a command after `--`, not both.")
    if document.dialect == "amulet":
        from runyard.spec.dialects import amulet

        return amulet.read(document.tree, path)
    return native.read(document.tree, path)


def _no_named_configs(path: Path) -> UserError:
    return UserError(f"--config chooses among named configs, and {path} has none. Leave out --config.")
