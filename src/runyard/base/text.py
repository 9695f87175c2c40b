"""Bytes as text. A byte-order mark or a setting names the encoding; nothing is guessed."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import webencodings

from runyard.base.errors import UserError

BLOCK_BYTES = 2**20
SAVE_AS_UTF8 = "Save the file as UTF-8."


def blocks_of(file: IO[bytes] | io.BufferedIOBase, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    return iter(functools.partial(file.read, size), b"")


def decode(
    blocks: Iterable[bytes],
    source: object,
    encoding: str = "utf-8",
    remedy: str = SAVE_AS_UTF8,
    *,
    allow_nul: bool = False,
) -> Iterator[str]:
    """The text in pieces, none of which ends inside a CRLF. A byte-order mark overrides `encoding`.

    What does not fit is refused with `source` and the line. So is NUL, which is how a binary file, or
    UTF-16 without a mark, looks when read as UTF-8.
    """
    decoder = _decoder(encoding, source)
    line_ends = io.IncrementalNewlineDecoder(None, translate=False)
    line, is_first = 1, True
    for block in itertools.chain(filter(None, blocks), [b""]):
        problem = None
        try:
            text = decoder.decode(block, not block)
        except UnicodeDecodeError as error:
            used = decoder.encoding.name if hasattr(decoder, "encoding") else encoding
            text = error.object[: error.start].decode(used, "replace")
            problem = f"byte 0x{error.object[error.start]:02x} is not {used.upper()}"
        except UnicodeError as error:  # `utf-16` needs a mark, for one
            text, problem = "", f"this is not {encoding.upper()} ({error})"
        text = line_ends.decode(text, not block or problem is not None)
        if not allow_nul and "\0" in text:
            text = text.partition("\0")[0]
            problem = "this line has a NUL byte, as in a binary file, UTF-32, or UTF-16 without a mark"
        line += text.count("\n")
        if "\r" in text:
            line += text.count("\r") - text.count("\r\n")
        if problem:
            raise UserError(f"{source}:{line}: {problem}. {remedy}")
        if text and is_first:
            text, is_first = text.removeprefix("\ufeff"), False  # `utf-32-le` and `utf-32-be` keep their mark
        if text:
            yield text


def text_of(content: bytes, source: object, encoding: str = "utf-8", remedy: str = SAVE_AS_UTF8) -> str:
    return "".join(decode([content], source, encoding, remedy))


def decode_log(blocks: Iterable[bytes]) -> Iterator[str]:
    """A job can print any bytes, so those that are not text become U+FFFD."""
    return webencodings.iter_decode(blocks, webencodings.UTF8, "replace")[0]


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The lines of a text that comes in pieces, without their `\\n`."""
    parts: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        if ended:
            ended[0] = "".join([*parts, ended[0]])
            parts = []
            yield from ended
        parts.append(rest)
    if last := "".join(parts):
        yield last


def _decoder(encoding: str, source: object) -> "webencodings.IncrementalDecoder":
    try:
        codec = codecs.lookup(encoding)  # Python's names: the web has fewer, and its latin-1 is cp1252
    except LookupError:
        raise UserError(
            f"cannot read {source}: '{encoding}' is not an encoding such as utf-8 or cp1252."
        ) from None
    if codec.name.startswith("utf-32"):  # its mark begins with UTF-16's, which would override the setting
        return codec.incrementaldecoder()
    return webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codec), "strict")
