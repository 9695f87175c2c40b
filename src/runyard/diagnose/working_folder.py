"""What a failure has to do with the run's working folder: a refused write, or a path of the code's copy."""

import os
import re

from msgspec.structs import replace

from runyard.diagnose.findings import Finding, finding
from runyard.diagnose.reading import LogReader, quoted
from runyard.store.records import Code
from runyard.store.run import Attempt
from runyard.store.run_files import WorkContents, WorkFolder

_READ_ONLY = "Read-only file system"
_REFUSALS = {
    "overlay": [_READ_ONLY, "Value too large for defined data type"],  # the file has another owner or group
    "links": [_READ_ONLY],
    "landlock": ["Permission denied"],
}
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

    return [*_refused_write(attempt, code, contents, copy), *map(in_project, findings)]


def _refused_write(attempt: Attempt, code: Code, contents: WorkContents, copy: str) -> list[Finding]:
    words, start = _REFUSALS.get(contents.isolation or ""), attempt.request().job.directory
    if words is None or (outcome := attempt.outcome()) is None or outcome.status != "failed":
        return []
    for log in attempt.rank_logs().values():
        reader = LogReader(log, os.path.relpath(log, attempt.run.path), may_be_binary=True)
        for place in reader.search(words):
            named = _QUOTED.search(place.line.text) or _BEFORE_COLON.search(place.line.text)
            if named is None or (os.path.isabs(named[1]) and not _is_guarded(named[1], code, contents, copy)):
                continue
            original = os.path.join(start, named[1].replace(copy, f"{code.root}/"))
            if not os.access(original if os.path.exists(original) else os.path.dirname(original), os.W_OK):
                continue  # the user could not write there either
            path = os.path.relpath(original, start)
            folder = os.path.dirname(path) if os.path.dirname(path).strip("./") else path
            cause = f"The job tried to change {quoted(path)}, and this machine could not give it a copy"
            remedy = (
                "The original is unharmed. Have the job write under another name or in $RUNYARD_OUTPUT. "
                f"If all runs should write there, add `shared: [{quoted(folder)}]` to the job."
            )
            return [finding(cause, [place.line], remedy)]
    return []


def _is_guarded(path: str, code: Code, contents: WorkContents, copy: str) -> bool:
    """Only Landlock stops a write through an original's absolute path."""
    around = os.path.dirname(code.root)
    return path.startswith(copy) or (contents.isolation == "landlock" and path.startswith(around))
