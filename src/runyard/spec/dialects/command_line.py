"""`runyard run -- python train.py --lr 3e-4`: the command's own settings become config keys."""

import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from runyard.spec.dialects.python_script import Script, script_of
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.template import escape
from runyard.spec.values import Tree, assign, parse_scalar, plain

_KEY = r"[A-Za-z_][\w./-]*"
_ASSIGNMENT = re.compile(rf"(--|\+{{0,2}})({_KEY})=(.*)", re.DOTALL)
_PACKAGED_GROUP = re.compile(rf"(\+?)({_KEY}@[\w.]+)=(.*)", re.DOTALL)  # Hydra's `db@backup=mysql`
_FLAG = re.compile(rf"--({_KEY})")
_ANY_FLAG = re.compile(r"--?[A-Za-z]|--$")
_SCRIPT = re.compile(r".+\.(?:py|sh|R|jl|js|lua)")


class _Piece(NamedTuple):
    words: list[str]
    key: str | None = None
    value: Any = None
    template: tuple[str, ...] = ()


def read(words: list[str], directory: Path) -> Draft:
    if re.match(r"\w+=", words[0]):  # as a shell would take it
        words = ["env", *words]
    script = script_of(words, directory)
    pieces = [_Piece(words[:1])]
    at = 1
    while at < len(words):
        pieces.append(_next_piece(words, at, script))
        at += len(pieces[-1].words)
    pieces = [
        piece for _, same in itertools.groupby(pieces, _flag_with_one_word) for piece in _joined(list(same))
    ]
    # A key that is given in two places has no one value to change.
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


def _flag_with_one_word(piece: _Piece) -> str | None:
    return piece.key if len(piece.words) == 2 else None


def _joined(pieces: list[_Piece]) -> list[_Piece]:
    """`--tag a --tag b` is a list."""
    key = _flag_with_one_word(pieces[0])
    if key is None or len(pieces) == 1:
        return pieces
    words = [word for piece in pieces for word in piece.words]
    return [_Piece(words, key, [parse_scalar(word) for word in words[1::2]], (f"{{{key}:each}}",))]


def _next_piece(words: list[str], at: int, script: Script) -> _Piece:
    word = words[at]
    is_before_flag = at + 1 < len(words) and _FLAG.match(words[at + 1])
    if re.fullmatch(r"-[a-z]*[ce]", word) and not is_before_flag:  # program text, as after `python -c`
        return _Piece(words[at : at + 2])
    match = _ASSIGNMENT.fullmatch(word) or _PACKAGED_GROUP.fullmatch(word)
    if match and ("@" not in match[2] or script.uses_hydra):
        prefix, key, text = match.groups()
        return _Piece([word], key, parse_scalar(text), (f"{prefix}{key}={{{key}}}",))
    if not (match := _FLAG.fullmatch(word)):
        return _Piece([word])
    key = match[1]
    bare = list(itertools.takewhile(lambda text: not _ANY_FLAG.match(text), words[at + 1 :]))
    numbers = list(itertools.takewhile(_is_number, bare))
    if at < script.at:  # a launcher's
        bare = bare[: script.at - at - 1]
    is_plain = len(bare) == len(numbers) <= 1  # so the script need not be read
    arity = None if is_plain or at < script.at else script.arity(word)
    if arity == "many" or (arity or 0) > 1:
        taken = bare if arity == "many" else bare[:arity]
    else:
        taken = (numbers or bare[:1]) if arity is None else bare[:arity]
    values = [parse_scalar(text) for text in taken]
    if not taken or (script.uses_hydra and key == "multirun"):
        return _Piece([word], key, True, (f"{{{key}:flag}}",))
    if len(taken) > 1 or arity == "many" or numbers:  # a list in its place is several words
        return _Piece(
            [word, *taken], key, values if len(taken) > 1 else values[0], (word, f"{{{key}:words}}")
        )
    return _Piece([word, *taken], key, values[0], (word, f"{{{key}}}"))


def _is_number(text: str) -> bool:
    return type(plain(parse_scalar(text))) in (int, float)


def _name(words: list[str]) -> str:
    before_script = list(itertools.takewhile(lambda word: not _SCRIPT.fullmatch(word), words[:-1]))
    if "-m" in before_script[1:]:
        return words[words.index("-m", 1) + 1]
    return Path(next((word for word in words if _SCRIPT.fullmatch(word)), words[0])).stem or "command"
