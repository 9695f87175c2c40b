"""Files of settings that a job names by URL. `run` fetches each once, and keeps it in the run."""

import re
from urllib.parse import urlsplit

from runyard.base import storage
from runyard.base.errors import UserError
from runyard.base.text import text_of
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.secrets import MARKER

MAX_BYTES = 10 * 2**20

_GITHUB = ("raw.githubusercontent.com", "raw.github.com")
_GITHUBS_PATH = re.compile(r"/[^/]+/[^/]+/(?:[0-9a-f]{40}|main|master)/.+")


def fetch_text(draft: Draft, url: str) -> str | None:
    """None in a plan. The draft keeps the text, so that all of a sweep's trials get the same."""
    assert draft.original is not None
    if (fetched := draft.original.get("fetched")) is None:
        return None
    if url not in fetched:
        if imitates_github(url) and not _was_typed(draft, url):
            raise UserError(
                f"{storage.shown(url)} is not GitHub's, but a third party's mirror of it, as in a file that "
                "was copied from a web page. To fetch it all the same, give that address on the command line."
            )
        fetched[url] = _download(url)
    return fetched[url]


def imitates_github(url: str) -> bool:
    parts = urlsplit(url)
    host = parts.hostname or ""
    return host.startswith("raw.") and host not in _GITHUB and bool(_GITHUBS_PATH.fullmatch(parts.path))


def _was_typed(draft: Draft, url: str) -> bool:
    names = [name for name, value in (draft.data.get("env") or {}).items() if value == url]
    return any(draft.locate(key) == COMMAND_LINE for key in ["command", *(f"env.{name}" for name in names)])


def _download(url: str) -> str:
    remedy = "Download it, and give the copy's path in its place."
    if MARKER.search(url):
        raise UserError(
            f"the address {storage.shown(url)} holds a secret, which runyard will not record. {remedy}"
        )
    try:
        is_large = (storage.describe(url).size or 0) > MAX_BYTES
        if is_large or len(content := storage.read(url)) > MAX_BYTES:
            raise UserError(f"{storage.shown(url)} is over 10 MB, which is the limit for a file of settings.")
        return text_of(content, storage.shown(url))
    except storage.StorageError as error:
        raise UserError(f"{error} {remedy}") from None
