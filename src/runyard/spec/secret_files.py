"""Secrets in a project's files."""

import re
from collections.abc import Iterable
from pathlib import Path

from runyard.spec.secrets import SHAPES, URL_PASSWORD, Secrets, is_secret_name

_SECRET_FILE = re.compile(
    r"(?:.*/)?(?:\.env(?:\.(?!example|sample|template).*)?|[^/]*\.env|\.envrc|\.netrc|\.pypirc|\.npmrc"
    r"|\.git-credentials|\.ssh/.*|\.aws/.*|id_(?:rsa|ed25519|ecdsa)|[^/]*\.(?:pem|p12|pfx)"
    r"|\.?(?:credentials|secrets?)(?:\.(?:json|ya?ml|toml|txt|ini))?)"
)
_PRIVATE_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+"
_UNMISTAKABLE = [re.compile(rf"(?P<value>{SHAPES}|{_PRIVATE_KEY})"), re.compile(URL_PASSWORD)]
_HINT = re.compile("token|secret|passw|key", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})["'\]]*[ \t]*[=:][ \t]*["']?"""
    r"""(?P<value>[\w+/=~!@%^-]{6,})(?=["'\s]|$)"""
)
_LARGEST_SECRET_FILE = 1 << 16


def is_secret_file(path: str) -> bool:
    """Whether the name says that the file is there to hold secrets."""
    return _SECRET_FILE.fullmatch(path) is not None


def learn_from_secret_files(root: Path, paths: Iterable[str], secrets: Secrets) -> None:
    """A job that loads `.env` may print what is in it."""
    for path in filter(is_secret_file, paths):
        try:
            with (root / path).open("rb") as file:
                text = file.read(_LARGEST_SECRET_FILE).decode(errors="replace")
        except OSError:
            continue
        for name, value in _found(text, only_random=False):
            secrets.add(name, value)


def written_in(text: str) -> Secrets:
    """The secrets that stand in a file's text. The same text always gives them the same names."""
    secrets = Secrets()
    for name, value in _found(text, only_random=True):
        secrets.add(f"file_{name}", value)
    return secrets


def redact(text: str, known: Secrets) -> str:
    return known.scrub(written_in(text).scrub(text))


def _found(text: str, *, only_random: bool) -> Iterable[tuple[str, str]]:
    """In source code `token = previous` is no secret, so there a value must look generated."""
    for pattern in _UNMISTAKABLE:
        yield from (("credential", match["value"]) for match in pattern.finditer(text))
    for line in filter(_HINT.search, text.splitlines()):
        for match in _ASSIGNMENT.finditer(line):
            value = match["value"]
            looks_random = len(value) >= 12 and len(re.findall(r"\d", value)) >= 2
            if is_secret_name(match["name"]) and (looks_random or not only_random):
                yield match["name"], value
