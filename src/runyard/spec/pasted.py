"""The text of a file as people save it: with any line ends, or copied from a web page or a chat."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import text_of

MAX_FILE_SIZE = 10 << 20
_MAX_PASTED_LINES = 20_000  # no page shows more, and splitting a huge file would take much memory

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]")
_ODD_SPACE = re.compile("[\u00a0\u2002-\u200a\u202f]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_FENCE = re.compile(r"(?:`{3,}|~{3,})[ \t]*[\w.+-]*[ \t]*")
_FILE_HEADER = re.compile(r"[\d,]+ lines \([\d,]+ s?loc\).*|File size: [\d.,]+ \w+")
_BUTTON = re.compile(
    r"Raw|Blame|Code|History|Edit|Download|Permalink|Copy(?: code| path\S*)?|Copied!?|CopyEdit"
    r"|(?i:ya?ml|json|bash|shell)(?:\s*Copy(?: code)?)?|[\w.-]+\.(?:ya?ml|json)|/"
)
_FOOTER = re.compile(
    r"\||Footer(?: navigation)?|©.*|You can.t perform that action.*|Copy lines|View git blame"
    r"|view raw.*hosted with.*"
)


@dataclass
class SavedText:
    text: str  # what was skipped is blank, so every line keeps the number that an editor shows
    notes: list[str] = field(default_factory=list)


def read_text(path: Path) -> SavedText:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_SIZE:
        raise UserError(f"{path} is larger than 10 MB, the limit for a job file.")
    return clean(text_of(content, path), str(path))


def clean(text: str, source: str) -> SavedText:
    """`text` with Unix line ends, ordinary spaces and nothing of the page around it."""
    saved = SavedText(text)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.removesuffix("\x1a")  # DOS's end-of-file mark
    if control := _CONTROL.search(text):
        problem = f"it holds the control character U+{ord(control[0]):04X}"
        raise UserError(f"{source}:{line_at(text, control.start())}: this is not a text file: {problem}.")
    for pattern, replacement, what in (
        (_ODD_SPACE, " ", "non-breaking spaces were read as ordinary ones"),
        (_INVISIBLE, "", "zero-width characters were skipped"),
    ):
        if found := pattern.search(text):
            saved.notes.append(f"{source}:{line_at(text, found.start())}: {what}, from this line on.")
            text = pattern.sub(replacement, text)
    saved.text = text
    if not text.startswith("#!") and text.count("\n") < 2 * _MAX_PASTED_LINES:
        _skip_page(saved, source)
    return saved


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _skip_page(saved: SavedText, source: str) -> None:
    lines = saved.text.split("\n")
    start, end = _fenced(lines, source) or (_after_header(lines), len(lines))
    if start:
        end = next((at for at in range(start, end) if _FOOTER.fullmatch(lines[at].rstrip())), end)
    for skipped in (range(start), range(end, len(lines))):
        if used := [at + 1 for at in skipped if lines[at].strip()]:
            span = f"line {used[0]}" if len(used) == 1 else f"lines {used[0]} to {used[-1]}"
            saved.notes.append(f"{source}: skipped {span}: part of the page that the text was copied from.")
    kept = lines[start:end]
    if (unnumbered := _without_numbers(kept)) is not None:
        kept = unnumbered
        saved.notes.append(f"{source}: skipped the line numbers that were copied with the text.")
    saved.text = "\n".join([""] * start + kept + [""] * (len(lines) - end))


def _fenced(lines: list[str], source: str) -> tuple[int, int] | None:
    fences = [at for at, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if len(fences) > 2:
        raise UserError(f"{source}:{fences[2] + 1}: a second Markdown code block starts here; keep one.")
    if len(fences) == 1:  # the copy missed the other
        is_closing = not "".join(lines[fences[0] + 1 :]).strip()
        return (0, fences[0]) if is_closing else (fences[0] + 1, len(lines))
    return (fences[0] + 1, fences[1]) if fences else None


def _after_header(lines: list[str]) -> int:
    """The index of the first line after a page's menus and its column of line numbers."""
    start = _after_gutter(lines)
    if not start:
        start = next((at + 1 for at, line in enumerate(lines) if _FILE_HEADER.fullmatch(line.rstrip())), 0)
    for at in range(start, len(lines)):
        if _BUTTON.fullmatch(lines[at].strip()):
            start = at + 1
        elif lines[at].strip():
            break
    return start


def _after_gutter(lines: list[str]) -> int:
    """Code viewers put all the line numbers before the code: one a line, or all on one line."""
    filled = [(at, line.strip(" \t|")) for at, line in enumerate(lines) if line.strip()]
    for index, (at, line) in enumerate(filled[:500]):
        if line == "1":
            column = enumerate(itertools.islice(filled, index, None), start=1)
            rows = [row for _, row in itertools.takewhile(lambda pair: pair[1][1] == str(pair[0]), column)]
            count, last, rest = len(rows), rows[-1][0], len(filled) - index - len(rows)
        elif line.startswith("1") and (words := line.split()) == [str(n + 1) for n in range(len(words))]:
            count, last, rest = len(words), at, len(filled) - index - 1
        else:
            continue
        if count >= 2 and count / 4 <= rest <= count + 30:  # otherwise the numbers are the file's own data
            return last + 1
    return 0


def _without_numbers(lines: list[str]) -> list[str] | None:
    """The lines without a number in front of or above each, or None if they are not numbered."""
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if len(filled) < 2 or not (first := re.match(r"\s*(\d{1,6})", lines[filled[0]])):
        return None
    number, numbered = int(first[1]), {}
    for at in filled:
        if match := re.match(rf"\s*0*{number}(?:\t| ?[|│:.](?: |$))?", lines[at]):
            numbered[at] = match
            number += 1
    alone = [at for at, match in numbered.items() if match.end() >= len(lines[at].rstrip())]
    if len(numbered) == len(filled):
        rests = {at: lines[at][match.end() :] for at, match in numbered.items()}
        # Numbers that are aligned to the left are padded to one width, so the code starts in one column.
        column = min((len(lines[at]) - len(rest.lstrip()) for at, rest in rests.items() if rest), default=0)
        if first.end() + 1 < column and all(match.end() <= column for match in numbered.values()):
            rests = {at: lines[at][column:] for at in numbered}
        margin = min((len(rest) - len(rest.lstrip()) for rest in rests.values() if rest.strip()), default=0)
        return [rests.get(at, "")[margin:] for at in range(len(lines))]
    if 2 * len(alone) >= len(filled) and len(alone) == len(numbered):
        # A blank line in their place would break a value that goes on over several.
        return [line for at, line in enumerate(lines) if at not in numbered]
    return None
