"""Whoever reaches a cluster that asks for no token can run code there, so it is sent no secret."""

import os
import re
from collections.abc import Mapping

import msgspec

from runyard.base.errors import UserError
from runyard.spec.job import Job
from runyard.spec.notify import is_webhook
from runyard.spec.secret_files import learn_from_text
from runyard.spec.secrets import HANDOVER, MARKER, Secrets

REMEDY = "Start Ray with RAY_AUTH_MODE=token."
_VARIABLE = re.compile(r"\$\{?(\w+)")


def secret_variables(env: Mapping[str, str], known: Secrets) -> set[str]:
    values = [value for _, value in known.distinctive()]
    return {
        name
        for name, value in env.items()
        if name in (HANDOVER, *known.values) or any(one in value for one in values) or _is_secret(name, value)
    }


def refuse_secrets(job: Job, url: str) -> None:
    """A webhook under `notify` is read from its file by the node that calls it."""
    given = MARKER.findall(msgspec.json.encode(job.but(notify=[])).decode())
    read = set(_VARIABLE.findall(msgspec.json.encode(job).decode())) - job.env.keys()
    read |= {mount.secret for mount in job.mounts.values() if mount.secret}
    read |= {"WANDB_API_KEY"} if "wandb" in job.track else set()
    named = {name: os.environ[name] for name in read if name in os.environ}
    if names := sorted({*given, *secret_variables(named, Secrets.from_environment())}):
        raise UserError(
            f"{job.name} needs the secret {' and '.join(names)}, but Ray at {url} asks for no token, so "
            f"whoever reaches it could read that. {REMEDY}"
        )


def _is_secret(name: str, value: str) -> bool:
    """As it would be in `.env`."""
    found = Secrets()
    learn_from_text(".env", f'{name}="{value}"', found)
    return bool(found.values) or (is_webhook(value) and "HOOK" in name.upper())
