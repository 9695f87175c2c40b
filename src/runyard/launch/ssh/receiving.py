"""On the other machine: takes in code, data and runs, below a folder that stands for the laptop's `/`."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import claim_file, file_stamp, remove_tree, temporary_name
from runyard.launch.ssh.messages import (
    Adopt,
    Blobs,
    Lacking,
    Prepare,
    Receive,
    Room,
    Stamp,
    Survey,
    SweepNews,
)
from runyard.launch.ssh.paths import Paths, record_kind, rewrite
from runyard.store import records
from runyard.store.home import Home
from runyard.store.records import Record
from runyard.store.run import Run
from runyard.store.snapshots import Snapshot, Snapshots
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep


class Ledger(Record, kw_only=True):
    """`received.json`: what came from the laptop, by its paths there. Nothing else is ever removed."""

    projects: dict[str, str] = {}  # the snapshot that is laid out
    data: dict[str, tuple[Stamp, Stamp]] = {}  # as it was there, and as it arrived


class Receiver:
    def __init__(self, base: Path, home: Home) -> None:
        self._base, self._home = base, home
        self._root = base / "files"
        self._store = Snapshots(home.path)
        self._ledger_path = base / "received.json"

    def survey(self, survey: Survey) -> Lacking:
        self._root.mkdir(exist_ok=True)
        for near, far in survey.mapped.items():
            self._map(near, os.path.expanduser(far))
        ledger = self._ledger()
        stamps = {name: stamp for files in survey.data.values() for name, stamp in files.items()}
        for name in ledger.data.keys() - stamps.keys():
            if not survey.data.keys().isdisjoint(map(str, Path(name).parents)):  # it has been deleted
                self._place(name).unlink(missing_ok=True)
                del ledger.data[name]
        due = []
        for name, stamp in stamps.items():
            path = self._place(name)
            if path.is_symlink() or ledger.data.get(name) != (stamp, file_stamp(path)):
                due.append(name)
                ledger.data[name] = (stamp, (-1, 0))
        # For `lay_out`, which may run in another Python.
        records.write(self._base / "expected.json", due)
        records.write(self._ledger_path, ledger)
        here = [name for name in survey.snapshots if self._store.manifest_path(name).exists()]
        return Lacking([name for name in survey.snapshots if name not in here], self._absent(here), due)

    def store(self, blobs: Blobs) -> Lacking:
        for content in blobs.contents:
            self._store.add_content(content)
        return Lacking([], self._absent(map(self._store.add_manifest, blobs.manifests)), [])

    def lay_out(self, order: Prepare) -> None:
        """The project as it is today, in which data is prepared and inputs are looked for."""
        ledger = self._ledger()
        for name in records.read(self._base / "expected.json", list[str]) or []:
            ledger.data[name] = (ledger.data[name][0], file_stamp(self._root / name[1:]))
        new = {root: name for root, name in order.recorded.items() if root not in ledger.projects}
        for root, name in (new | order.current).items():
            before = ledger.projects.get(root)
            is_known = before is not None and self._store.manifest_path(before).exists()
            old = self._store.read(str(before)) if is_known else Snapshot(files={})
            self._update(root, old, self._store.read(name), ledger)
            ledger.projects[root] = name
        for folder in order.folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
        records.write(self._ledger_path, ledger)

    def receive(self, order: Receive) -> Room:
        present = self._home.numbered(order.run)
        if present and (present.record().created, present.latest().number) == (order.created, order.attempt):
            return Room(is_wanted=False)
        (self._base / "incoming" / str(order.run)).mkdir(parents=True, exist_ok=True)
        return Room(is_wanted=True)

    def adopt(self, order: Adopt) -> None:
        """The copy takes the place of an older one, which it continues."""
        arrival, present = Run(self._base / "incoming" / str(order.run)), self._home.numbered(order.run)
        if present is not None:
            if present.record().created != arrival.record().created:
                raise UserError(f"{present.folder} is another run, which a job there has made.")
            if state_of(present).status in LIVE or present.latest().number > arrival.latest().number:
                raise UserError(f"run {order.run} has gone on there. First: runyard pull {order.run}")
        whole = temporary_name(arrival.path)
        arrival.path.rename(whole)  # a second try must not find paths that are already turned
        paths = Paths(str(self._base), order.home, order.moved)
        for path in (whole / "run.json", *whole.glob("attempt-*/request.json")):
            if kind := record_kind(str(path.relative_to(whole))):
                rewrite(path, kind, paths.outward)
        remove_tree(final := self._home.path / str(order.run))
        whole.rename(final)

    def adopt_sweep(self, news: SweepNews) -> None:
        for name, content in sorted(news.files.items()):
            (path := Sweep(self._home.path, news.sweep).path / name).parent.mkdir(parents=True, exist_ok=True)
            claim_file(path, content)

    def _ledger(self) -> Ledger:
        return records.read_if_whole(self._ledger_path, Ledger) or Ledger()

    def _absent(self, snapshots: Iterable[str]) -> list[str]:
        wanted = {entry.sha256 for name in snapshots for entry in self._store.read(name).files.values()}
        return [sha256 for sha256 in wanted if not self._store.content_path(sha256).exists()]

    def _map(self, near: str, far: str) -> None:
        if not os.path.exists(far):
            raise UserError(f"there is no {far}, which the target's `paths` gives for {near}.")
        link = self._place(near)
        if link.is_symlink():
            if os.readlink(link) == far:
                return
            link.unlink()
        elif link.exists():  # it was sent before, and jobs may have written to it since
            link.rename(temporary_name(link))
        link.symlink_to(far)

    def _place(self, near: str) -> Path:
        """With real folders above it. A link there once led to mapped data, which nothing may overwrite."""
        folder = self._root
        for part in Path(near).parts[1:-1]:
            folder /= part
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
            folder.mkdir(exist_ok=True)
        return folder / Path(near).name

    def _update(self, root: str, old: Snapshot, new: Snapshot, ledger: Ledger) -> None:
        top = self._root / root[1:]

        def is_data(name: str) -> bool:
            return (
                any(f"{name}/".startswith(f"{one}/") for one in new.data) or f"{root}/{name}" in ledger.data
            )

        for name in (old.files.keys() - new.files.keys()) | (old.links.keys() - new.links.keys()):
            if not is_data(name):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    self._place(f"{root}/{name}").unlink()
        for name in new.folders:
            self._place(f"{root}/{name}/file")
        for name, entry in new.files.items():
            is_same = old.files.get(name) == entry and f"{root}/{name}" not in ledger.data
            if not (is_same and (top / name).is_file()):
                if (path := self._place(f"{root}/{name}")).is_dir():
                    remove_tree(path)
                self._store.copy_out(entry, path, path)
        for name, target in new.links.items():
            if not os.path.lexists(path := self._place(f"{root}/{name}")):
                path.symlink_to(target)
