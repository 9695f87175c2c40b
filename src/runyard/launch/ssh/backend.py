"""Stands for any backend that is behind ssh. By the time that it is asked, the other machine has the runs."""

from typing import TYPE_CHECKING

from runyard.launch.backend import wait
from runyard.launch.backend.interface import Backend, Handover, Listener
from runyard.launch.ssh import mirror
from runyard.spec.job import Job
from runyard.store.home import Home
from runyard.store.remote_homes import remote_homes

if TYPE_CHECKING:
    from runyard.plan.planner import Group


class SshBackend(Backend):
    def check(self, job: Job) -> None:
        """The other machine checks it."""

    def render(self, groups: list["Group"]) -> str:
        ssh = self.target.ssh
        lines = [
            f"Runs in {ssh.folder} behind `ssh {ssh.destination}`, on the {self.target.backend} backend."
        ]
        return "\n".join([*lines, *(f"  {near} is {far} there" for near, far in ssh.paths.items()), ""])

    def submit(self, handover: Handover) -> None:
        handover.launcher.retire()

    def follow(self, handover: Handover, listener: Listener) -> int | None:
        return wait.follow(handover.home, handover.runs, listener)

    def poll(self, home: Home) -> None:
        for remote in remote_homes(home.path):
            mirror.poll(remote)
