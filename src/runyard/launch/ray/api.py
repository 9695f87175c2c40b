"""Ray's REST API for jobs and nodes. Ray's client has no timeouts, and lets RAY_ADDRESS beat its argument."""

import http.client
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError

NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}

_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_DASHBOARD_PORT = ":8265"
_TIMEOUT_SECONDS = 60
_ASK_RAY = """
import sys
from ray.dashboard.utils import get_address_for_submission_client
print(get_address_for_submission_client(sys.argv[1]))
"""
_HOW_TO_CONNECT = (
    "runyard starts no cluster. Name a running one's dashboard, such as http://head:8265, in RAY_ADDRESS or "
    "in a target's `address`."
)
_WHERE_THE_TOKEN_IS = "Give the cluster's token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."


class RayError(UserError):
    pass


class RayApi:
    def __init__(self, address: str | None) -> None:
        self.url = _dashboard_of(address or chosen_address()).rstrip("/")
        self._token: str | None = None

    @property
    def is_authenticated(self) -> bool:
        """Whether the cluster has asked for a token."""
        return self._token is not None

    def version(self) -> str:
        return self._call("/api/version")["ray_version"]

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each node that is up."""
        alive = "filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        listed = self._call(f"/api/v0/nodes?limit=10000&{alive}")["data"]["result"]["result"]
        return [node["resources_total"] for node in listed]

    def submit(self, job: dict[str, Any]) -> None:
        self._call("/api/jobs/", job)

    def failure_of(self, submission_id: str) -> str | None:
        """What Ray says of a job that has ended; None while it has not."""
        job = self._call(f"/api/jobs/{submission_id}")
        return None if job["status"] in ("PENDING", "RUNNING") else job.get("message") or job["status"]

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + path, content, {"Content-Type": "application/json"})
            if self._token is not None:
                request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            # A cluster without authentication rejects a request that has a token, so it must ask first.
            if error.code == 401 and self._token is None:
                self._token = _read_token(self.url)
                return self._call(path, body)
            if error.code in (401, 403):
                raise RayError(f"Ray at {self.url} refused the token. {_WHERE_THE_TOKEN_IS}") from None
            said = (error.read().decode(errors="replace").strip().splitlines() or [error.reason])[-1]
            raise RayError(f"Ray at {self.url} answered {error.code}: {said[:500]}") from None
        except json.JSONDecodeError:
            raise RayError(f"{self.url} is not a Ray dashboard. {_HOW_TO_CONNECT}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise RayError(f"no Ray cluster answers at {self.url} ({reason}). {_HOW_TO_CONNECT}") from None


def chosen_address() -> str:
    return next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES)), "auto")


def _dashboard_of(address: str) -> str:
    """Ray's other forms (`auto`, HOST:6379, ray://) are resolved by Ray, apart, since that can block."""
    if address.startswith(("http://", "https://")):
        return address
    if address.endswith(_DASHBOARD_PORT) and "://" not in address:
        return f"http://{address}"
    if address == "local":  # to Ray, that means: start one
        raise RayError(f"the address `local` names no cluster. {_HOW_TO_CONNECT}")
    env = {name: value for name, value in os.environ.items() if name not in _ADDRESS_VARIABLES}
    try:
        asked = subprocess.run(
            [sys.executable, "-P", "-c", _ASK_RAY, address],
            env=env | NO_USAGE_REPORTS,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RayError(f"no Ray cluster answers at {address}. {_HOW_TO_CONNECT}") from None
    if asked.returncode:
        said = "".join(asked.stderr.strip().splitlines()[-1:])
        raise RayError(f"no Ray cluster was found at `{address}` ({said[:300]}). {_HOW_TO_CONNECT}")
    return asked.stdout.split()[-1]


def _read_token(url: str) -> str:
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    if not token and path.is_file():
        token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise RayError(f"Ray at {url} asks for a token, and there is no usable one. {_WHERE_THE_TOKEN_IS}")
    return token
