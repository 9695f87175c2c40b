"""Secrets in a project's files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from runyard.spec.secrets import SHAPES, URL_PASSWORD, Secrets, is_secret_name, looks_generated

_SECRET_FILE = re.compile(
    r"(?:.*/)?(?:\.env(?:\.(?!example|sample|template).*)?|[^/]*\.env|\.envrc|\.netrc|\.pypirc|\.npmrc"
    r"|kaggle\.json|\.git-credentials|\.ssh/.*|\.aws/.*|id_(?:rsa|ed25519|ecdsa)|[^/]*\.(?:pem|p12|pfx)"
    r"|\.?(?:credentials|secrets?)(?:\.(?:json|ya?ml|toml|txt|ini))?)"
)
_PRIVATE_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+"
_UNMISTAKABLE = [re.compile(rf"(?P<value>{SHAPES}|{_PRIVATE_KEY})"), re.compile(URL_PASSWORD)]
_HINT = re.compile("token|secret|pass|key|auth", re.IGNORECASE)
# As in `KEY = "v"`, `key: v`, `key: str = "v"`, `env["KEY"] = "v"` and `setdefault("KEY", "v")`.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]{1,80})[\\"'\]]*[ \t]*"""
    r"""(?::[ \t]*str[ \t]*=|[=:]|(?<=["']),)[ \t]*[\\"']*"""
    r"""(?P<value>[\w.+/=~!@%^-]{6,})(?=[\\"'\s]|$))"""
)
# A line of a dotenv, INI, YAML, JSON or netrc file.
_ENTRY = re.compile(
    r"""(?P<name>[\w.-]+)["']?(?:[ \t]*[=:][ \t]*|(?<=password)[ \t]+)(?P<value>"[^"\n]*"|'[^'\n]*'|\S+)"""
)
_LARGEST_SECRET_FILE = 1 << 16
_LONGEST_WORD = 10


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
        for name, value in _unmistakable(text):
            secrets.add(name, value)
        for match in _ENTRY.finditer(text):
            name, value = match["name"], match["value"].strip("\"'")
            if is_secret_name(name, value) or (looks_generated(value) and "/" not in value):
                secrets.add(name, value)


def written_in(text: str) -> Secrets:
    """The secrets that stand in a file's text. The same text always gives them the same names.

    In source code `token = previous` is no secret, so a value must look generated.
    """
    secrets = Secrets()
    for name, value in _unmistakable(text):
        secrets.add(f"file_{name}", value)
    for line in filter(_HINT.search, text.splitlines()):
        for match in _ASSIGNMENT.finditer(line):
            if looks_generated(match["value"]) and is_secret_name(match["name"], match["value"]):
                secrets.add(f"file_{match['name']}", match["value"])
    return secrets


def redact(text: str, known: Secrets) -> str:
    """A password in the environment that is a short word, such as `training`, stands in code by chance."""
    telling = {
        name: value
        for name, value in known.values.items()
        if not (name in os.environ and value.isalpha() and len(value) <= _LONGEST_WORD)
    }
    return Secrets(telling).scrub(written_in(text).scrub(text))


def _unmistakable(text: str) -> Iterable[tuple[str, str]]:
    return (("credential", match["value"]) for pattern in _UNMISTAKABLE for match in pattern.finditer(text))
