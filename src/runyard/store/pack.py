"""A pack: runs and sweeps, with checkpoints, outputs and code, in one tar file, to continue elsewhere."""

import importlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import claim_folder, file_digest, link_or_copy, replacing, sync, walk_files
from runyard.base.readers import Readers, readers_of, restrict
from runyard.base.units import first_few
from runyard.spec.file_references import with_runs_renamed
from runyard.spec.job import Job
from runyard.spec.values import flatten, map_text
from runyard.store import records
from runyard.store.home import Home
from runyard.store.privacy import check_pack, data_files, data_paths
from runyard.store.records import FORMAT, Code, DamagedRecord, Labels, Record, Trial
from runyard.store.run import Run
from runyard.store.snapshots import Snapshots
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep

_INDEX = "runyard-pack.json"


class _Index(Record, kw_only=True):
    format: int = FORMAT
    runs: list[int]
    sweeps: list[int] = []
    data: dict[str, str]  # where in the pack each of a recipe's data paths is
    checksums: dict[str, str]


def pack(runs: list[Run], sweeps: list[Sweep], target: Path, *, with_data: bool) -> list[Run]:
    """`runs` include the trials of `sweeps`. Returns the runs packed: these, and those that they need."""
    in_sweeps = {number for sweep in sweeps for number in sweep.record().runs}
    runs = [run for run in runs if run.id in in_sweeps or not _awaits_its_values(run)]
    runs = _with_needs([*runs, *(parent for sweep in sweeps for parent in _forked_from(sweep))])
    if not runs:
        raise UserError("there is nothing to pack: those trials have not started.")
    members: dict[str, Path] = {}
    data: dict[str, str] = {}
    for run in runs:
        if (status := state_of(run).status) in LIVE:
            raise UserError(f"run {run.id} is still {status}; wait for it or cancel it first.")
        members |= {f"runs/{run.id}/{path.relative_to(run.path)}": path for path in _files_of(run)}
        members |= {str(path.relative_to(run.path.parent)): path for path in _code_of(run)}
        for path in data_paths(run.record().job):
            if with_data and (files := data_files(Path(path))):
                folder = os.path.dirname(data.setdefault(path, f"data/{len(data)}/{Path(path).name}"))
                members |= {
                    f"{folder}/{file.relative_to(Path(path).parent)}": file.resolve() for file in files
                }
            else:
                notice(f"note: {path} is not in the pack" + ("." if with_data else "; --with-data adds it."))
    for sweep in sweeps:
        files = [*walk_files(sweep.path), *_snapshot_files(Snapshots(sweep.home), [sweep.record().code])]
        members |= {str(path.relative_to(sweep.home)): path for path in files}
    checksums = {name: file_digest(path) for name, path in members.items() if not path.is_symlink()}
    readers = check_pack(runs, {members[name]: checksum for name, checksum in checksums.items()}, target)
    numbers = [sweep.number for sweep in sweeps]
    index = records.encode(
        _Index(runs=[run.id for run in runs], sweeps=numbers, data=data, checksums=checksums)
    )
    mode: Any = "w:gz" if target.name.endswith((".gz", ".tgz")) else "w"
    with replacing(target, readers) as draft, tarfile.open(draft, mode) as archive:
        header = tarfile.TarInfo(_INDEX)
        header.size = len(index)
        archive.addfile(header, io.BytesIO(index))
        for name, file in members.items():
            if file.is_symlink():
                link = archive.gettarinfo(file, name)
                if os.path.isabs(link.linkname):
                    link.linkname = os.path.relpath(os.path.realpath(file), file.parent.resolve())
                archive.addfile(link)
            else:
                archive.add(file, name)
    return runs


def unpack(source: Path, home: Home) -> tuple[list[Run], list[Sweep]]:
    """Add a pack's runs and sweeps to `home` under new numbers. Nothing is added unless all is sound."""
    if not source.is_file():
        raise UserError(f"there is no file {source}.")
    home.create()
    with tempfile.TemporaryDirectory(prefix=".import", suffix=".tmp", dir=home.path) as scratch:
        folder = Path(scratch)
        try:
            index = _extract(source, folder)
            arrivals = [Run(folder / "runs" / str(number)) for number in index.runs]
            for run in arrivals:
                run.record()
            sweeps = [Sweep(folder, number) for number in index.sweeps]
            for sweep in sweeps:
                sweep.record()
        except (_filtering_tarfile().TarError, EOFError, DamagedRecord, msgspec.DecodeError) as error:
            reason = str(error).splitlines()[0].replace(f"{scratch}/", "").rstrip(":.")
            raise UserError(f"{source} is not a whole runyard pack: {reason}.") from None
        readers = readers_of(source, folder)
        _adopt_snapshots(Snapshots(folder), Snapshots(home.path), readers)
        numbers = dict(zip(index.runs, home.reserve_runs(len(arrivals)), strict=True))
        # Sweeps come before their runs, so that `resume` can make those that a kill cuts off.
        adopted = {sweep: _adopt_sweep(sweep, home, numbers, index.data) for sweep in sweeps}
        for place in [sweep.path for sweep in adopted.values()] + [run.path for run in arrivals]:
            restrict(place, readers)
        for run in arrivals:
            final = home.path / str(numbers[run.id])
            moved = _adopt_data(run.record().job, folder, index.data, run.path, final)
            _renumber(run, numbers, moved, source, _trial_in(adopted, run))
            claim_folder(run.path, final)
        return home.existing(numbers.values()), list(adopted.values())


def _awaits_its_values(run: Run) -> bool:
    """A Bayesian trial that never started means nothing without its sweep."""
    trial = run.record().trial
    return trial is not None and trial.values is None


def _forked_from(sweep: Sweep) -> list[Run]:
    """The run from whose checkpoint the sweep's trials start, as those that are added later must too."""
    home = Home(sweep.home)
    parents = [run.record().parent for run in home.existing(sweep.record().runs)]
    return home.existing({parent.id for parent in parents if parent and parent.step is not None})


def _with_needs(runs: list[Run]) -> list[Run]:
    found = {run.id: run for run in runs}
    waiting = list(runs)
    while waiting:
        run = waiting.pop()
        numbers = {number for needed in run.record().needs.values() for number in needed} - found.keys()
        waiting += (needed_runs := Home.of(run).existing(numbers))
        found |= {needed.id: needed for needed in needed_runs}
    return [found[number] for number in sorted(found)]


def _files_of(run: Run) -> Iterator[Path]:
    """Links that leave the run's folder would mean nothing elsewhere, and are never followed."""
    outward = []
    for path in walk_files(run.path):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(run.path.resolve()):
            outward.append(path.name)
        elif path.is_symlink() or path.is_file():
            yield path
    if outward:
        notice(f"note: links that lead out of run {run.id} are not packed: {first_few(outward)}")


def _code_of(run: Run) -> Iterator[Path]:
    codes = [attempt.request().code for attempt in run.attempts() if attempt.number > 0]
    if codes[-1] is not None and codes[-1].snapshot is None:
        notice(f"warning: run {run.id} ran in place, so it will run in the project where it is imported.")
    return _snapshot_files(Snapshots(run.path.parent), codes)


def _snapshot_files(store: Snapshots, codes: list[Code | None]) -> Iterator[Path]:
    for name, root in {code.stored: code.root for code in codes if code and code.stored}.items():
        store.check(name, Path(root))
        yield store.manifest_path(name)
        yield from (store.content_path(entry.sha256) for entry in store.read(name).files.values())


def _filtering_tarfile() -> Any:
    """`tarfile` has extraction filters from Python 3.11.4 on, and Debian 12 has 3.11.2."""
    return tarfile if hasattr(tarfile, "data_filter") else importlib.import_module("backports.tarfile")


def _extract(source: Path, folder: Path) -> _Index:
    with _filtering_tarfile().open(source) as archive:
        first = archive.next()
        if first is None or first.name != _INDEX or (content := archive.extractfile(first)) is None:
            raise DamagedRecord(f"it has no {_INDEX}")
        index = msgspec.json.decode(content.read(), type=_Index)
        if index.format > FORMAT:
            raise UserError(f"{source} was packed by a newer runyard; upgrade to import it.")
        archive.extractall(folder, filter="data")  # refuses paths and links that lead outside
    store = Snapshots(folder)
    snapshots = [store.read(path.stem) for path in store.path.glob("*.json")]
    named = [
        path
        for item in snapshots
        for path in (*item.files, *item.links, *item.folders, *item.data, *item.linked)
    ]
    for name in (*index.checksums, *index.data.values(), *named):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise DamagedRecord(f"the path {name} leads outside it")
    for name, sha256 in index.checksums.items():
        if not (folder / name).is_file() or file_digest(folder / name) != sha256:
            raise DamagedRecord(f"{name} is missing or damaged")
        sync(folder / name)
    return index


def _adopt_snapshots(arriving: Snapshots, store: Snapshots, readers: Readers) -> None:
    """Each is stored under the checksum of what it holds, so a pack cannot replace another's code."""
    for path in arriving.path.glob("files/*/*"):
        store.add_content(path.read_bytes(), readers)
    for path in arriving.path.glob("*.json"):
        store.add_manifest(path.read_bytes(), readers)


def _adopt_data(job: Job, folder: Path, packed: dict[str, str], draft: Path, final: Path) -> dict[str, str]:
    """Link the job's data into `draft`. Returns where each path will be once that is named `final`."""
    moved = {}
    for path in set(data_paths(job)) & packed.keys():
        place = Path(packed[path]).parent
        shutil.rmtree(draft / place, ignore_errors=True)  # from an earlier import
        shutil.copytree(folder / place, draft / place, copy_function=link_or_copy)
        moved[path] = str(final / packed[path])
    return moved


def _adopt_sweep(arriving: Sweep, home: Home, numbers: dict[int, int], packed: dict[str, str]) -> Sweep:
    rules, sweep = arriving.record(), home.create_sweep()
    trials = Home(arriving.home / "runs").existing(rules.runs)
    blueprint = rules.blueprint
    if trials:  # those that are added later read the packed data too
        job = trials[0].record().job
        moved = _adopt_data(job, arriving.home, packed, sweep.path, sweep.path)
        for key, old in flatten({"data": job.config.get("data", {})}).items():
            new = map_text(old, lambda text: moved.get(text, text))
            if new != old and key not in rules.keys:
                blueprint = {**blueprint, "overrides": [*blueprint["overrides"], [key, new]]}
    for path in arriving.path.glob("rungs/*/[0-9]*.json"):
        # A removed trial's value still counts at its check, under a name that no run can have.
        name = f"{numbers[int(path.stem)]}.json" if int(path.stem) in numbers else f"removed-{path.name}"
        (folder := sweep.path / "rungs" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(folder / name)
    if arriving.target_path.exists():
        arriving.target_path.rename(sweep.target_path)
    runs = [numbers[run.id] for run in trials]
    sweep.publish(msgspec.structs.replace(rules, version=1, runs=runs, blueprint=blueprint, file=None))
    return sweep


def _trial_in(adopted: dict[Sweep, Sweep], run: Run) -> Trial | None:
    """The run's place in the sweep that made it, or else in one that took it over."""
    trial = run.record().trial
    if trial is None:
        return None
    holders = {old.number: new for old, new in adopted.items() if run.id in old.record().runs}
    sweep = holders.get(trial.sweep) or next(iter(holders.values()), None)
    return msgspec.structs.replace(trial, sweep=sweep.number) if sweep else None


def _renumber(
    run: Run, numbers: dict[int, int], moved: dict[str, str], source: Path, trial: Trial | None
) -> None:
    record, labels = run.record(), run.labels()
    job = record.job.but(config=map_text(record.job.config, lambda text: moved.get(text, text)))
    job = with_runs_renamed(job, {str(old): str(new) for old, new in numbers.items()})
    parent = record.parent
    note = f"Imported from {source.name}, where it was run {record.id}"
    if parent is not None and parent.id not in numbers:
        note, parent = f"{note}, a fork of run {parent.id}", None
    changes = {
        "id": numbers[run.id],
        "parent": parent and msgspec.structs.replace(parent, id=numbers[parent.id]),
        "files_of": record.files_of and numbers.get(record.files_of, 0),  # no run has the number 0
        "needs": {
            name: [numbers[old] for old in olds if old in numbers] for name, olds in record.needs.items()
        },
    }
    run.write_record(msgspec.structs.replace(record, job=job, trial=trial, file=None, identity="", **changes))
    tags, notes = (labels.tags, labels.notes) if labels else (job.tags, [])
    records.write(run.path / "labels.json", Labels(tags=tags, notes=[*notes, f"{note}."]))
