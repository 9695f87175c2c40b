"""The local backend. It loads the queue only to start runs, which keeps `plan` quick."""

from typing import TYPE_CHECKING

from runyard.launch.backend.interface import Backend, Handover, Listener
from runyard.launch.host.machine import this_machine
from runyard.launch.job.mounts import check_can_mount
from runyard.spec.job import Job

if TYPE_CHECKING:
    from runyard.plan.planner import Group


class LocalBackend(Backend):
    runs_in_foreground = True

    def check(self, job: Job) -> None:
        this_machine().check(job)
        if not (job.image and self.target.container):
            check_can_mount(job)

    def render(self, groups: list["Group"]) -> str:
        return ""

    def submit(self, handover: Handover) -> None:
        from runyard.launch.local.queue import detach

        detach(handover.launcher, handover.attempts, handover.watched, handover.secrets)

    def follow(self, handover: Handover, listener: Listener) -> int | None:
        from runyard.launch.local.queue import LocalQueue

        queue = LocalQueue(handover.launcher, handover.attempts, handover.watched, handover.secrets)
        return queue.run(listener)

    def threads_for(self, job: Job, trials: int, parallel: int | None) -> int | None:
        machine = this_machine()
        return machine.threads_for(job, min(trials, parallel or machine.cpus))
