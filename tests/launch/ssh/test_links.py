"""Links that are cut or lacking, and a sign-in that asks for something."""

import itertools
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import cluster_ssh, wait_until

pytestmark = pytest.mark.slow

# In ssh's place. It ends the real one when the talk has changed direction $TURNS times, or after $BYTES.
CUTTER = """#!{python} -IS
import os, select, subprocess, sys
turns, left = (int(os.environ.get(name, 1 << 60)) for name in ("TURNS", "BYTES"))
if "-G" in sys.argv or min(turns, left) == 1 << 60:
    os.execv("/usr/bin/ssh", sys.argv)
ssh = subprocess.Popen(["/usr/bin/ssh", *sys.argv[1:]], stdin=-1, stdout=-1, bufsize=0)
ends, last = {{0: ssh.stdin.fileno(), ssh.stdout.fileno(): 1}}, None
os.set_blocking(1, True)
while True:
    source = select.select(list(ends), [], [])[0][0]
    if not (content := os.read(source, 4096)):
        sys.exit(0)
    turns, left, last = turns - (source != last), left - len(content), source
    if min(turns, left) < 0:
        ssh.kill()
        sys.exit(255)
    os.write(ends[source], content)
"""
# Writes its port to a file, and then the first line of each notice.
HOOK = """
    import http.server, json, sys
    file = open(sys.argv[1], "w", buffering=1)
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            print(body["text"].splitlines()[0], file=file)
            self.send_response(204)
            self.end_headers()
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, file=file)
    server.serve_forever()
"""


@pytest.fixture
def cuttable(laptop):
    path = laptop.folder / "bin/ssh"
    path.write_text(CUTTER.format(python=sys.executable))
    path.chmod(0o755)
    return laptop


# The turns before the submission itself are the same for every backend.
@pytest.mark.parametrize(("target", "first"), [("box", 1), ("big", 9)])
def test_a_submission_that_is_cut_at_any_turn_and_typed_again_runs_once(cuttable, target, first):
    laptop, started = cuttable, cuttable.there("started", "")
    laptop("run", "--on", "box", "--", "true")
    repeats = 0
    for turn in itertools.count(first):
        laptop.write("mark.sh", f"echo {turn} >> {started}")
        words = ["run", "--on", target, "--detach", "--", "sh", "mark.sh"]
        if (cut := laptop(*words, env={"TURNS": str(turn)}, code=None)).returncode == 0:
            break
        assert f"cannot reach {target}" in cut.stderr
        repeats += "is not repeated" in laptop(*words).stderr
    laptop("wait")
    assert turn > 10 and repeats >= 2
    assert sorted(map(int, started.read_text().split())) == list(range(first, turn + 1))
    assert laptop.statuses() == ["done"] * (turn - first + 2)


def test_runs_that_were_queued_as_the_link_was_cut_are_found_and_never_resumed_beside_themselves(cuttable):
    laptop, gate = cuttable, cuttable.there("other", "").with_name("gate")
    laptop("run", "--on", "box", "--", "true")
    line = f'test "$(hostname)" = login && until test -e {gate}; do sleep 0.1; done'
    laptop("run", "--", "sh", "-c", line, code=1)
    for turn in itertools.count(14):  # up to the one after which the other machine has it
        cut = laptop("resume", 2, "--on", "box", "--detach", env={"TURNS": str(turn)}, code=1)
        if "may have queued" in cut.stderr and list(laptop.far_home().glob("2/attempt-2")):
            break
    assert not (laptop.home / "2/attempt-2").exists()
    assert "cannot reach box" in laptop("resume", 2, env={"TURNS": "0"}, code=1).stderr
    assert "on box" in laptop.refuses("resume", 2, "--on", "local")
    gate.touch()
    laptop("wait", 2)


def test_a_pull_that_is_cut_leaves_no_half_file_and_goes_on(cuttable):
    laptop = cuttable
    laptop(
        "run", "--on", "box", "--", "sh", "-c", "for n in 1 2 3; do head -c 400K /dev/urandom > $n.bin; done"
    )
    far = {path.name: path.read_bytes() for path in laptop.far_home().glob("1/tree/**/*.bin")}
    cuts = [{"TURNS": str(turn)} for turn in range(1, 8)] + [{"BYTES": "300000"}] * 2
    for cut in cuts:
        laptop("pull", 1, env=cut, code=1)
        assert not list(laptop.home.glob("1/tree/**/*.bin"))
    laptop("pull", 1, env={"BYTES": "900000"})  # less than all three, so the earlier tries counted
    assert {
        Path(one["location"]).name: Path(one["location"]).read_bytes() for one in laptop.json("files", 1)
    } == far


def test_a_run_that_is_all_pulled_is_packed_read_and_resumed_without_the_link(cuttable):
    laptop, offline = cuttable, {"TURNS": "0"}
    laptop(
        "run", "--on", "box", "resume=true", "--", "sh", "-c", "hostname >> hosts; cat hosts; false", code=1
    )
    laptop("pull", 1)
    next(laptop.home.glob("1/tree/**/hosts")).unlink()
    assert "cannot reach box" in laptop("pack", 1, env=offline, code=1).stderr
    laptop("pull", 1)
    laptop("pack", 1, env=offline)
    assert laptop("run", "--", "cat", "run:1/hosts", env=offline).stdout == "login\n"
    assert "login\nlaptop\n" in laptop("resume", 1, "--on", "local", env=offline, code=1).stdout


def test_after_an_upgrade_a_look_in_passing_sends_runyard_but_builds_nothing(laptop):
    laptop.target(sync_interval=0.01, folder=str(laptop.there("own/x", "").parent))
    laptop("run", "--on", "box", "--", "true")
    (record,) = laptop.home.glob("remotes/*/remote.json")
    folder = laptop.far_home().parents[1]
    record.write_text(record.read_text().replace(json.dumps(sys.executable), "null"))  # as if it built them
    for link in filter(Path.is_symlink, folder.glob("versions/*")):
        link.unlink()
    (record.parent / "open/1").touch()
    assert "To install them: runyard pull" in laptop("ls").stderr
    assert any(map(Path.is_symlink, folder.glob("versions/*"))) and not (folder / "envs").exists()


def test_a_webhook_that_only_the_laptop_reaches_is_posted_to_from_there_once(laptop):
    posts = laptop.folder / "posts"
    laptop.write("hook.py", HOOK)
    server = laptop.cluster.spawn("laptop", [sys.executable, laptop.project / "hook.py", posts])
    address = f"http://127.0.0.1:{wait_until(lambda: posts.exists() and posts.read_text().strip())}/k3y"
    laptop("run", "--on", "big", f"notify=[sleep 1, {address}]", "--sweep", "x=1,2", "--", "echo", "{x}")
    assert posts.read_text().splitlines()[1:] == ["Sweep s1 (echo): 2 done"]
    laptop.write("job.yaml", f"command: exit 1\nnotify: {address}\n")
    laptop("run", "job.yaml", "--on", "box", "--detach")
    laptop("wait", 3, code=1)
    laptop("pull", "1-3")
    server.kill()
    server.wait()
    assert posts.read_text().splitlines()[2:] == ["Run 3 (job): failed"]
    assert subprocess.run(["grep", "-rq", "/k3y", laptop.far_home().parent]).returncode == 1


def test_a_passphrase_is_asked_for_once_at_a_terminal_and_never_in_passing(laptop):
    laptop.target(ssh="guarded")
    gate = laptop.there("other", "").with_name("gate")
    waiting = [
        "run",
        "--on",
        "box",
        "--",
        "sh",
        "-c",
        f"echo begun; until test -e {gate}; do sleep 0.1; done",
    ]
    assert "Permission denied" in laptop(*waiting, code=1, start_new_session=True).stderr

    def at_a_terminal(*words):
        """Answers each question, and presses Ctrl-C once the job has begun. Returns what was shown."""
        keyboard, terminal = pty.openpty()
        process = subprocess.Popen(
            laptop.command(*words),
            env=laptop.env,
            cwd=laptop.project,
            preexec_fn=lambda: os.login_tty(terminal),
        )
        os.set_blocking(keyboard, False)
        shown = b""

        def has_ended():
            nonlocal shown
            is_over = process.poll() is not None
            try:
                shown += (part := os.read(keyboard, 1 << 16))
            except BlockingIOError:
                return is_over
            if b"passphrase for" in part:
                os.write(keyboard, f"{cluster_ssh.PASSPHRASE}\n".encode())
            if b"begun\r\n" in part:
                os.write(keyboard, b"\x03")
            return False

        wait_until(has_ended)
        for end in (keyboard, terminal):
            os.close(end)
        return process.returncode, shown.decode()

    code, shown = at_a_terminal(*waiting)
    assert code == 128 + signal.SIGINT and shown.count("passphrase for") == 1
    code, shown = at_a_terminal("run", "--on", "box", "--detach", "--", "true")
    assert code == 0 and "passphrase" not in shown

    laptop.cluster.kill("laptop")  # as when it is switched off
    wait_until(lambda: "as of" in (shown := at_a_terminal("ls", "1")[1]) or "passphrase" in shown)
    assert "To sign in: runyard pull" in laptop.json("ls", 1)[0]["reason"]
    gate.touch()
    assert at_a_terminal("pull")[1].count("passphrase for") == 1
    laptop("wait", 1, 2)
