"""From a file's text to its tree and its format, mending what copying and saving did to the YAML."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.dialects import go_template, indentation, outlines
from runyard.spec.dialects.detect import dialect_of, dialect_of_flattened
from runyard.spec.pasted import SavedText, line_at, read_text
from runyard.spec.yaml_tree import load_yaml

_TASKS = re.compile(r'^tasks[ \t]*:|"tasks"[ \t]*:[ \t]*\[', re.MULTILINE)
_OLD_BOOLEAN = re.compile(r"[ \[,](?:yes|no|on|off)[ \t]*(?:[,\]}#]|$)", re.MULTILINE | re.IGNORECASE)
_TAB_INDENT = re.compile(r"^ *\t[ \t]*[^\s#]", re.MULTILINE)
_CURLY_VALUE = re.compile(r"(?<=[:,-] | \[)(?:“([^“”\"\n]*)”|‘([^‘’'\n]*)’)(?=[,\]}]| +#|$)", re.MULTILINE)
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    tree: Any
    dialect: str
    notes: list[str]


def load_document(saved: SavedText, path: Path, has_named_configs: bool = False) -> Document:
    source, notes = str(path), list(saved.notes)
    text = _tidied(saved.text, source, notes)
    if _TASKS.search(text):
        text = go_template.hide_actions(text)
        if action := go_template.OTHER_ACTION.search(text):
            problem = "of Go's templates, runyard fills only {{.Env.NAME}} and {{.Parameter.name}}"
            raise UserError(f"{source}:{line_at(text, action.start())}: {problem}.")
    text = _reindented(text, source, notes)
    duplicates: list[str] = []
    try:
        tree = load_yaml(text, source, duplicates=duplicates, include=_included)
    except UserError as error:
        if "not valid YAML" not in str(error) or not _TAB_INDENT.search(text):
            raise
        text, duplicates = _without_tabs(text, source, notes), []
        tree = load_yaml(text, source, duplicates=duplicates, include=_included)
    dialect = dialect_of(tree, has_named_configs or bool(re.search(r"<<\"?: ", text)))
    if dialect == "native":
        if duplicates or "!include" in text:
            load_yaml(text, source)  # refuses both
    elif _OLD_BOOLEAN.search(text):
        tree = load_yaml(text, source, duplicates=[], old_booleans=True, include=_included)
    return Document(tree, dialect, notes + duplicates)


def _included(name: str, holder: str) -> tuple[str, str]:
    path = os.path.normpath(os.path.join(os.path.dirname(holder), name.removeprefix("$CONFIG_DIR/")))
    if "\0" in path or not os.path.isfile(path):
        raise UserError(f"{holder} includes {name}, and there is no such file.")
    return _tidied(read_text(Path(path)).text, path, []), path


def _tidied(text: str, source: str, notes: list[str]) -> str:
    text = re.sub(r"(?<![ \t])[ \t]++$", "", text, flags=re.MULTILINE)
    if text.lstrip().startswith("{"):  # JSON writes a rare character as two escapes, which libyaml refuses
        text = _SURROGATE_PAIR.sub(lambda pair: bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"), text)
    if (
        ("“" in text or "‘" in text)
        and not re.search(r"[\"']", text)
        and (found := _CURLY_VALUE.search(text))
    ):
        # A word processor curls every quote, so beside straight ones they are meant as text.
        notes.append(f"{source}:{line_at(text, found.start())}: curly quotes were read as straight ones.")
        text = _CURLY_VALUE.sub(lambda match: f"'{match[2]}'" if match[1] is None else f'"{match[1]}"', text)
    return text


def _reindented(text: str, source: str, notes: list[str]) -> str:
    if not (lines := indentation.flat_lines(text)):
        return text
    keys = {line.key for line in lines if line.key}
    if (dialect := dialect_of_flattened(keys)) == "graphcore":
        if all(line.value for line in lines):
            return text
        depths = indentation.depths_of_named_configs(lines, source)
    else:
        foreign = {"beaker": outlines.BEAKER, "amulet": outlines.AMULET, "wandb": outlines.WANDB}
        outline = foreign.get(dialect) or outlines.native(has_recipe="recipe" in keys)
        if not indentation.lacks_indentation(lines, outline):
            return text
        depths = indentation.depths_by_outline(lines, outline, source)
    notes.append(f"{source}: the indentation was lost, and has been rebuilt from the keys. Check the plan.")
    return indentation.indented(text, lines, depths)


def _expanded(line: str, width: int) -> str:
    rest = line.lstrip("\t")
    return " " * width * (len(line) - len(rest)) + rest


def _without_tabs(text: str, source: str, notes: list[str]) -> str:
    """YAML forbids tabs as indentation. Where there is nothing else, their width may make no difference."""
    first = _TAB_INDENT.search(text)
    assert first is not None
    place, readings = f"{source}:{line_at(text, first.start())}", []
    if not re.search(r"^ +[^\s#]", text, re.MULTILINE):
        for width in (2, 4, 8):
            spaced = "\n".join(_expanded(line, width) for line in text.split("\n"))
            with contextlib.suppress(UserError):
                readings.append((load_yaml(spaced, source, duplicates=[], include=_included), spaced))
    if not readings or any(tree != readings[0][0] for tree, _ in readings):
        raise UserError(f"{place}: this line is indented with a tab, whose width is unknown; use spaces.")
    notes.append(f"{place}: tabs were read as indentation, from this line on.")
    return readings[0][1]
