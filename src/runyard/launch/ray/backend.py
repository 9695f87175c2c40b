"""Submits to a running Ray cluster: one Ray job, whose driver keeps the queue of the submission's runs."""

import functools
import importlib.metadata
import importlib.util
import os
import shlex
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.launch.backend import wait
from runyard.launch.backend.cancel import withdraw_unsubmitted
from runyard.launch.backend.interface import Backend, Handover, Listener
from runyard.launch.ray.api import NO_USAGE_REPORTS, RayApi, RayError, chosen_address
from runyard.launch.ray.open_cluster import REMEDY, refuse_secrets, secret_variables
from runyard.launch.ray.payload import (
    KEY_VARIABLE,
    Bundle,
    Payload,
    bundle_of,
    described,
    payload_path,
    python_command,
    seal,
    take,
)
from runyard.spec.job import Job
from runyard.spec.secrets import HANDOVER
from runyard.store.launchers import Launcher, beat

if TYPE_CHECKING:
    from runyard.plan.planner import Group

_START_SECONDS = 300
_STOP_SECONDS = 3600  # in place of the 3 that `ray job stop` allows; the supervisors keep their own limits
_POLL_SECONDS = 0.25
# These describe the submitter's machine or login, so each node keeps its own.
_NOT_SENT = (
    *("RAY_", "SSH_", "SLURM_", "XDG_RUNTIME_DIR", "DBUS_", "DISPLAY", "HOSTNAME", "TMPDIR", "KUBERNETES_"),
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)


class RayBackend(Backend):
    def check(self, job: Job) -> None:
        bundle, nodes = self._bundle(job), job.resources.nodes
        if self._is_open:
            refuse_secrets(job, self._api.url)
        for name, amount in bundle.items():
            if amount > 1 and amount % 1:
                raise UserError(
                    f"{job.name} asks for {amount:g} of {name}; above 1, Ray takes whole numbers."
                )
        fitting = [node for node in self._nodes if all(node.get(name, 0) >= bundle[name] for name in bundle)]
        if len(fitting) < nodes and not self.target.ray.autoscaling:
            kinds = Counter(described({name: node.get(name, 0) for name in bundle}) for node in self._nodes)
            present = "; ".join(f"{count(number, 'node')} with {kind}" for kind, number in kinds.items())
            raise UserError(
                f"{job.name} asks for {count(nodes, 'node')} with {described(bundle)}, and Ray at "
                f"{self._api.url} has {present or 'no node'}. Ask for less (resources.nodes, .cpus, .gpus, "
                ".memory), or if the cluster adds nodes on demand, give its target `autoscaling: true`."
            )

    def render(self, groups: list["Group"]) -> str:
        command = python_command(self.target, "runyard.launch.ray.driver", "HOME", "LAUNCHER")
        lines = [
            f"One Ray job at {self.target.ray.address or chosen_address()}:",
            f"  exec {shlex.join(command)}",
        ]
        lines.append("It reserves a placement group for each run, on separate nodes, all or none:")
        shapes = Counter(
            (job.resources.nodes, described(bundle_of(job, self.target, has_gpus=False)))
            for group in groups
            for job in group.jobs
        )
        for (nodes, bundle), runs in shapes.items():
            lines.append(f"  {count(runs, 'run')} of {count(nodes, 'node')} with {bundle}")
        return "\n".join(lines) + "\n"

    def submit(self, handover: Handover) -> None:
        launcher = handover.launcher
        if not handover.attempts:
            launcher.retire()
            return
        env = self._variables(handover) | NO_USAGE_REPORTS
        payload = Payload(
            target=self.target,
            attempts=[(attempt.run.id, attempt.number) for attempt in handover.attempts],
            watched=[run.id for run in handover.watched],
            env={os.fsencode(name): os.fsencode(value) for name, value in env.items()},
        )
        refusal = "the submission was interrupted"
        try:
            job = self._ray_job(handover, seal(launcher, payload))
            self._api.submit(job)
            refusal = self._await_driver(launcher, job["submission_id"])
        except RayError as error:
            refusal = str(error)
        finally:
            # Without its payload, a driver that starts after all does nothing.
            if is_refused := take(launcher):
                refusal = handover.secrets.scrub(refusal)
                for attempt in handover.attempts:
                    withdraw_unsubmitted(attempt, refusal)
                launcher.retire()
        notice(f"error: {refusal}" if is_refused else f"Ray job {_name_of(launcher)} at {self._api.url}")

    def follow(self, handover: Handover, listener: Listener) -> int | None:
        return wait.follow(handover.home, handover.runs, listener)

    def _variables(self, handover: Handover) -> dict[str, str]:
        env = {name: value for name, value in handover.cluster_env.items() if not name.startswith(_NOT_SENT)}
        withheld = secret_variables(env, handover.secrets) if self._is_open else set()
        if names := sorted(withheld - {HANDOVER}):
            notice(
                f"note: Ray at {self._api.url} asks for no token, so its jobs do not get your secret "
                f"variables: {', '.join(names)}. {REMEDY}"
            )
        return {name: value for name, value in env.items() if name not in withheld}

    def _ray_job(self, handover: Handover, key: str) -> dict[str, Any]:
        launcher, numbers = handover.launcher, [attempt.run.id for attempt in handover.attempts]
        command = python_command(self.target, "runyard.launch.ray.driver", str(launcher.home), launcher.token)
        patience = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}
        return {
            "submission_id": _name_of(launcher),
            "entrypoint": f"exec {shlex.join(command)}",
            "runtime_env": {"env_vars": {KEY_VARIABLE: key, **patience, **NO_USAGE_REPORTS}},
            "metadata": {"home": str(launcher.home), "runs": f"{min(numbers)}-{max(numbers)}"},
        }

    def _await_driver(self, launcher: Launcher, name: str) -> str:
        """Wait until the driver has taken its payload, or else say why it has not."""
        deadline = time.monotonic() + _START_SECONDS
        while payload_path(launcher).exists() and time.monotonic() < deadline:
            beat(launcher.path)
            time.sleep(_POLL_SECONDS)
            if (failure := self._api.failure_of(name)) is not None:
                said = " / ".join(line.strip() for line in failure.strip().splitlines()[-2:])
                return (
                    f"Ray job {name} ended before it took the runs. Every node needs the home, and a Python "
                    f"with runyard[ray] (a target's `python`), at the same paths. It said: {said[-600:]}"
                )
        return f"Ray did not start job {name} within {_START_SECONDS} s."

    @functools.cached_property
    def _api(self) -> RayApi:
        is_own_python = self.target.python is None and not self.target.setup
        installed = next((found.version for found in importlib.metadata.distributions(name="ray")), None)
        if is_own_python and installed is None:
            raise UserError("Ray is not installed: pip install 'runyard[ray]'")
        if importlib.util.find_spec("cryptography") is None:
            raise UserError("submitting to Ray needs the package cryptography: pip install cryptography")
        api = RayApi(self.target.ray.address)
        if (version := api.version()) != installed and is_own_python:
            raise UserError(
                f"the cluster runs Ray {version} and this Python has {installed}, which cannot join it. "
                f"Install ray=={version}, or name another `python` in the target."
            )
        return api

    @functools.cached_property
    def _nodes(self) -> list[Bundle]:
        return self._api.nodes()

    @property
    def _is_open(self) -> bool:
        _ = self._nodes  # Ray asks for a token only in answer to a request
        return not self._api.is_authenticated

    def _bundle(self, job: Job) -> Bundle:
        return bundle_of(job, self.target, has_gpus=any(node.get("GPU") for node in self._nodes))


def _name_of(launcher: Launcher) -> str:
    return f"runyard-{launcher.token}"
