"""Single files of a model that is a local folder or a name on the Hugging Face Hub, all of one commit."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import cache_dir
from runyard.data.seals import is_intact, seal_beside, write_seal

_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?")

# A worker serves one run at a time, and any of its code may ask for a model's file.
_pinned: dict[str, str] = {}
_read: dict[str, str] = {}


def pin_revisions(revisions: Mapping[str, str]) -> None:
    """From now on, each of these names means that commit. Any other is pinned by its first file."""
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
        return path if (path := Path(model, name)).is_file() else None
    match = _NAME.fullmatch(model)
    if match is None or ".." in model:
        raise UserError(f"{model} is not a folder, nor a Hugging Face name such as openai-community/gpt2.")
    file = _hub_file(model, match["repository"], _pinned.get(model, match["revision"]), name)
    if file is not None:  # it is in snapshots/COMMIT
        _pinned[model] = _read[model] = file.parents[name.count("/")].name
    return file


def _hub_file(model: str, repository: str, revision: str | None, name: str) -> Path | None:
    import huggingface_hub  # slow to import, and most runs need no download

    hub_has_a_place = "HF_HOME" in os.environ or "HF_HUB_CACHE" in os.environ
    downloads = None if hub_has_a_place else cache_dir() / "huggingface"
    for cache in (downloads, None):
        cached = huggingface_hub.try_to_load_from_cache(repository, name, cache_dir=cache, revision=revision)
        if isinstance(cached, str):
            if _is_sound(Path(cached)):
                return Path(cached)
            break
        if cached is not None and name != "config.json":  # the Hub has said that there is no such file
            return None
    notice(f"Downloading {name} of {model}")
    try:
        path = Path(huggingface_hub.hf_hub_download(repository, name, cache_dir=downloads, revision=revision))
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
    if downloads is not None:
        write_seal(seal_beside(path.resolve()), [path.resolve()])
    return path


def _is_sound(path: Path) -> bool:
    """A damaged download is removed. What other programs downloaded has no seal, and is theirs to check."""
    seal = seal_beside(blob := path.resolve())
    if not seal.exists() or is_intact(seal):
        return True
    for file in (path, blob, seal):
        file.unlink(missing_ok=True)
    return False
