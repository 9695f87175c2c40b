"""`runyard run -- python train.py --lr 3e-4`: the command's own settings become config keys."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.template import escape
from runyard.spec.values import Tree, assign, parse_scalar, plain

_KEY = r"[A-Za-z_][\w./-]*"
_ASSIGNMENT = re.compile(rf"(--|\+{{0,2}})({_KEY})=(.*)", re.DOTALL)
_FLAG = re.compile(rf"--({_KEY})")
_SCRIPT = re.compile(r".+\.(?:py|sh|R|jl|js|lua)")


class _Piece(NamedTuple):
    words: list[str]
    key: str | None = None
    value: Any = None
    template: tuple[str, ...] = ()


def read(words: list[str], directory: Path) -> Draft:
    if re.match(r"\w+=", words[0]):  # as a shell would take it
        words = ["env", *words]
    pieces = [_Piece(words[:1])]
    at = 1
    while at < len(words):
        pieces.append(_next_piece(words, at))
        at += len(pieces[-1].words)
    # A key that is given twice has no one value to change.
    uses = Counter(piece.key for piece in pieces)
    settings = {piece.key: piece.value for piece in pieces if piece.key and uses[piece.key] == 1}
    config: Tree = {}
    for key in sorted(settings, key=lambda key: key.count(".")):  # `model=a` before `model.depth=3`
        config = assign(config, key, settings[key])
    command: list[str] = []
    for piece in pieces:
        command += piece.template if piece.key in settings else [escape(word, config) for word in piece.words]
    data = {"command": command, "config": config}
    return Draft(data, directory, _name(words), dialect=COMMAND_LINE, places={"": COMMAND_LINE})


def _next_piece(words: list[str], at: int) -> _Piece:
    word = words[at]
    is_before_flag = at + 1 < len(words) and _FLAG.match(words[at + 1])
    if re.fullmatch(r"-[a-z]*[ce]", word) and not is_before_flag:  # program text, as after `python -c`
        return _Piece(words[at : at + 2])
    if match := _ASSIGNMENT.fullmatch(word):
        prefix, key, text = match.groups()
        return _Piece([word], key, parse_scalar(text), (f"{prefix}{key}={{{key}}}",))
    if not (match := _FLAG.fullmatch(word)):
        return _Piece([word])
    key = match[1]
    numbers = []
    for following in words[at + 1 :]:
        if not _is_number(following):
            break
        numbers.append(following)
    if len(numbers) > 1:
        return _Piece(
            [word, *numbers], key, [parse_scalar(text) for text in numbers], (word, f"{{{key}:words}}")
        )
    if numbers:  # a list in its place is several words
        return _Piece([word, *numbers], key, parse_scalar(numbers[0]), (word, f"{{{key}:words}}"))
    if at + 1 < len(words) and not re.match(r"--?[A-Za-z]|--$", words[at + 1]):
        return _Piece(words[at : at + 2], key, parse_scalar(words[at + 1]), (word, f"{{{key}}}"))
    return _Piece([word], key, True, (f"{{{key}:flag}}",))


def _is_number(text: str) -> bool:
    return type(plain(parse_scalar(text))) in (int, float)


def _name(words: list[str]) -> str:
    if "-m" in words[1:-1]:
        return words[words.index("-m", 1) + 1]
    return Path(next((word for word in words if _SCRIPT.fullmatch(word)), words[0])).stem or "command"
