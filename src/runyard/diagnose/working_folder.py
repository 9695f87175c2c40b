"""What a failure has to do with the working folder: a refused write or link, or a path of the code's copy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from runyard.diagnose.findings import Finding, finding
from runyard.diagnose.reading import Line, LogReader, quoted
from runyard.store.records import Code
from runyard.store.run import Attempt
from runyard.store.run_files import WorkContents, WorkFolder
from runyard.store.snapshots import Snapshots, is_settings, is_source

_READ_ONLY = "Read-only file system"
_REFUSALS = {
    "overlay": [_READ_ONLY, "Value too large for defined data type"],  # the file has another owner or group
    "links": [_READ_ONLY],
    "landlock": ["Permission denied"],
}
_SEALED, _ABSENT = "Too many levels of symbolic links", "No such file or directory"
_QUOTED = re.compile(r"""['"\u2018`]([^'"\u2019]+)['"\u2019]""")
_BEFORE_COLON = re.compile(r"(?:cannot create |: |^)((?:(?!: |cannot create ).)+): [^:]*$")


def with_working_folder(attempt: Attempt, findings: list[Finding]) -> list[Finding]:
    """Put a refused write first, and send the reader to the project's files, not to the run's copies."""
    code, folder = attempt.request().code, WorkFolder(attempt.run.path)
    contents = folder.contents()
    if not findings or code is None or contents is None:
        return findings
    copy, resume = f"{folder.project(contents).resolve()}/", f"runyard resume {attempt.run.id} --code current"

    def in_project(found: Finding) -> Finding:
        found = replace(found, cause=found.cause.replace(copy, ""), evidence=found.evidence.replace(copy, ""))
        if copy not in found.remedy:
            return found
        remedy = found.remedy.replace(copy, f"{code.root}/")
        return replace(found, remedy=f"{remedy} After a change to the code: {resume}")

    if (outcome := attempt.outcome()) is None or outcome.status != "failed":
        return list(map(in_project, findings))
    return [
        *_refused_write(attempt, code, contents, copy),
        *_unsearched(attempt, code, contents),
        *map(in_project, findings),
    ]


def _refused_write(attempt: Attempt, code: Code, contents: WorkContents, copy: str) -> list[Finding]:
    start = attempt.request().job.directory
    for line, named in _paths_with(_REFUSALS.get(contents.isolation or "", []), attempt):
        name = named.removeprefix(f"{code.root}/")
        is_covered = _READ_ONLY in line.text and name != named and (is_source(name) or is_settings(name))
        if is_covered or not os.path.isabs(named) or _is_guarded(named, code, contents, copy):
            original = os.path.join(start, named.replace(copy, f"{code.root}/"))
            if not os.access(original if os.path.exists(original) else os.path.dirname(original), os.W_OK):
                continue  # the user could not write there either
            path = os.path.relpath(original, start)
            folder = os.path.dirname(path) if os.path.dirname(path).strip("./") and not is_covered else path
            cause = f"The job tried to change {quoted(path)}, and this machine could not give it a copy"
            remedy = (
                "The original is unharmed. Have the job write under another name or in $RUNYARD_OUTPUT. "
                f"If all runs should write there, add `shared: [{quoted(folder)}]` to the job."
            )
            return [finding(cause, [line], remedy)]
    return []


def _unsearched(attempt: Attempt, code: Code, contents: WorkContents) -> list[Finding]:
    """A folder that was not searched for links follows none, or else is left out."""
    job, tree = attempt.request().job, f"{WorkFolder(attempt.run.path.resolve()).tree}/"
    may_be_left_out = contents.isolation in ("landlock", "copies") or job.image is not None
    for line, named in _paths_with([_SEALED, _ABSENT] if may_be_left_out else [_SEALED], attempt):
        if os.path.isabs(named) and not named.startswith(tree):
            continue
        original = os.path.normpath(os.path.join(job.directory, named.replace(tree, "/")))
        folder = original if os.path.isdir(original) else os.path.dirname(original)
        if _SEALED in line.text:
            is_ours, what = os.path.exists(original), "follows no link"
        else:
            is_beside = not (Path(folder).is_relative_to(code.root) or Path(code.root).is_relative_to(folder))
            tooling = Snapshots(attempt.run.path.parent).read(contents.snapshot).linked
            is_optional = is_beside or any(
                Path(folder).is_relative_to(Path(code.root, top)) for top in tooling
            )
            is_ours, what = is_optional and os.path.exists(original), "does not show all that is"
        if is_ours:
            path, folder = (quoted(os.path.relpath(one, job.directory)) for one in (original, folder))
            cause = f"{path} exists, but the working folder {what} in folders that the job does not name"
            remedy = f"Use its absolute path, or name the folder in a variable, as with `env.DATA={folder}`."
            return [finding(cause, [line], remedy)]
    return []


def _paths_with(errors: list[str], attempt: Attempt) -> Iterator[tuple[Line, str]]:
    """The lines of its logs that have one of these errors, each with the path that it names."""
    for log in attempt.rank_logs().values() if errors else ():
        reader = LogReader(log, os.path.relpath(log, attempt.run.path), may_be_binary=True)
        for place in reader.search(errors):
            if named := _QUOTED.search(place.line.text) or _BEFORE_COLON.search(place.line.text):
                yield place.line, named[1]


def _is_guarded(path: str, code: Code, contents: WorkContents, copy: str) -> bool:
    """Only Landlock stops a write through the absolute path of an original that is not code."""
    around = os.path.dirname(code.root)
    return path.startswith(copy) or (contents.isolation == "landlock" and path.startswith(around))
