"""`--mount PATH=LOCAL`, and the mounts that a job still lacks."""

import dataclasses
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.base.places import absolute
from runyard.spec.draft import Draft
from runyard.spec.flag_table import mount_over, through_mounts
from runyard.spec.job import Job, Mount
from runyard.spec.secrets import MARKER, marker
from runyard.spec.values import Tree

_MODES = {":rw": True, ":ro": False}


def apply_mounts(drafts: list[Draft], words: Sequence[str]) -> list[Draft]:
    """A path goes to the jobs that expect it, or else to all; a dataset to wherever it is mounted."""
    tables = [_table(draft) for draft in drafts]
    for word in words:
        target, equals, local = word.partition("=")
        mode = {"writable": _MODES[local[-3:]]} if local[-3:] in _MODES else {}
        if not (target and equals and (local := local[:-3] if mode else local)):
            raise UserError(f"--mount takes PATH=LOCAL, such as /data/vqa=./vqa, not '{word}'.")
        change = {"source": absolute(local, Path.cwd()), **mode}
        if target.startswith("/"):
            _mount_path(tables, posixpath.normpath("/" + target.lstrip("/")), change)
        else:
            _mount_dataset(tables, target, change)
    return [
        dataclasses.replace(draft, data={**draft.data, "mounts": table}) if table else draft
        for draft, table in zip(drafts, tables, strict=True)
    ]


def lacking_mounts(job: Job) -> list[str]:
    """Each as the end of a sentence that starts with "`run` needs"."""
    lacking = []
    for path, mount in job.mounts.items():
        if mount.source is not None:
            if not os.path.exists(
                local := os.path.join(mount.source, mount.subpath or "").rstrip("/") or "/"
            ):
                lacking.append(
                    f"something to mount at {path}, since {local} does not exist: --mount {path}=LOCAL"
                )
        elif is_open(mount) and not mount.optional and not _is_served(path, job.mounts):
            by_name = f", or --mount {mount.dataset}=LOCAL" if mount.dataset else ""
            lacking.append(f"a local file or folder for {path}: --mount {path}=LOCAL{by_name}")
    return lacking


def with_local_paths(value: Any, mounts: dict[str, Mount]) -> Any:
    """A recipe's config, for reading without the mounts, as it is when its data is checked."""
    if isinstance(value, dict):
        return {key: with_local_paths(item, mounts) for key, item in value.items()}
    if isinstance(value, list):
        return [with_local_paths(item, mounts) for item in value]
    return through_mounts(value, mounts) if isinstance(value, str) else value


def is_open(mount: Mount) -> bool:
    """Whether the user has yet to say what it holds."""
    return not (mount.source or mount.result or mount.secret or mount.output)


def _is_served(path: str, mounts: dict[str, Mount]) -> bool:
    """A container is often mounted only in part, or as a part of a larger folder."""
    local = {point: mount for point, mount in mounts.items() if mount.source}
    if (outer := mount_over(path, local)) is not None:
        return os.path.exists(f"{local[outer].source}/{path.removeprefix(outer)}")
    return mounts[path].dataset is None and any(point.startswith(f"{path}/") for point in local)


def _table(draft: Draft) -> dict[str, Any]:
    mounts = draft.data.get("mounts")
    if not isinstance(mounts, dict):
        return {}
    return {posixpath.normpath(path): _entry(mount) for path, mount in mounts.items()}


def _entry(mount: Any) -> Any:
    """A secret is named as everywhere else, so that its name is not taken for the secret itself."""
    if (
        isinstance(mount, dict)
        and isinstance(name := mount.get("secret"), str)
        and not MARKER.fullmatch(name)
    ):
        return {**mount, "secret": marker(name)}
    return {"source": mount} if isinstance(mount, str) else {} if mount is None else mount


def _mount_path(tables: list[dict[str, Any]], path: str, change: Tree) -> None:
    expecting = [table for table in tables if isinstance(table.get(path), dict)]
    inputs = [table for table in expecting if not table[path].keys() & {"result", "output"}]
    for table in inputs or expecting:
        is_output = bool(table[path].get("output"))
        if is_output and any(
            isinstance(one, dict) and one.get("result") for jobs in tables for one in jobs.values()
        ):
            raise UserError(
                f"{path} holds results that another job reads, so it cannot be mounted elsewhere."
            )
        table[path] = {"writable": is_output or table[path].get("writable", False), **change}
    for table in [] if expecting else tables:
        outer = table.get(mount_over(path, table) or "")
        holds_writable = any(point.startswith(f"{path}/") and _is_writable(table[point]) for point in table)
        table[path] = {"writable": _is_writable(outer) or holds_writable, **change}


def _is_writable(mount: Any) -> bool:
    return isinstance(mount, dict) and mount.get("writable") is True


def _mount_dataset(tables: list[dict[str, Any]], name: str, change: Tree) -> None:
    entries = [(table, path) for table in tables for path, mount in table.items() if isinstance(mount, dict)]
    names = {str(table[path]["dataset"]) for table, path in entries if "dataset" in table[path]}
    if name not in names:
        hint = f" {did_you_mean(name, names)}" if names else ""
        raise UserError(
            f"--mount {name}=...: that is neither an absolute path nor a dataset of the file.{hint}"
        )
    for table, path in entries:
        if str(table[path].get("dataset")) == name:
            table[path] = {**table[path], **change}
