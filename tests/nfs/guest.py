"""The first process of a user-mode Linux. It serves NFS, and runs each case as a user on two hosts."""

import ctypes
import json
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

from runyard.base.processes import ProcessId
from runyard.spec.job import Job
from runyard.store import checkpoints, launchers
from runyard.store.home import Home
from runyard.store.records import Outcome, Request, RunRecord, Start
from runyard.store.run import Attempt, Run, Superseded
from runyard.store.run_files import written_files
from runyard.store.status import state_of, summarize

from support import wait_until

SHARED = Path("/mnt/nfs")
USER = 65534
JOB = Job(name="job", directory="/", command=["true"])
BOOT = """
mount -t proc proc /proc; mount -t sysfs sys /sys; mkdir -p /dev/shm
for folder in /run /var/lib /mnt /dev/shm /var/tmp; do mount -t tmpfs tmpfs $folder; done
cd /mnt; mkdir -p export a b nfs kernel/lib/modules /var/lib/nfs/v4recovery /var/lib/nfs/rpc_pipefs
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
ln -s /usr/lib/uml/modules/* kernel/lib/modules/
for module in nfsd nfsv4 overlay; do modprobe -d /mnt/kernel $module; done
ip link set lo up; mount -t nfsd nfsd /proc/fs/nfsd
echo 10 > /proc/fs/nfsd/nfsv4gracetime
echo 0 > /proc/sys/fs/leases-enable  # both mounts are one client to the server, which would delegate to it
mount -t tmpfs tmpfs export
exportfs -o rw,fsid=0,no_subtree_check,insecure 127.0.0.1:/mnt/export; rpc.mountd -N 3 -N 2; rpc.nfsd -N 3 2
for host in a b; do mount -t nfs4 -o vers=4.2,nosharecache 127.0.0.1:/ $host; done
"""
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def begin(host, function, *arguments, skew=0):
    """Call it on that host, whose clock may be off. Returns a function that waits for its result."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            libc = ctypes.CDLL(None)
            assert libc.unshare(0x20000 | 0x4000000) == 0  # mounts and the host name
            assert libc.mount(f"/mnt/{host}".encode(), bytes(SHARED), None, 1 << 12, None) == 0
            socket.sethostname(host)
            os.setgid(USER)
            os.setuid(USER)
            os.chdir(SHARED / os.environ["CASE"] / "project")
            time.time = lambda true=time.time: true() + skew
            result = function(*arguments)
        except BaseException:
            result = AssertionError(f"on {host}: {traceback.format_exc()}")
        os.write(writing, pickle.dumps(result))
        os._exit(0)
    os.close(writing)

    def finish():
        with open(reading, "rb") as pipe:
            result = pickle.load(pipe)
        os.waitpid(pid, 0)
        if isinstance(result, AssertionError):
            raise result
        return result

    return finish


def on(host, function, *arguments, skew=0):
    return begin(host, function, *arguments, skew=skew)()


def runyard(*words, code=0):
    done = subprocess.run(
        [sys.executable, "-P", "-m", "runyard", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def first_run():
    return Run(Home.find().path / "1")


def status():
    return state_of(first_run()).status


def make_run():
    (home := Home.find()).create()
    (number,) = home.reserve_runs(1)
    request = Request(job=JOB, submitted=0, launcher="gone")
    return home.create_run(RunRecord(id=number, created=0, job=JOB), request).run.id


def start():
    """As a supervisor on a third host would."""
    return (
        first_run().latest().claim_start(Start(supervisor=ProcessId("c", os.getpid(), 0), time=time.time()))
    )


@case
def the_clients_cache_apart():
    assert not on("a", os.path.exists, "new")
    on("b", Path("new").touch)
    assert not on("a", os.path.exists, "new")


@case
def racing_hosts_never_share_a_number_or_a_claim():
    racers = [begin(host, lambda: [make_run() for _ in range(10)]) for host in "abab"]
    assert sorted(number for finish in racers for number in finish()) == list(range(1, 41))
    assert sum(finish() for finish in [begin(host, start) for host in "abab"]) == 1

    def take_over():
        return Attempt(first_run(), 1).claim_repeat(is_retry=False) is not None

    assert sum(finish() for finish in [begin(host, take_over) for host in "abab"]) == 1


@case
def a_new_run_its_end_and_its_next_attempt_show_at_once():
    on("a", Home.find().create)
    assert on("b", lambda: Home.find().numbered(1)) is None
    on("a", make_run)
    assert on("b", lambda: Home.find().run("1").id) == 1
    assert on("b", status) == "lost"
    on("a", start)
    assert on("b", status) == "running"
    on("a", lambda: first_run().latest().write_outcome(Outcome(status="failed", time=0)))
    assert on("b", lambda: summarize(first_run()).state.status) == "failed"
    on("a", lambda: bool(first_run().latest().claim_repeat(is_retry=True)) and start())
    assert on("b", lambda: summarize(first_run()).state.status) == "running"


@case
def a_heartbeat_is_judged_by_the_servers_clock():
    on("a", lambda: (make_run(), start(), launchers.beat(first_run().latest().heartbeat_path)))
    assert [on("b", status, skew=skew) for skew in (600, -600)] == ["running"] * 2
    for name in ("heartbeat", "start.json"):
        on("a", os.utime, f"../home/1/attempt-1/{name}", (time.time() - 200,) * 2)
    assert [on("b", status, skew=skew) for skew in (600, 0, -600)] == ["lost"] * 3


@case
def a_checkpoint_is_whole_elsewhere_and_a_superseded_attempt_saves_no_more():
    def save(step):
        try:
            with checkpoints.publishing(Attempt(first_run(), 1), step) as folder:
                (folder / "weights").write_bytes(bytes([step]) * 100_000)
        except Superseded:
            return False
        return True

    def newest():
        found = checkpoints.newest_whole(first_run())
        return found and (found.path / "weights").read_bytes()[-1]

    on("a", make_run)
    assert on("b", newest) is None
    for step in (1, 2):
        assert on("a", save, step) and on("b", newest) == step
    on("b", lambda: bool(first_run().latest().claim_repeat(is_retry=False)))
    assert not on("a", save, 3)
    assert on("b", newest) == 2


@case
def a_takeover_and_a_cancel_from_another_host_are_heeded_promptly():
    served = Path("/mnt/export", os.environ["CASE"], "home/1")

    def await_file(name):
        ending = (served / name).with_name("outcome.json")
        wait_until(lambda: (served / name).exists() or ending.exists(), interval=0.2)
        assert (served / name).exists()

    def promptly(name):
        wait_until((served / name).exists, timeout=20, interval=0.2)  # a client's cache lasts at least 30 s

    job = {"command": 'touch "$RUNYARD_ATTEMPT/began"; exec sleep 1000', "resume": True}
    on("a", Path("job.yaml").write_text, json.dumps(job))
    on("a", runyard, "run", "job.yaml", "--detach")
    await_file("attempt-1/began")
    assert on("b", status) == "running"
    on("b", runyard, "resume", "1", "--force", "--detach")
    promptly("attempt-1/outcome.json")
    await_file("attempt-2/began")
    cancelling = begin("a", runyard, "cancel", "1")
    await_file("attempt-2/cancel")
    promptly("attempt-2/outcome.json")
    cancelling()
    assert [on(host, status) for host in "ab"] == ["cancelled"] * 2


@case
def a_working_folder_keeps_originals_whole_and_goes_on_elsewhere():
    def prepare():
        Path("data").mkdir()
        Path("data/big.bin").write_bytes(b"x" * (12 << 20))
        Path(".gitignore").write_text("data/")
        Path("job.py").write_text(
            "import os\n"
            "with open('data/big.bin', 'ab') as file: file.write(b'y')\n"
            "print(os.path.getsize('data/big.bin') % 1024)\n"
            "raise SystemExit(0 if 'RUNYARD_RESUMING' in os.environ else 1)"
        )

    on("a", prepare)
    assert on("a", lambda: runyard("run", "resume=true", "--", sys.executable, "job.py", code=1))[0] == "1"
    assert "\n2\n" in "\n" + on("b", runyard, "resume", "1")
    assert on("a", lambda: Path("data/big.bin").read_bytes()[-1:]) == b"x"
    assert on("b", lambda: json.loads((first_run().path / "work.json").read_text())["isolation"]) == "links"


def queue_for_nodes(job):
    """With an sbatch that takes the job and never starts it."""
    Path("job.yaml").write_text(json.dumps(job))
    (programs := Path("../bin").resolve()).mkdir()
    for name in ("sbatch", "scontrol"):
        (programs / name).write_text("#!/bin/sh\necho 1\n")
        (programs / name).chmod(0o755)
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    runyard("run", "job.yaml", "resources.nodes=2", "--on", "slurm", "--detach")


def supervise_on_both(run=1):
    def supervise(node):
        words = [
            sys.executable,
            "-P",
            "-m",
            "runyard.launch.supervisor",
            f"{Home.find().path}/{run}/attempt-1",
        ]
        words += ["--node", str(node), "--hosts", "a,b", "--allocation", "first"]
        return subprocess.run(words, stdin=subprocess.DEVNULL).returncode

    return [finish() for finish in [begin(host, supervise, node) for node, host in enumerate("ab")]]


@case
def two_nodes_share_a_working_folder_and_retry_together():
    on("a", Path("job.sh").write_text, 'hostname >> "$RANK.txt"; [ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]')
    on("a", queue_for_nodes, {"command": "sh job.sh", "retries": 1, "resume": True})
    assert supervise_on_both() == [0, 0]
    reasons = on("b", lambda: [attempt.outcome().reason for attempt in first_run().attempts()])
    assert reasons == ["rank 1 on b: exit code 1", ""]
    written = on("a", lambda: {one.path: one.location.read_text() for one in written_files(first_run())})
    assert written["1.txt"] == "b\nb\n" and written["0.txt"].endswith("a\n")


def open_the_way_to(path):
    """Python may be under /root, which an ordinary user cannot pass. This changes only the guest's view."""
    for folder in reversed(Path(path).resolve().parents):
        if not folder.stat().st_mode & 0o001:
            layers = "$(mktemp -d -p /mnt)"
            options = f"lowerdir={folder},upperdir={layers},workdir={layers}"
            subprocess.run(
                f"mount -t overlay -o {options} overlay {folder} && chmod 755 {folder}", shell=True
            )


def main():
    os.environ |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "PYTHONDONTWRITEBYTECODE": "1"}
    os.environ |= {"TMPDIR": "/var/tmp", "HOME": "/var/tmp", "RUNYARD_QUEUE": "/var/tmp/queue"}
    subprocess.run(["sh", "-ec", BOOT], check=True)
    for path in (sys.executable, *sys.path):
        if os.path.exists(path):
            open_the_way_to(path)
    for name, function in CASES.items():
        (project := Path("/mnt/export", name, "project")).mkdir(parents=True)
        for folder in (project, project.parent):
            os.chown(folder, USER, USER)
        os.environ |= {"CASE": name, "RUNYARD_HOME": f"{SHARED}/{name}/home"}
        began, failure = time.monotonic(), ""
        try:
            function()
        except Exception:
            logs = project.parent.glob("home/*/attempt-*/*.txt")
            failure = "\n".join([traceback.format_exc(), *(path.read_text() for path in logs)])
        print("CASE", json.dumps([name, failure]), f"\n{time.monotonic() - began:.1f} s")
    print("FINISHED")


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
    Path("/proc/sysrq-trigger").write_text("o")
    time.sleep(60)
