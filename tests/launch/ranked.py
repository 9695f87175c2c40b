"""Distributed scripts that know nothing of runyard, and what their runs leave behind."""

import subprocess
import sys
import time

from runyard.spec.job import Job, Resources
from runyard.store import records
from runyard.store.home import Home
from runyard.store.run import Run

from support import wait_until

# Its arguments say what the last rank does at step 5, for each attempt in turn.
REDUCING = """
    import os, signal, sys, time
    import psutil, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    fault = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    is_last = dist.get_rank() == dist.get_world_size() - 1
    sockets = psutil.Process().net_connections()
    print("listens on", *sorted({one.laddr.ip for one in sockets if one.status == "LISTEN"}))
    for step in range(1, 9):
        print(f"step {step}")
        total = torch.ones(4)
        if step == 5:
            open(silence := os.environ.get("SILENCE", os.devnull), "w").close()
        if is_last and step == 5:
            if fault == "sleep":
                time.sleep(600)  # asleep
            if fault == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            if fault == "broadcast":
                dist.broadcast(total, 0)  # astray
            if fault == "raise":
                raise ValueError("a bad batch")
            if fault == "leave":
                os._exit(0)
        while fault == "forever" and step == 5:
            dist.all_reduce(torch.ones(4))
            time.sleep(0.05)
        for _ in range(12 if fault == "slow" and step == 5 else 0):  # silent for longer than the limit
            time.sleep(0.4 * is_last)
            dist.all_reduce(torch.ones(4))
        dist.all_reduce(total)  # reducing
    if silence != os.devnull:
        os.unlink(silence)
    print(f"sum {total[0].item()}")
    dist.destroy_process_group()  # or a thread of Gloo's may abort Python's teardown
"""


def chattering(command, folder):
    """Shell text that prints beside the command, except while the file $SILENCE exists.

    However long the command takes to start or to exit, its only silence is the one that it chooses.
    """
    silence = f'export SILENCE="{folder}/silence-$TORCHELASTIC_RESTART_COUNT-$RANK"'
    loop = 'while sleep 0.2 && kill -0 $$ 2>&-; do [ -e "$SILENCE" ] || echo; done'
    return f"{silence}; {loop} & exec {command}"


def stretched(seconds):
    """A limit, lengthened by as much as other work slows this machine now, up to three times."""
    began, worked = time.monotonic(), time.thread_time()
    while time.thread_time() - worked < 0.05:
        pass
    return round(seconds * min(3, (time.monotonic() - began) / 0.05))


def line_of(comment):
    return next(at for at, line in enumerate(REDUCING.splitlines()) if line.endswith(f"# {comment}"))


def attempts_of(runyard, number=1):
    return Run(runyard.home / str(number)).attempts()


def wait_for_output(attempt, rank, text):
    path = attempt.log_of(rank)
    wait_until(lambda: (path.exists() and text in path.read_text()) or attempt.outcome())
    assert attempt.outcome() is None, attempt.log_path.read_text()


class Nodes:
    """Starts a supervisor on each host for one job, as a backend does."""

    def __init__(
        self, runyard, command, on_host=lambda host, *words: words, hosts=("node1", "node2"), **keys
    ):
        self._runyard, self._on_host, self.hosts = runyard, on_host, hosts
        resources = Resources(nodes=len(hosts), **keys.pop("resources", {}))
        env = {"RUNYARD_NODE_TIMEOUT": "60", **keys.pop("env", {})}
        job = Job(
            name="job", directory=str(runyard.project), command=command, resources=resources, env=env, **keys
        )
        code = records.Code(root=str(runyard.project), snapshot=None)
        home = Home(runyard.home)
        home.create()
        (number,) = home.reserve_runs(1)
        record = records.RunRecord(id=number, created=0, job=job, code=code)
        request = records.Request(job=job, code=code, submitted=0, launcher="", threads=1)
        self.attempt = home.create_run(record, request)
        self.supervisors = {}

    def start(self, *nodes, allocation="a", env=None, before=()):
        for node in nodes or range(len(self.hosts)):
            words = [sys.executable, "-P", "-m", "runyard.launch.supervisor", self.attempt.folder]
            words += ["--node", str(node), "--hosts", ",".join(self.hosts), "--allocation", allocation]
            self.supervisors[node] = subprocess.Popen(
                self._on_host(self.hosts[node], *before, *words),
                env={**self._runyard.env, **(env or {})},
                stderr=subprocess.PIPE,
                text=True,
            )
        return self

    def wait(self):
        """Each supervisor's exit code."""
        self.errors = {
            node: process.communicate(timeout=300)[1] for node, process in self.supervisors.items()
        }
        assert "Traceback" not in "".join(self.errors.values()), self.errors
        return [process.returncode for _, process in sorted(self.supervisors.items())]
