"""Posts a notice to a webhook, or gives it to a command."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from runyard.launch.notices.content import Facts
from runyard.spec.notify import addresses_in, is_webhook
from runyard.spec.secrets import HANDOVER, MARKER, Secrets
from runyard.store.run import Run

SECONDS = 15.0  # for all of a job's entries; a Slurm job waits only a little longer for its supervisor
_LONGEST_TEXT = 1900  # Discord takes 2,000 characters
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_submitted: dict[str, str] = {}  # the secrets of this process's submission


class Unreachable(Exception):
    """Nothing was delivered, so another host may try."""


def remember(secrets: Secrets) -> None:
    """A notice may fall to the submitter, and an address that was typed is in no file."""
    _submitted.update(secrets.values)


def known_secrets() -> Secrets:
    return Secrets(Secrets.from_environment().values | _submitted)


def names_webhook(entry: str) -> bool:
    """As it is recorded. An address with a secret inside it does not count, since it would carry that off."""
    if MARKER.fullmatch(entry) or _VARIABLE.fullmatch(entry):
        return True
    return is_webhook(entry) and not MARKER.search(entry)


def revealed(entry: str, run: Run, secrets: Secrets) -> str:
    """A process that the submitter did not start finds a webhook where the user wrote it."""
    if variable := _VARIABLE.fullmatch(entry):
        if not is_webhook(address := os.environ.get(variable[1], "")):
            raise Unreachable(f"the variable {variable[1]} holds no webhook")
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
        raise Unreachable(f"its secret is not available; set the variable {lacking[1]}")
    return entry


def post(address: str, facts: Facts, seconds: float) -> None:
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
        raise Unreachable(f"the webhook could not be reached: {error.reason}") from None
    except Exception as error:  # whose message may quote part of the address
        raise OSError(f"the webhook did not answer ({type(error).__name__})") from None


def call(command: str, facts: Facts, folder: str, seconds: float) -> None:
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
            words = known_secrets().scrub(said.read(1 << 16).decode(errors="replace"))
            raise OSError(f"the command exited with code {process.returncode}: {words.strip()[-300:]}")
