"""What a diagnosis consists of. All of it is plain text, and much of it comes from logs."""

from collections.abc import Iterable

import msgspec


class Finding(msgspec.Struct, frozen=True):
    cause: str
    evidence: str  # one item a line
    remedy: str


class Diagnosis(msgspec.Struct, frozen=True):
    headline: str
    findings: list[Finding] = []  # the likeliest cause first; empty when nothing is wrong
    notes: list[str] = []  # what is worth knowing, and is no fault


def finding(cause: str, evidence: Iterable[object], remedy: str) -> Finding:
    return Finding(cause, "\n".join(dict.fromkeys(str(item) for item in evidence if item)), remedy)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """`a`, `a and b`, `a, b and c`, or the first few and how many more."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[:limit], f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks_named(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    return f"rank{'' if len(ordered) == 1 else 's'} {listing(ordered)}"
