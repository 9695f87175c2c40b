"""Keeps a copy of each remote run's records, logs, metrics and samples here, so that readers need no link."""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.files import claim_folder, temporary_name, walk_files
from runyard.base.readers import restrict
from runyard.launch.ssh.messages import Known, Look, Looked, Owed, Piece, RunNews, SweepNews
from runyard.launch.ssh.paths import Paths, record_kind
from runyard.launch.ssh.session import Session, session
from runyard.store import records
from runyard.store.privacy import readers_of_run
from runyard.store.records import Request, RunRecord
from runyard.store.remote_homes import REPORT, Contact, RemoteHome, Report, report_of
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE
from runyard.store.sweeps import Sweep, SweepRecord

_ONLY_ON_PULL = ("checkpoints", "tree", "work", "work.json", "output", "edited")
_NEVER = (REPORT, "heartbeat", "cancel", "stopping")
_GROWING = (".txt", ".jsonl")
_OF_A_SWEEP = re.compile(r"sweep-\d+\.json|target-reached|rungs/\d+/[\w-]+\.json")
_TAIL = 256
_PATIENCE = 10.0
_PAUSE_AFTER_SILENCE = 10  # intervals
_PAUSE_AFTER_REFUSAL = 600.0  # seconds; sites lock out a user who keeps failing to sign in


def is_mirrored(name: str) -> bool:
    """Whether a file, named from the run's folder, comes home by itself."""
    top, *rest = name.split("/")
    if not rest:
        return name == "run.json"
    is_left = rest[0] in (*_ONLY_ON_PULL, *_NEVER)
    is_left |= rest[0].startswith("node-") and rest[1:] not in ([], ["usage.jsonl"])
    is_plain = all(part and not part.startswith(".") for part in rest)
    return re.fullmatch(r"attempt-[0-9]+", top) is not None and is_plain and not is_left


def mirrored_files(attempt: Attempt) -> Iterator[tuple[str, os.stat_result]]:
    waiting = [Attempt.folder_name(attempt.number)]
    while waiting:
        folder = waiting.pop()
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{attempt.run.folder}/{folder}") as entries:
            for entry in entries:
                if not is_mirrored(name := f"{folder}/{entry.name}"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(name)
                elif entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        yield name, entry.stat()


def sweep_files(sweep: Sweep) -> dict[str, Path]:
    named = {str(path.relative_to(sweep.path)): path for path in walk_files(sweep.path)}
    return {name: path for name, path in named.items() if _OF_A_SWEEP.fullmatch(name)}


def grows(name: str) -> bool:
    return name.endswith(_GROWING)


def tail_of(path: Path, size: int) -> int:
    with path.open("rb") as file:
        file.seek(max(0, size - _TAIL))
        return zlib.crc32(file.read(min(size, _TAIL)))


def patience_for(remote: RemoteHome) -> float:
    return max(_PATIENCE, 3 * remote.contact().took)


def poll(remote: RemoteHome) -> None:
    """Look for news, if no other process is doing so. A machine that does not answer is only noted."""
    with remote.turn("poll", wait=False) as is_mine:
        if not (is_mine and remote.is_due()):
            return
        try:
            with session(remote, patience=patience_for(remote)) as link:
                update(link)
        except RunyardError as error:
            cause = " ".join(str(error).split())
            pause = _PAUSE_AFTER_SILENCE * remote.record().target.ssh.sync_interval
            if "Permission denied (" in cause or "Too many authentication failures" in cause:
                pause, cause = _PAUSE_AFTER_REFUSAL, f"{cause} To sign in: runyard pull"
            if not remote.contact().silence:
                notice(f"warning: {cause.rstrip('.')}. Its runs keep their last known state.")
            remote.note_contact(replace(remote.contact(), tried=time.time(), pause=pause, silence=cause))


def update(link: Session, also: Collection[int | str] = ()) -> None:
    """Bring home what is new in every open run and sweep, and in these."""
    remote = link.remote
    remote.open(also)
    with remote.turn("mirror"):
        names = remote.open_names()
        while names := _look(link, names):
            pass
        now, pause = time.time(), link.target.ssh.sync_interval
        remote.note_contact(Contact(answered=now, tried=now, pause=pause, took=link.took))


def _look(link: Session, names: list[str]) -> list[str]:
    """Returns the runs that had more news than one answer holds."""
    remote, asked = link.remote, time.time()
    paths, home_id = Paths(link.base, str(remote.home)), remote.record().id
    runs = {int(name): _known(remote, int(name)) for name in names if name.isdecimal()}
    sweeps = {
        int(name[1:]): list(sweep_files(Sweep(remote.home, int(name[1:]))))
        for name in names
        if name.startswith("s")
    }
    link.channel.send(Look(runs, sweeps))
    live, unfinished, debts = set(), [], []
    while not isinstance(news := link.receive(), Looked):
        if isinstance(news, SweepNews) and news.sweep in sweeps:
            _store_sweep(Sweep(remote.home, news.sweep), news, paths)
        elif isinstance(news, RunNews) and news.run in runs:
            _store_run(link, news, paths, f"{home_id}/{news.run}")
            live |= {str(news.run)} if news.status in LIVE else set()
            unfinished += [] if news.is_whole else [str(news.run)]
        elif isinstance(news, Owed) and news.run in runs:
            debts.append(news)
    if debts:
        from runyard.launch.ssh.owed_notices import send

        live |= set(map(str, send(remote, debts)))
    if not news.is_busy:
        for name in set(names) - live:
            if name.isdecimal():
                _give_up(remote, int(name))
            if name.isdecimal() or not live:
                remote.close(name, asked)
    return unfinished


def _known(remote: RemoteHome, number: int) -> tuple[int, dict[str, Known]]:
    """Attempts that ran elsewhere, and all before them, are not the other machine's to tell of."""
    run = Run(remote.home / str(number))
    if not os.path.isdir(run.folder):
        return 1, {}
    attempts, theirs = run.attempts(), list[Attempt]()
    while attempts and (report := report_of(attempts[-1])) and report.remote == remote.name:
        theirs.append(attempts.pop())
    files = [pair for attempt in theirs for pair in mirrored_files(attempt)]
    files.append(("run.json", (run.path / "run.json").stat()))
    known = {
        name: Known(one.st_size, one.st_mtime_ns, tail_of(run.path / name, one.st_size) if grows(name) else 0)
        for name, one in files
        if one.st_size or grows(name)  # a crash here may have left a record empty
    }
    return attempts[-1].number + 1 if attempts else 1, known


def _store_run(link: Session, news: RunNews, paths: Paths, mark: str) -> None:
    """A new run or attempt appears whole, and an outcome only after the log that led to it."""
    home = link.remote.home
    final = home / str(news.run)
    folder = final if final.exists() else temporary_name(final)
    folder.mkdir(mode=0o777, exist_ok=True)
    drafts: dict[str, Path] = {}
    for piece in filter(lambda piece: is_mirrored(piece.name), news.pieces):
        top, _, rest = piece.name.partition("/")
        if rest and folder == final and top not in drafts and not (folder / top).exists():
            drafts[top] = temporary_name(folder / top)
        content = piece.content
        if kind := record_kind(piece.name):
            record = paths.homeward(_decoded(content, kind))
            if isinstance(record, RunRecord) and folder != final:
                restrict(folder, readers_of_run(record, home))
            content = records.encode(_as_submitted(record, link) if isinstance(record, Request) else record)
        _write(drafts[top] / rest if top in drafts else folder / piece.name, piece, content)
    here = Report(remote=link.remote.name, id=mark, status="lost")
    started = None if news.seconds is None or news.status not in LIVE else time.time() - news.seconds
    latest = replace(here, status=news.status, reason=news.reason, remark=news.remark, started=started)
    tops = {piece.name.partition("/")[0] for piece in news.pieces if is_mirrored(piece.name)} - {"run.json"}
    for top in sorted({*tops, Attempt.folder_name(news.attempt)}, key=lambda name: (len(name), name)):
        report = latest if top == Attempt.folder_name(news.attempt) else here
        place = drafts.get(top, folder / top) / REPORT
        _write(place, Piece(REPORT, 0, b"", time.time_ns(), 0o644), records.encode(report))
        if top in drafts:
            claim_folder(drafts[top], folder / top)
    if folder != final:
        folder.rename(final)


def _store_sweep(sweep: Sweep, news: SweepNews, paths: Paths) -> None:
    for name, content in sorted(news.files.items()):
        if record_kind(name) is SweepRecord:
            sweep.path.mkdir(parents=True, exist_ok=True)
            sweep.publish(paths.homeward(_decoded(content, SweepRecord)))
        elif _OF_A_SWEEP.fullmatch(name):
            _write(sweep.path / name, Piece(name, 0, b"", time.time_ns(), 0o644), content)


def _decoded(content: bytes, kind: type[records.R]) -> records.R:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise RunyardError(f"a record on the other machine is damaged: {error}") from None


def _as_submitted(request: Request, link: Session) -> Request:
    """There, the target has no `ssh`."""
    own = link.target
    return replace(request, target=replace(request.target, ssh=own.ssh, python=own.python, setup=own.setup))


def _write(path: Path, piece: Piece, content: bytes) -> None:
    """Not synced to the disk, since the original is safe and can be fetched again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path if piece.offset else temporary_name(path)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, piece.mode & 0o666 | 0o600), "wb") as file:
        file.seek(piece.offset)
        file.write(content)
    os.utime(draft, ns=(piece.modified, piece.modified))
    if draft != path:
        draft.replace(path)


def _give_up(remote: RemoteHome, number: int) -> None:
    """A run that has gone from the other machine must not look alive for ever."""
    run = Run(remote.home / str(number))
    report = report_of(run.latest()) if os.path.isdir(run.folder) else None
    if report is not None and report.remote == remote.name and report.status in LIVE:
        gone = replace(report, status="lost", reason="its folder on the other machine is gone", remark="")
        records.write(run.latest().path / REPORT, gone)
