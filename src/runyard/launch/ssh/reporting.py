"""On the other machine: what is new in runs, and which files they have."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError, did_you_mean
from runyard.launch.backend.interface import refresh
from runyard.launch.ssh.messages import Known, Listing, Look, Message, Piece, RunNews, SweepNews
from runyard.launch.ssh.mirror import grows, is_mirrored, mirrored_files, sweep_files, tail_of
from runyard.launch.ssh.owed_notices import owed
from runyard.store.home import Home
from runyard.store.launchers import Launcher
from runyard.store.query.describe import remark
from runyard.store.records import DamagedRecord
from runyard.store.remote_homes import REPORT
from runyard.store.run import Attempt, Run
from runyard.store.run_files import OUTPUT, written_files
from runyard.store.status import LIVE, attempt_state
from runyard.store.sweeps import Sweep

_MOST_BYTES = 16 << 20  # of a run's logs and samples in one message
_NOT_FILES = ("labels.json", "mounts")


def is_busy(base: Path) -> bool:
    """Whether a submission is under way, whose runs may be yet to appear."""
    return any(Launcher(base, path.stem).is_alive() for path in base.glob("launchers/*.json"))


def news(home: Home, look: Look) -> Iterator[Message]:
    refresh(home)
    for number, known in look.sweeps.items():
        paths = sweep_files(Sweep(home.path, number))
        yield SweepNews(number, {name: paths[name].read_bytes() for name in paths.keys() - set(known)})
    ended, running = list[Run](), list[Run]()
    for number, (first, files) in sorted(look.runs.items()):
        with contextlib.suppress(DamagedRecord, FileNotFoundError):
            if (run := home.numbered(number)) and run.latest().number >= first:
                yield (told := _news_of(run, first, files))
                if told.status != "queued":
                    (running if told.status in LIVE else ended).append(run)
    yield from owed(running, have_ended=False)
    yield from owed(ended, have_ended=True)


def _news_of(run: Run, first: int, known: dict[str, Known]) -> RunNews:
    """The state is taken before the files are read, so a run that has ended comes with all of its log."""
    while True:
        state = attempt_state(latest := run.latest())
        if state.status in LIVE or latest.is_newest():
            break
    attempts = [Attempt(run, number) for number in range(first, latest.number + 1)]
    files = [("run.json", (run.path / "run.json").stat())]
    files += [pair for attempt in attempts for pair in mirrored_files(attempt)]
    outcome = f"{Attempt.folder_name(latest.number)}/outcome.json"
    pieces, room, is_whole = [], _MOST_BYTES, True
    for name, status in sorted(files, key=lambda pair: pair[0] == outcome):
        offset = _offset(run.path / name, status, known.get(name))
        if offset is None or (name == outcome and (state.status in LIVE or not is_whole)):
            continue
        if room <= 0 and not name.endswith(".json"):
            is_whole = False
            continue
        with contextlib.suppress(FileNotFoundError), (run.path / name).open("rb") as file:
            file.seek(offset)
            content = file.read(room if grows(name) else -1)
            room -= len(content)
            is_whole &= not grows(name) or offset + len(content) >= status.st_size
            pieces.append(Piece(name, offset, content, status.st_mtime_ns, status.st_mode))
    shown = state.status if is_whole or state.status in LIVE else "running"
    words = (state.reason, remark(state) or "")
    return RunNews(run.id, latest.number, pieces, shown, *words, state.seconds, is_whole)


def _offset(path: Path, status: os.stat_result, known: Known | None) -> int | None:
    """From where the file is new. None if it is not."""
    if known is None:
        return 0
    if not grows(path.name):
        return None if known.modified == status.st_mtime_ns else 0
    try:
        if known.size > status.st_size or tail_of(path, known.size) != known.tail:
            return 0
    except FileNotFoundError:
        return None
    return known.size if known.size < status.st_size else None


def listing(run: Run, wanted: list[str]) -> Listing:
    """All that does not come home by itself, or what `wanted` names."""
    sized = {one.path: (one.size, str(one.location.relative_to(run.path))) for one in written_files(run)}
    found = Listing({}, {}, [], [], sized)
    for parent, folders, files in os.walk(run.path):
        prefix = f"{parent}/"[len(run.folder) + 1 :]
        folders[:] = [name for name in folders if not _is_passed_over(prefix, name)]
        for name in (*folders, *(name for name in files if not _is_passed_over(prefix, name))):
            _add(found, run, prefix + name)
    if not wanted:
        return found
    written = {name: place for name, (_, place) in sized.items()}
    # A file goes by its name for the job, in the run's folder, or in an attempt's.
    known = [*written.items(), *((name.removeprefix(f"{OUTPUT}/"), place) for name, place in written.items())]
    known += [(name, name) for name in found.files]
    known += [(name.partition("/")[2], name) for name in found.files if name.startswith("attempt-")]
    for pattern in map(os.path.normpath, wanted):
        if not (matches := {place for name, place in known if _fits(name, pattern)}):
            raise UserError(f"run {run.id} has no file {pattern}. {did_you_mean(pattern, written)}")
        found.named += sorted(matches)
    kept = {*found.named, "work", "work.json"}
    kept |= {os.path.normpath(Path(name).parent / found.links[name]) for name in kept & found.links.keys()}
    found.files = {name: stamp for name, stamp in found.files.items() if name in kept}
    found.links = {name: target for name, target in found.links.items() if name in kept}
    found.folders = []
    return found


def _is_passed_over(prefix: str, name: str) -> bool:
    if not prefix:
        return name in _NOT_FILES or name.startswith(".")
    is_own = prefix.startswith("attempt-") and prefix.count("/") <= 2 and "/output/" not in prefix
    return is_own and (name.startswith(".") or name == REPORT)  # drafts


def _add(found: Listing, run: Run, name: str) -> None:
    path = run.path / name
    with contextlib.suppress(FileNotFoundError):
        if path.is_symlink():
            if not os.path.isabs(target := os.readlink(path)):  # others lead to what was lent
                found.links[name] = target
        elif path.is_dir():
            found.folders += [name] if "/" in name or not name.startswith("attempt-") else []
        elif path.is_file() and not is_mirrored(name):
            status = path.stat()
            found.files[name] = (status.st_size, status.st_mtime_ns)


def _fits(name: str, pattern: str) -> bool:
    is_literal = name == pattern or name.startswith(f"{pattern}/")
    return is_literal or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")
