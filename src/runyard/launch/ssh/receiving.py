"""On the other machine: takes in code, data and runs, below a folder that stands for the laptop's `/`."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import claim_file, file_stamp, remove_tree, temporary_name
from runyard.launch.backend.interface import refresh
from runyard.launch.project.fingerprints import named_paths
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
from runyard.store.records import DamagedRecord, Record
from runyard.store.run import Run
from runyard.store.snapshots import Snapshot, Snapshots
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep

_ON_ITS_WAY = (-1, 0)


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
        written = {name for name in ledger.data if self._is_written(name, ledger, survey)}
        kept = {name for name in written if ledger.data[name][0] == stamps.get(name)}
        if kept:
            notice(f"note: jobs have changed {_some(kept)} there, and the next ones read it as they left it.")
        self._set_aside(written - kept)
        known = set(ledger.data)
        for name in ledger.data.keys() - stamps.keys():
            if _is_covered(name, survey):  # it has been deleted
                self._place(name).unlink(missing_ok=True)
                del ledger.data[name]
        due = []
        for name, stamp in stamps.items():
            path = self._place(name)
            if path.is_symlink():
                self._check_unread(path)
            is_there = not path.is_symlink() and ledger.data.get(name) == (stamp, file_stamp(path))
            if not (is_there or name in kept):
                due.append(name)
                ledger.data[name] = (stamp, _ON_ITS_WAY)
        self._tell_live_runs({*due, *(known - ledger.data.keys())}, known)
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
                raise UserError(
                    f"run {order.run} has been continued on the remote machine. "
                    f"Fetch it first: runyard pull {order.run}"
                )
        if (last := arrival.latest()).outcome() is None:  # just killed, it would look alive from here
            last.heartbeat_path.unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.utime(last.path / "start.json", (0, 0))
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

    def _is_written(self, name: str, ledger: Ledger, survey: Survey) -> bool:
        """Whether a job has changed, through an absolute path, a file that this submission speaks for."""
        path, arrived = self._root / name[1:], ledger.data[name][1]
        if arrived == _ON_ITS_WAY or not _is_covered(name, survey) or file_stamp(path) == arrived:
            return False
        return path.is_file() and path.resolve() == self._root.resolve() / name[1:]  # else it is mapped

    def _set_aside(self, names: set[str]) -> None:
        folder = self._base / "replaced" / str(time.time_ns())
        for name in names:
            (folder / name[1:]).parent.mkdir(parents=True, exist_ok=True)
            (self._root / name[1:]).rename(folder / name[1:])
        if names:
            notice(f"note: {_some(names)} changed on both machines. What jobs wrote is now in {folder}.")

    def _tell_live_runs(self, names: set[str], known: set[str]) -> None:
        """There is one copy of each data file, so a run that is not over will read the new version."""
        paths = {name: self._root / name[1:] for name in names}
        places = {name: {str(path), *map(str, path.parents)} for name, path in paths.items()}
        for run, record in self._home.records() if names else ():
            with contextlib.suppress(DamagedRecord):
                if state_of(run).status not in LIVE:
                    continue
                job, attempt = record.job, run.latest()
                reached = {*named_paths(job), *(mount.source for mount in job.mounts.values())}
                # A new file in the project was sent for another job, unless this one names its folder.
                project = {record.code.root} if record.code else set()
                read = {
                    name for name, at in places.items() if at & reached or (name in known and at & project)
                }
                if read:
                    earlier = records.read_if_whole(attempt.resent_data_path, list[str]) or []
                    records.write(attempt.resent_data_path, sorted({*earlier, *read}))

    def _check_unread(self, link: Path) -> None:
        """All runs reach mapped data through one link, so it must not change under any of them."""
        if not os.path.isabs(far := os.readlink(link)):
            return
        near = f"/{link.relative_to(self._root)}"
        refresh(self._home)
        for run in self._home.runs():
            if state_of(run).status in LIVE:
                record = run.record()
                if (record.code and link.is_relative_to(record.code.root)) or near in repr(record.job):
                    raise UserError(
                        f"run {run.id} may be reading {far} as {near}, which this target's `paths` would "
                        "change. Wait for it, cancel it, or give the target another `folder`."
                    )

    def _map(self, near: str, far: str) -> None:
        if not os.path.exists(far):
            raise UserError(f"there is no {far}, which the target's `paths` gives for {near}.")
        link = self._place(near)
        if link.is_symlink():
            if os.readlink(link) == far:
                return
            self._check_unread(link)
            link.unlink()
        elif link.exists():  # it was sent before, and jobs may have written to it since
            link.rename(temporary_name(link))
        link.symlink_to(far)

    def _place(self, near: str) -> Path:
        """With real folders above it. A link there once led to mapped data, which nothing may overwrite."""
        folder = self._root
        for part in Path(near).parts[1:-1]:
            folder /= part
            if folder.is_symlink():
                self._check_unread(folder)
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

        for name in new.files.keys() & old.data:
            if (top / name).is_symlink():
                self._check_unread(top / name)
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


def _is_covered(name: str, survey: Survey) -> bool:
    return name in survey.data or not survey.data.keys().isdisjoint(map(str, Path(name).parents))


def _some(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
