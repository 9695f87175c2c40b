"""Secrets in files."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from runyard.base.text import decode_log
from runyard.spec.notify import addresses_in
from runyard.spec.secret_rules import is_random, scan, tokens_in
from runyard.spec.secrets import (
    Secrets,
    can_be_secret,
    credentials_in,
    is_plain,
    is_secret_name,
    looks_generated,
    signatures_in,
)

_SECRET_FILE = re.compile(
    r"(?:.*/)?(?:\.env(?:\.(?!example|sample|template).*)?|[^/]*\.env|\.envrc|\.netrc|\.pypirc|\.npmrc"
    r"|kaggle\.json|\.git-credentials|\.ssh/.*|\.aws/.*|id_(?:rsa|ed25519|ecdsa)|[^/]*\.(?:pem|p12|pfx)"
    r"|\.pgpass|\.kube/.*|\.gnupg/.*|\.?(?:credentials|secrets?)(?:\.(?:json|ya?ml|toml|txt|ini))?)"
)
_HINTS = [re.compile(hint) for hint in "token(?![a-z]) secret pass key auth pw credential".split()]
_REACH = 80  # the longest name
# As in `KEY = "v"`, `key: v`, `key: str = "v"`, `env["KEY"] = "v"`, `setdefault("KEY", "v")` and `--key v`.
_ASSIGNMENT = re.compile(
    r"""(?P<name>[\w.-]{1,80})[\\"'\]]{0,4}"""
    r"""(?P<sign>[ \t]*(?::[ \t]*str[ \t]*=|[=:]|(?<=["']),)[ \t]*|[ \t]+)"""
    r"""(?P<quote>\\?["'])?(?P<value>[^\s"'\\]{6,4096})(?(quote)\\?["']|(?=[\s\\"']|$))"""
)
_NAME_SO_FAR = re.compile(r"[\w.-]*\Z")
_PASSWORD = re.compile(r"(?i).*(?:password|passwd|passphrase|secret|secret_?key)")
_STAND_IN = re.compile(
    r"(?i)your|example|sample|dummy|fake|placeholder|change_?-?me|redacted|x{4}|\*{3}|\.{3}|^[$%<{\[(~/.-]|[<{]"
)
_WORDS_FOR_ONE = re.compile(r"(?i)(?:my|the|test|user|pass(?:word|wd)?|pwd?|secret|token|foo|bar|[_-])+")
_EXPRESSION = re.compile(r"[a-z]+_\w+|\w+[,)].*|\w*Secret\w*|[\w-]+[.(\[].*|[A-Z]+_[A-Z\d_]+|\W*\d+\W*")
# Public code often fetches its data through a signed link, so only one that also allows writing counts.
_LINK_THAT_WRITES = re.compile(r"sp=[a-z]*[wd][a-z]*&\S+")
# A line of a dotenv, INI, YAML, JSON or netrc file.
_ENTRY = re.compile(
    r"""(?P<name>[\w.-]+)["']?(?:[ \t]*[=:][ \t]*|(?<=password)[ \t]+)(?P<value>"[^"\n]*"|'[^'\n]*'|\S+)"""
)
_NAMES_A_THING = re.compile(r"(?i).*(?:id|revision|commit|sha\d*|hash|checksum|model|name|version)")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}[,;)}\]]*")
_LARGEST_SECRET_FILE = 1 << 16


def is_secret_file(path: str) -> bool:
    """Whether the name says that the file is there to hold secrets."""
    return _SECRET_FILE.fullmatch(path) is not None


def text_in(content: bytes) -> str:
    """Nothing for a binary file."""
    text = "".join(decode_log([content]))
    return "" if "\0" in text[:8192] else text


def entries_of(path: Path) -> list[tuple[str, str]]:
    """The names and values in a file such as `.env`."""
    return list(_entries(_start_of(path)))


def learn_from_secret_files(root: Path, paths: Iterable[str], secrets: Secrets) -> None:
    """A job that loads `.env` may print what is in it."""
    for path in filter(is_secret_file, paths):
        learn_from_text(path, _start_of(root / path), secrets)


def learn_from_text(path: str, text: str, secrets: Secrets) -> None:
    """That of a file such as `.env`."""
    text = text[:_LARGEST_SECRET_FILE]
    for name, value in _entries(text):
        if is_secret_name(name, value) or (_is_token(value) and not _NAMES_A_THING.fullmatch(name)):
            secrets.add(name, value)
    for value in [*credentials_in(text), *signatures_in(text), *tokens_in(text)]:
        secrets.add("credential", value)
    if path.endswith(".pgpass"):
        for line in text.splitlines():
            secrets.add("PGPASSWORD", line.split(":", 4)[-1])


def written_in(text: str) -> Secrets:
    """The secrets that stand in source code or any other text."""
    secrets = Secrets(addresses_in(text))
    for name, value in _named_values(text):
        secrets.add(name, value)
    return secrets


def each_written_in(text: str) -> Iterator[str]:
    """The values of `written_in`, for text that may hold thousands."""
    yield from addresses_in(text).values()
    yield from (value for _, value in _named_values(text) if can_be_secret(value))


def _named_values(text: str) -> Iterator[tuple[str, str]]:
    for match in filter(_assigns_secret, _assignments(text)):
        yield f"file_{match['name']}", match["value"]
    signatures = [value for link in _LINK_THAT_WRITES.findall(text) for value in signatures_in(link)]
    for value in [*filter(_is_meant, credentials_in(text)), *signatures, *tokens_in(text)]:
        yield "file_credential", value


def redact(text: str, known: Secrets) -> str:
    """Text to show or to record, never to run."""
    return written_in(text).scrub(known.hide_known(text))


def _start_of(path: Path) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with path.open("rb") as file:
            return text_in(file.read(_LARGEST_SECRET_FILE))
    except OSError:
        return ""


def _entries(text: str) -> Iterator[tuple[str, str]]:
    return ((match["name"], match["value"].strip("\"'")) for match in _ENTRY.finditer(text))


def _is_token(value: str) -> bool:
    return "/" not in value and any(map(is_random, re.findall(r"[A-Za-z0-9]{16,}", value)))


def _assignments(text: str) -> Iterator[re.Match[str]]:
    """Only those whose name has a hint in it, which is far quicker than trying every word."""
    lowered = text.encode("ascii", "replace").lower().decode()  # of the same length
    for start in sorted(found.start() for hint in _HINTS for found in hint.finditer(lowered)):
        if start and (lowered[start - 1].isalnum() or lowered[start - 1] in "_.-"):
            before = _NAME_SO_FAR.search(text, max(0, start - _REACH), start)
            start = before.start() if before else start
        if match := _ASSIGNMENT.match(text, start):
            yield match


def _assigns_secret(match: re.Match[str]) -> bool:
    """In source code `token = previous` is no secret, so the value has to look like one."""
    name, sign, value = match["name"], match["sign"].strip(), match["value"]
    if not (sign or name.startswith("--")) or not is_secret_name(name, value) or not _is_meant(value):
        return False
    if match.string.endswith("alt=media&", 0, match.start()):  # a link to a download
        return False
    if match.string.endswith("<secret:", 0, match.start("value")):  # a marker, which stands for one
        return False
    if not match["quote"] and _EXPRESSION.fullmatch(value) and not _is_token(value):
        return False
    if _UUID.fullmatch(value) and name.lower().endswith("key") and not is_secret_name(name, "id-1"):
        return bool(scan(f"{name}={value}"))  # the rules know which services' keys are UUIDs
    if looks_generated(value):
        return True
    if sign == "," or not _PASSWORD.fullmatch(name) or re.fullmatch(r"[A-Z]+_[A-Z_]+", value):
        return False
    if is_plain(value) or not re.search(r"\d", value):
        return bool(match["quote"]) and sign.endswith("=") and name.lower().endswith("password")
    return True


def _is_meant(value: str) -> bool:
    """False for what a manual or a template has in a secret's place."""
    password = value.rpartition(":")[2]
    is_described = _WORDS_FOR_ONE.fullmatch(password) and (
        password == value or value.lower().startswith("user")
    )
    return not (_STAND_IN.search(value) or is_described)
