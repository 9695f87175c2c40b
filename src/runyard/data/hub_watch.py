"""Checks and pins the Hugging Face models that a user's own recipe loads through any library.

Libraries open a model's JSON files from Python before its weights, so an audit hook sees each model in time.
"""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from runyard.base.files import walk_files
from runyard.data.hub_cache import Snapshot, ensure_sound

_pinned: dict[str, str] = {}
_opened: dict[Snapshot, str] = {}  # with the name to record


def watch_downloads(revisions: Mapping[str, str]) -> None:
    """For the rest of this process. `revisions` holds the commit that each name is to mean."""
    _pinned.clear()
    _pinned.update(revisions)
    _install_hook()
    if revisions:
        _answer_with_pins()


def revisions_opened() -> dict[str, str]:
    return {name: snapshot.commit for snapshot, name in _opened.items()}


@functools.cache
def _install_hook() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(path := arguments[0], str | os.PathLike):
            _on_open(str(path))

    sys.addaudithook(on_event)


def _on_open(path: str) -> None:
    if "/snapshots/" not in path or (snapshot := Snapshot.around(path)) is None or snapshot in _opened:
        return
    is_plain = _pinned.get(snapshot.repository) == snapshot.commit or snapshot.is_main()
    _opened[snapshot] = snapshot.repository if is_plain else f"{snapshot.repository}@{snapshot.commit}"
    try:
        for file in walk_files(snapshot.folder):
            if file.is_file():
                ensure_sound(file)
    except BaseException:
        del _opened[snapshot]  # a library may catch the error and try again
        raise


@functools.cache
def _answer_with_pins() -> None:
    """`transformers` asks the client once which commit a name means."""
    from huggingface_hub import HfApi

    if (resolve := getattr(HfApi, "resolve_revision", None)) is None:
        return

    @functools.wraps(resolve)
    def resolve_revision(self: HfApi, repo_id: str, **options: Any) -> Any:
        if options.get("repo_type") in (None, "model") and options.get("revision") in (None, "main"):
            options["revision"] = _pinned.get(repo_id, options.get("revision"))
        return resolve(self, repo_id, **options)

    HfApi.resolve_revision = resolve_revision  # type: ignore[method-assign]
