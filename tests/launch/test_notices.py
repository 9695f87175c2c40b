"""`notify:`, with a webhook on this host."""

import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import is_alive, wait_until

pytestmark = pytest.mark.slow

KEY = "quiet-words-of-a-hook"


@pytest.fixture
def hook():
    """Its address, and what has been posted there."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.extend([body] * (self.path == f"/{KEY}"))
            self.send_response(204 if self.path == f"/{KEY}" else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{KEY}", posts
        server.shutdown()


def is_stored(runyard, text):
    return [path for path in runyard.home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_sweep_posts_once_and_again_when_resumed_and_the_address_is_in_no_record(runyard, hook):
    address, posts = hook
    runyard.write("runyard.yaml", f"notify: {address}\n")
    runyard.write("job.yaml", "{command: 'echo loss={x}; [ {x} != 2 ]', sweep: {parameters: {x: [1, 2, 3]}}}")
    said = runyard("run", "job.yaml", code=1)
    (post,) = posts
    assert (post["sweep"], post["status"]) == ("s1", "failed")
    assert post["text"].startswith("Sweep s1 (job): 2 done, 1 failed\nRun 2: ")
    assert [run["metrics"]["loss"] for run in post["runs"]] == [1, 2, 3]
    runyard("resume", "s1", code=1)
    assert len(posts) == 2
    runyard("pack", "s1", "-o", runyard.home / "s1.tar")
    assert not is_stored(runyard, KEY)
    assert KEY not in said.stderr + said.stdout + runyard("plan", "job.yaml").stdout


def test_a_run_tells_its_cause_after_its_last_retry_and_a_failed_notice_fails_nothing(runyard, hook):
    address, posts = hook
    told = runyard.home.parent / "told"
    notify = [f"{address}-wrong", "exit 3", f'(echo "$RUNYARD_NOTICE_STATUS"; cat) >> {told}', address]
    job = {"command": ["python", "-c", "import nowhere"], "retries": 1, "notify": notify}
    runyard.write("job.yaml", json.dumps(job))
    runyard("run", "job.yaml", code=1)
    cause = runyard.json("why", 1)["findings"][0]["cause"]
    assert told.read_text() == f"failed\nRun 1 (job): failed\n{cause}\n"
    assert [post["cause"] for post in posts] == [cause]
    problems = (runyard.home / "1/attempt-2/notices.txt").read_text()
    assert "answered 404" in problems and "exited with code 3" in problems

    runyard("run", f"notify=[{address}, exit 3]", "--", "echo", "loss=0.5")
    assert posts[1]["text"].startswith("Run 2 (echo): done\n") and posts[1]["metrics"]["loss"] == 0.5
    assert not is_stored(runyard, KEY)


def test_a_silent_job_that_goes_on_is_announced_and_so_is_its_cancel(runyard, hook):
    address, posts = hook
    env = {"HOOK": address, "RUNYARD_QUIET": "1s"}
    runyard("run", "--detach", "notify=$HOOK", "--", "sleep", "1000", env=env)
    wait_until(lambda: posts)
    runyard("cancel", 1, env=env)
    wait_until(lambda: len(posts) == 2)
    assert [post["status"] for post in posts] == ["hanging", "cancelled"]


def test_a_run_whose_supervisor_is_killed_is_announced_as_lost(runyard, hook):
    address, posts = hook
    following = runyard.start("run", f"notify={address}", "--", "sleep", "1000")
    wait_until((start := runyard.home / "1/attempt-1/start.json").exists)
    os.kill(json.loads(start.read_text())["supervisor"]["pid"], signal.SIGKILL)
    following.wait()
    assert [post["status"] for post in posts] == ["lost"]


def test_a_sweep_that_was_lost_with_its_queue_is_announced_by_the_next_look_and_not_from_a_copy(runyard):
    told, copy = runyard.home.parent / "told", runyard.home.parent / "copy"
    sweep = ["--sweep", "x=1000,1001", "sweep.parallel=1", "--", "sleep", "{x}"]
    queue = runyard.start("run", f"notify=head -1 >> {told}", *sweep)
    wait_until((start := runyard.home / "1/attempt-1/start.json").exists)
    queue.kill()
    queue.wait()
    assert runyard.statuses() == ["running", "lost"] and not told.exists()
    os.kill(supervisor := json.loads(start.read_text())["supervisor"]["pid"], signal.SIGKILL)
    wait_until(lambda: not is_alive(supervisor))
    subprocess.run(["cp", "-a", runyard.home, copy], check=True)
    assert "lost" in runyard("ls", env={"RUNYARD_HOME": str(copy)}).stdout and not told.exists()
    for _ in range(2):
        runyard("ls")
        assert told.read_text() == "Sweep s1 (sleep): 2 lost\n"


def test_on_slurm_a_sweep_is_announced_once_with_nobody_watching(on_slurm):
    told = on_slurm.home.parent / "told"
    notify = f"notify=echo $RUNYARD_NOTICE_SWEEP $RUNYARD_NOTICE_STATUS $SLURMD_NODENAME >> {told}"
    on_slurm("run", "--on", "slurm", "--detach", notify, "--sweep", "x=1,2,3", "--", "echo", "{x}")
    wait_until(told.exists, interval=0.1)
    on_slurm("wait", "s1")
    assert told.read_text() in ("s1 done node1\n", "s1 done node2\n")
