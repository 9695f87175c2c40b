"""`storage` and `data`: cloud containers as mounts that the user can point at local folders."""

import os
import posixpath
import re

from runyard.base.places import absolute
from runyard.spec.dialects.section import Section
from runyard.spec.values import Tree

_DEFAULT_MOUNT = "/mnt/default"


class Storage:
    def __init__(self, top: Section) -> None:
        self._folder = top.reading.folder
        self._mounts: dict[str, Tree] = {}
        self._paths: dict[str, str] = {}
        section = top.section("storage")
        if isinstance(info := section.tree.get("info"), dict) and all(
            isinstance(one, dict) for one in info.values()
        ):
            section = section.section("info")  # as in the record that `pt` writes
        for name in section.tree:
            self._add(name, section.section(name))
        self._data_root: str | None = None  # the container that holds the data, unless that is local
        self.data_folder = self._data_folder(top.section("data"))

    def mounts(self, texts: list[str]) -> Tree:
        """A container that nothing in the job names may still be mounted, but need not be."""
        text, found = "\n".join(text for text in texts if text != self.data_folder), {}
        for path, mount in ({_DEFAULT_MOUNT: {"writable": True}} | self._mounts).items():
            is_named = re.search(rf"(?<![\w.]){re.escape(path)}(?![\w.-])", text)
            if is_named or path in self._mounts:
                is_usable = "source" in mount and os.path.exists(mount["source"])
                found[path] = mount if is_named or is_usable else {"writable": True, "optional": True}
        if self._data_root and self.data_folder and found[self._data_root].get("optional"):
            found[self.data_folder] = {"writable": True}
        return found

    def _add(self, name: str, entry: Section) -> None:
        path = entry.text("mount_dir") or entry.text("mount_path") or f"/mnt/{name}"
        if not path.startswith("/") and not entry.reading.lacks_variable(path):
            raise entry.error("", f"must be mounted at an absolute path, not at '{path}'.")
        self._paths[name] = path = posixpath.normpath("/" + path.lstrip("/"))
        local = entry.text("local_dir")
        self._mounts[path] = ({"source": absolute(local, self._folder)} if local else {}) | {"writable": True}
        entry.no_effect(
            "storage_account_name", "container_name", "mount_options", "use_phillyfs", "is_output"
        )
        entry.no_effect("datastore_name", "file_share_name", "subscription_id", "resource_group")
        if name == "output":
            entry.reading.notes.append(f"{entry.place()}: results stay in the run's own output folder.")

    def _data_folder(self, data: Section) -> str | None:
        local, remote, container = data.text("local_dir"), data.text("remote_dir"), data.text("storage_id")
        data.no_effect("data_upload")
        if local and (not remote or os.path.exists(absolute(local, self._folder))):
            return absolute(local, self._folder)
        if not remote:
            return None
        if container and container not in (*self._paths, "default", "_default"):
            raise data.error("storage_id", f"names '{container}', which is not under `storage`.")
        known = (self._paths[name] for name in (container, "default", "_default") if name in self._paths)
        self._data_root = next(known, _DEFAULT_MOUNT)
        self._mounts.setdefault(self._data_root, {"writable": True})
        return posixpath.normpath(f"{self._data_root}/{remote}")
