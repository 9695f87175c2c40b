"""The tokens and keys of known services, found by Kingfisher's rules. Its scanner never uses the network."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

_STRETCH = re.compile(r"[_-]?[A-Za-z0-9]{10,}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_CHECKSUM = re.compile(r"[0-9a-f]+")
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
    stretches = set(_STRETCH.findall(text))
    if not any(is_random(stretch) and not _CHECKSUM.fullmatch(stretch) for stretch in stretches):
        return []
    findings = _scanner().scan(text.encode(errors="replace"))
    tokens = [
        finding.secret
        for finding in findings
        if finding.visible and not finding.rule_id.partition(".")[2].startswith(_BY_FORM)
    ]
    return sorted({token for token in tokens if token in text}, key=text.index)


@functools.cache
def _scanner() -> "Scanner":
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)
