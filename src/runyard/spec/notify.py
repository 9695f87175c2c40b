"""The entries of `notify:`. A webhook's address is a secret, since whoever knows it can post there."""

import hashlib
import re

_ADDRESS = re.compile(r"https?://[^\s\"']+")
# The rest of the line, and a list or a folded text below it.
_BLOCK = re.compile(r"""(?<![\w.-])notify["']?:(?:[ \t]*[|>\[]?-?(?:\n[+ \t-]+[^\n]*)+|[^\n]*)""")
PREFIX = "WEBHOOK_"


def is_webhook(entry: str) -> bool:
    return _ADDRESS.fullmatch(entry) is not None


def secret_name(address: str) -> str:
    """By this name the address is found again in the user's own files."""
    return f"{PREFIX}{hashlib.sha256(address.encode(errors='replace')).hexdigest()[:8].upper()}"


def addresses_in(text: str) -> dict[str, str]:
    """Those under `notify:` in a file's text or a patch, by their names as secrets."""
    blocks = _BLOCK.findall(text) if "notify" in text else []
    found = [address.rstrip(",]}") for block in blocks for address in _ADDRESS.findall(block)]
    return {secret_name(address): address for address in found if "$" not in address}
