"""The tokens and keys of known services, found by Kingfisher's rules. Its scanner never uses the network."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

_ONLY_STRETCHES = bytes(byte if re.match(rb"[\w-]", bytes([byte])) else 32 for byte in range(256))
_SHORTEST_STRETCH = 10
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_HEXADECIMAL = b"0123456789abcdef"
_LONGEST_PIECE = 20
_LETTERS_IN_A_WORD = 3  # random text changes between capitals, small letters and digits sooner than that
# These take `user:password` in a manual for a secret. `credentials_in` reads such forms instead.
_BY_FORM = ("generic-", "curl-auth-")


def is_random(stretch: str) -> bool:
    """Whether letters and digits are unlike words: true of a token, and false of `EfficientNetB0`."""
    pieces = _PIECE.findall(stretch)
    return len(pieces) * _LETTERS_IN_A_WORD > len(stretch) or max(map(len, pieces)) >= _LONGEST_PIECE


def tokens_in(text: str) -> list[str]:
    """Loading the rules takes longer than most commands do, so text with nothing random in it skips them."""
    return scan(text) if has_random_stretch(text.encode(errors="replace")) else []


def scan(text: str) -> list[str]:
    """Each token as it stands in the text, which may be in base64."""
    content, tokens = text.encode(errors="replace"), []
    for finding in _scanner().scan(content):
        if finding.visible and not finding.rule_id.partition(".")[2].startswith(_BY_FORM):
            written = content[finding.location["start_offset"] : finding.location["end_offset"]]
            tokens.append(written.decode(errors="replace") if finding.is_base64_encoded else finding.secret)
    return sorted({token for token in tokens if token in text}, key=text.index)


def has_random_stretch(content: bytes) -> bool:
    """A checksum is none, unless it is joined to a prefix. All that a job prints comes through here."""
    words = content.translate(_ONLY_STRETCHES).replace(b"-", b" -").replace(b"_", b" _").split()
    stretches = {word for word in words if len(word) >= _SHORTEST_STRETCH and word.strip(_HEXADECIMAL)}
    return any(len(one.lstrip(b"_-")) >= _SHORTEST_STRETCH and is_random(one.decode()) for one in stretches)


@functools.cache
def _scanner() -> "Scanner":
    from kingfisher_sdk import Scanner

    return Scanner(base64=True)
