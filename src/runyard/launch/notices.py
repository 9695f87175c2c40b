"""`notify:` tells the user that a run or a sweep has ended, or hangs.

No process waits to do so. Whoever ends a run calls `announce_end`, and a claim lets one of them send.
"""

import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runyard.base.files import claim_file, revalidate
from runyard.spec.notify import addresses_in, is_webhook
from runyard.spec.secrets import HANDOVER, MARKER, Secrets
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.store.status import LIVE, SETTLED, state_of, summarize, summarize_all
from runyard.store.sweeps import Sweep, SweepRecord

LOG = "notices.txt"
_SECONDS = 15.0  # for all of a job's entries; a Slurm job waits only a little longer for its supervisor
_LONGEST_TEXT = 1900  # Discord takes 2,000 characters
_Facts = dict[str, Any]


class _Unreachable(Exception):
    """Nothing was delivered, so another host may try."""


def announce_end(run: Run, *, is_second_try: bool = False) -> None:
    """Call it whenever the run may have ended. The second try is for what a node could not send."""
    with contextlib.suppress(Exception):  # a notice never fails a run, or a command that looks at one
        attempt = run.latest()
        if not attempt.request().job.notify or state_of(run).status in LIVE:
            return
        if (found := _sweep_of(run)) is None:
            _send(run, attempt.path / "notice-end", lambda: _of_run(run), is_second_try)
            return
        sweep, rules = found
        trials = Home.of(run).existing(rules.runs)
        if not any(state_of(trial).status in LIVE for trial in reversed(trials)):  # the last end last
            # A sweep that is resumed or enlarged ends anew.
            attempts = ascii([(trial.id, trial.latest().number) for trial in trials])
            claim = sweep.path / f"notice-end-{hashlib.sha256(attempts.encode()).hexdigest()[:12]}"
            _send(run, claim, lambda: _of_sweep(sweep, rules, trials), is_second_try)


def announce_hang(run: Run, summary: str) -> None:
    """For a job that is left to go on. A sweep tells only of its first."""
    with contextlib.suppress(Exception):
        folder = found[0].path if (found := _sweep_of(run)) else run.latest().path
        name = run.record().job.name
        facts = {"run": run.id, "name": name, "status": "hanging", "cause": summary}
        text = f"Run {run.id} ({name}) may be hanging: {summary}. It is still running."
        _send(run, folder / "notice-hang", lambda: facts | {"text": text}, is_second_try=False)


def _sweep_of(run: Run) -> tuple[Sweep, SweepRecord] | None:
    if (trial := run.record().trial) is None:
        return None
    sweep = Sweep(run.path.parent, trial.sweep)
    return (sweep, rules) if (rules := sweep.record_if_whole()) else None


def _of_run(run: Run) -> _Facts:
    summary = summarize(run)
    name, status = summary.record.job.name, summary.state.status
    cause = _cause(run) if status not in (*SETTLED, "cancelled") else ""
    values = [f"{key}={value:.6g}" for key, value in summary.metrics.items() if value is not None]
    lines = [f"Run {run.id} ({name}): {status}", cause, " ".join(values[:10])]
    facts = {"run": run.id, "name": name, "status": status, "cause": cause, "metrics": summary.metrics}
    return facts | {"text": "\n".join(filter(None, lines))}


def _of_sweep(sweep: Sweep, rules: SweepRecord, trials: list[Run]) -> _Facts:
    summaries = summarize_all(trials)
    counts = Counter(summary.state.status for summary in summaries)
    broken = [summary for summary in summaries if summary.state.status not in (*SETTLED, "cancelled")]
    status = "failed" if broken else "cancelled" if counts["cancelled"] else "done"
    cause = f"Run {broken[0].run.id}: {_cause(broken[0].run)}" if broken else ""
    tally = ", ".join(f"{number} {kind}" for kind, number in counts.items())
    lines = [
        f"Sweep {sweep.label} ({rules.name}): {tally}",
        cause,
        f"`runyard table {sweep.label}` ranks it.",
    ]
    results = [
        {"run": one.run.id, "name": one.record.job.name, "status": one.state.status, "metrics": one.metrics}
        for one in summaries
    ]
    facts = {"sweep": sweep.label, "name": rules.name, "status": status, "cause": cause, "runs": results}
    return facts | {"text": "\n".join(filter(None, lines))}


def _cause(run: Run) -> str:
    from runyard.diagnose import diagnose_run

    diagnosis = diagnose_run(run)
    return diagnosis.findings[0].cause if diagnosis.findings else diagnosis.headline


def _send(run: Run, claim: Path, describe: Callable[[], _Facts], is_second_try: bool) -> None:
    job, secrets = run.latest().request().job, Secrets.from_environment()
    deadline, facts = time.monotonic() + _SECONDS, None
    revalidate(claim.parent)
    for number, written in enumerate(job.notify):
        first, unsent, second = (Path(f"{claim}-{number}{end}") for end in ("", "-unsent", "-again"))
        is_mine = not first.exists() and claim_file(first, b"")
        if not (is_mine or (is_second_try and unsent.exists() and claim_file(second, b""))):
            continue
        try:
            facts = facts or json.loads(secrets.scrub(json.dumps(describe(), ensure_ascii=False)))
            entry = _revealed(written, run, secrets)
            seconds = max(1.0, (deadline - time.monotonic()) / (len(job.notify) - number))
            if is_webhook(entry):
                _post(entry, facts, seconds)
            else:
                _call(entry, facts, job.directory, seconds)
        except Exception as error:
            if isinstance(error, _Unreachable):
                unsent.touch()
            with (claim.parent / LOG).open("a", encoding="utf-8") as log:
                print(secrets.scrub(f"notify entry {number + 1} on {os.uname().nodename}: {error}"), file=log)


def _revealed(entry: str, run: Run, secrets: Secrets) -> str:
    """A process that the submitter did not start finds a webhook where the user wrote it."""
    if variable := re.fullmatch(r"\$\{?(\w+)\}?", entry):
        if not is_webhook(address := os.environ.get(variable[1], "")):
            raise _Unreachable(f"the variable {variable[1]} holds no webhook")
        secrets.add(variable[1], address)
        return address
    if secrets.unresolved(entry):
        from runyard.spec.target_file import settings_files

        record = run.record()
        near = Path(record.file).parent if record.file else Path(record.job.directory)
        for path in filter(None, (record.file, *settings_files(near))):
            with contextlib.suppress(OSError):
                secrets.values |= addresses_in(Path(path).read_text(encoding="utf-8", errors="replace"))
    if lacking := MARKER.search(entry := secrets.reveal(entry)):
        raise _Unreachable(f"its secret is not available; set the variable {lacking[1]}")
    return entry


def _post(address: str, facts: _Facts, seconds: float) -> None:
    import urllib.error
    import urllib.request

    # Slack shows `text`, and Discord `content`. A job's words must not call a whole channel in either.
    text = facts["text"][:_LONGEST_TEXT]
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps(facts | {"text": escaped, "content": text, "allowed_mentions": {"parse": []}})
    headers = {"Content-Type": "application/json", "User-Agent": "runyard"}
    try:
        urllib.request.urlopen(
            urllib.request.Request(address, body.encode(), headers), timeout=seconds
        ).close()
    except urllib.error.HTTPError as error:
        raise OSError(f"the webhook answered {error.code} {error.reason}") from None
    except urllib.error.URLError as error:
        raise _Unreachable(f"the webhook could not be reached: {error.reason}") from None
    except Exception as error:  # whose message may quote part of the address
        raise OSError(f"the webhook did not answer ({type(error).__name__})") from None


def _call(command: str, facts: _Facts, folder: str, seconds: float) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file, tempfile.TemporaryFile() as said:
        json.dump(facts, file)
        file.flush()
        given = {name: facts.get(name, "") for name in ("run", "sweep", "name", "status", "cause", "text")}
        env = {name: value for name, value in os.environ.items() if name != HANDOVER}
        env |= {
            f"RUNYARD_NOTICE_{name.upper()}": str(value).replace("\0", "") for name, value in given.items()
        }
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=folder if os.path.isdir(folder) else None,
            env=env | {"RUNYARD_NOTICE": file.name},
            stdin=subprocess.PIPE,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
        try:
            process.communicate(f"{facts['text']}\n".encode(errors="replace"), seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise OSError(f"the command did not end in {seconds:.0f} s") from None
        if process.returncode:
            said.seek(0)
            words = Secrets.from_environment().scrub(said.read(1 << 16).decode(errors="replace"))
            raise OSError(f"the command exited with code {process.returncode}: {words.strip()[-300:]}")
