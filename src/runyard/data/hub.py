"""Single files of a model that is a local folder or a name on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import cache_dir
from runyard.data.seals import is_intact, seal_beside, write_seal

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_file(model: str, name: str) -> Path | None:
    """The file, or None if the model has no such file. One that is on this machine needs no network."""
    if os.path.isdir(model):
        return path if (path := Path(model, name)).is_file() else None
    if not _NAME.fullmatch(model):
        raise UserError(f"{model} is not a folder, nor a Hugging Face name such as openai-community/gpt2.")
    import huggingface_hub  # slow to import, and most runs need no download

    hub_has_a_place = "HF_HOME" in os.environ or "HF_HUB_CACHE" in os.environ
    downloads = None if hub_has_a_place else cache_dir() / "huggingface"
    for cache in (downloads, None):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, name, cache_dir=cache), str):
            if _is_sound(Path(cached)):
                return Path(cached)
            break
        if cached is not None and name != "config.json":  # the Hub has said that there is no such file
            return None
    notice(f"Downloading {name} of {model}")
    try:
        path = Path(huggingface_hub.hf_hub_download(model, name, cache_dir=downloads))
    except Exception as error:  # the client's errors share no base, and differ between its versions
        if getattr(getattr(error, "response", None), "status_code", None) == 404 and name != "config.json":
            return None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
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
