"""Single files of a model that is a local folder or a name on the Hugging Face Hub, all of one commit."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.places import cache_dir
from runyard.data.hub_cache import Snapshot, ensure_sound

_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?")
_PATIENCE_SECONDS = 5  # a login node may have no way out, and the cache then serves

# A worker serves one run at a time, and any of its code may ask for a model's file.
_pinned: dict[str, str] = {}
_read: dict[str, str] = {}
_asks_the_hub = False


def pin_revisions(revisions: Mapping[str, str], *, others_are_newest: bool = False) -> None:
    """From now on, each of these names means that commit. Any other is pinned by its first file.

    That is of the commit in the cache, unless `others_are_newest` and the Hub can be reached.
    """
    global _asks_the_hub
    _asks_the_hub = others_are_newest
    _pinned.clear()
    _pinned.update(revisions)
    _read.clear()


def revisions_read() -> dict[str, str]:
    """The commit of each name that has given a file since `pin_revisions`."""
    return dict(_read)


def model_file(model: str, name: str) -> Path | None:
    """The file of a folder, `NAME` or `NAME@REVISION`, or None if the model has no such file.

    One that is on this machine needs no network.
    """
    if os.path.isdir(model):
        if not (path := Path(model, name)).is_file():
            return None
        if Snapshot.around(path):
            ensure_sound(path)
        return path
    match = _NAME.fullmatch(model)
    if match is None or ".." in model:
        raise UserError(f"{model} is not a folder, nor a Hugging Face name such as openai-community/gpt2.")
    if _asks_the_hub and model not in _pinned:
        _follow_branch(match["repository"], match["revision"] or "main")
    file = _hub_file(model, match["repository"], _pinned.get(model, match["revision"]), name)
    if file is not None:  # it is in snapshots/COMMIT
        _pinned[model] = _read[model] = file.parents[name.count("/")].name
    return file


def _hub_file(model: str, repository: str, revision: str | None, name: str) -> Path | None:
    import huggingface_hub  # slow to import, and most runs need no download

    cache = _cache_for(repository, revision)
    cached = huggingface_hub.try_to_load_from_cache(repository, name, cache_dir=cache, revision=revision)
    if isinstance(cached, str):
        ensure_sound(Path(cached))
        return Path(cached)
    if cached is not None and name != "config.json":  # the Hub has said that there is no such file
        return None
    notice(f"Downloading {name} of {model}")
    try:
        path = Path(huggingface_hub.hf_hub_download(repository, name, cache_dir=cache, revision=revision))
    except Exception as error:  # the client's errors share no base, and differ between its versions
        # The client takes a mirror's plain 404 for a lost connection, and keeps it as the cause.
        answers = (getattr(item, "response", None) for item in (error, error.__cause__))
        status = next((answer.status_code for answer in answers if answer is not None), None)
        is_unknown_revision = isinstance(error, huggingface_hub.errors.RevisionNotFoundError)
        if status == 404 and name != "config.json" and not is_unknown_revision:
            return None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if is_unknown_revision:
            reason = f"it has no revision {revision}."
        elif status == 404:
            reason = "there is no such model or revision, or it has no such file."
        elif status in (401, 403):
            reason = (
                f"it is gated, private or misspelt. Ask for access at https://huggingface.co/{repository}, "
                "and set HF_TOKEN to a token of that account."
            )
        raise UserError(
            f"'{model}' is not a folder here, and its {name} could not be fetched from Hugging Face: {reason}"
        ) from None
    ensure_sound(path, is_ours=cache is not None)
    return path


def _cache_for(repository: str, revision: str | None) -> Path | None:
    """runyard's, or None for Hugging Face's. Libraries look for all files of a commit in one folder."""
    from huggingface_hub import constants

    if "HF_HOME" in os.environ or "HF_HUB_CACHE" in os.environ:
        return None
    ours = cache_dir() / "huggingface"
    is_theirs = _has(Path(constants.HF_HUB_CACHE), repository, revision)
    return None if is_theirs and not _has(ours, repository, revision) else ours


def _has(cache: Path, repository: str, revision: str | None) -> bool:
    folder = _folder_in(cache, repository)
    return any((folder / kind / (revision or "main")).exists() for kind in ("refs", "snapshots"))


def _folder_in(cache: Path, repository: str) -> Path:
    return cache / f"models--{repository.replace('/', '--')}"


@functools.cache  # so that all trials of a sweep get one commit
def _follow_branch(repository: str, branch: str) -> None:
    """Move the cache's note of a branch to the Hub's commit. Without an answer, it stays."""
    import huggingface_hub

    cache = _cache_for(repository, branch) or Path(huggingface_hub.constants.HF_HUB_CACHE)
    reference = _folder_in(cache, repository) / "refs" / branch
    if not reference.is_file():  # it is a commit, or its first download will ask
        return
    url = huggingface_hub.hf_hub_url(repository, "config.json", revision=branch)
    try:
        commit = huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS).commit_hash
    except Exception as error:  # an adapter has no config.json, and the refusal names the commit too
        answer = getattr(error, "response", None)
        commit = None if answer is None else answer.headers.get("X-Repo-Commit")
    if commit and re.fullmatch(r"[0-9a-f]{40}", commit) and commit.encode() != reference.read_bytes():
        with contextlib.suppress(OSError):  # a cache that is read-only is meant to stay as it is
            (_folder_in(cache, repository) / "snapshots" / commit).mkdir(exist_ok=True)
            write_atomic(reference, commit.encode())
