"""Commands and sweeps on a real Slurm. Where Slurm has to misbehave, a wrapper on the PATH makes it."""

import json
import os
import signal

import pytest
from launch.slurm.on_slurm import attempts, job_of, slurm, target, wait_for_an_empty_queue, wrap

from support import is_alive, wait_until
from support.gated import Board

pytestmark = pytest.mark.slow

# Notes its start and end, and what it was given.
NOTING = """
    import json, os, sys, time
    def note(event):
        with open(os.environ["NOTES"], "a") as file:
            seen = {"job": os.environ["SLURM_JOB_ID"], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
            file.write(json.dumps({"event": event, "value": sys.argv[1], **seen}) + "\\n")
    note("start")
    time.sleep(0.2)
    print("loss=" + sys.argv[1])
    note("end")
"""


def noting(runyard):
    runyard.write("noting.py", NOTING)
    path = runyard.home.parent / "notes"
    runyard.env["NOTES"] = str(path)
    return lambda event=None: [
        note
        for note in map(json.loads, path.read_text().splitlines() if path.exists() else [])
        if event in (None, note["event"])
    ]


def most_at_once(notes):
    running = most = 0
    for note in notes:
        running += 1 if note["event"] == "start" else -1
        most = max(most, running)
    return most


def test_odd_names_a_targets_settings_and_secrets_reach_the_job_and_no_record(on_slurm):
    project = on_slurm.project / 'a "new" dir'
    project.mkdir()
    on_slurm.home = project / "it's 100%j #1"
    on_slurm.env |= {"RUNYARD_HOME": str(on_slurm.home), "SBATCH_PARTITION": "closed"}
    ambient, given = "made-up-ambient-4f9a81c2", "made-up-argument-77d03be5"
    setup = ["export GREETING='from set-up'"]
    target(on_slurm, partition="graceful", constraint="test", gpu_type="fake", setup=setup, sbatch="--nice=3")
    (project / "report.py").write_text(
        "import json, os, socket, sys\n"
        "seen = [sys.argv[1:], socket.gethostname(), dict(os.environ)]\n"
        f"json.dump(seen, open({str(on_slurm.project.parent / 'seen.json')!r}, 'w'))\n"
        "print('said', sys.argv[1])"
    )
    words = ["--on", "slurm", "resources.gpus=1", "resources.cpus=2", "resources.memory=300M"]
    words += ["--", "python", "report.py", "it's $HOME; (x)", "--hub_token", given]
    options = {"cwd": project, "env": {"HF_TOKEN": ambient}}

    planned = on_slurm("plan", *words, **options).stdout
    assert not on_slurm.home.exists()
    result = on_slurm("run", *words, **options)

    assert planned.endswith("\n\n" + (on_slurm.home / "tickets/1/script.sh").read_text())
    assert result.stdout == (on_slurm.home / "1/attempt-1/log.txt").read_text() == "said it's $HOME; (x)\n"
    arguments, host, env = json.loads((on_slurm.project.parent / "seen.json").read_text())
    assert arguments == ["it's $HOME; (x)", "--hub_token", given]
    assert host in ("node1", "node2")
    wanted = {"HF_TOKEN": ambient, "GREETING": "from set-up", "SLURM_JOB_PARTITION": "graceful"}
    wanted |= {"CUDA_VISIBLE_DEVICES": "0", "OMP_NUM_THREADS": "2", "SLURM_MEM_PER_NODE": "300"}
    assert {name: env.get(name) for name in wanted} == wanted
    described = slurm(on_slurm, "scontrol", "show", "job", job_of(on_slurm))
    assert "Nice=3" in described and "Features=test" in described and "gpu:fake:1" in described
    assert (on_slurm.home / "tickets/1/output-0.txt").exists()
    stored = [path.read_text(errors="replace") for path in on_slurm.home.rglob("*") if path.is_file()]
    for text in (*stored, planned, described, result.stderr):
        assert ambient not in text and given not in text
    assert f"{job_of(on_slurm)}, from" in on_slurm("show", 1).stdout

    backslash = {"RUNYARD_HOME": str(project / "a\\b")}
    assert "backslash" in on_slurm.refuses("run", "--on", "slurm", "--", "true", env=backslash)
    assert not (project / "a\\b").exists()


def test_a_sweep_is_split_at_the_array_limit_and_keeps_to_its_parallel(on_slurm):
    notes, submitted = noting(on_slurm), wrap(on_slurm, "sbatch")
    values = ",".join(map(str, range(25)))
    sweep = ["--sweep", f"x={values}", "sweep.parallel=3", "--", "python", "noting.py", "{x}"]
    on_slurm("run", "--on", "slurm", "--detach", *sweep)
    assert [one.name() for one in on_slurm.cluster.processes("login") if "runyard" in one.cmdline()] == []
    on_slurm("wait", "s1")
    assert sorted(int(note["value"]) for note in notes("start")) == list(range(25))
    assert 2 <= most_at_once(notes()) <= 3
    assert len(submitted()) == 3


def test_a_refused_array_is_not_submitted_and_the_rest_show_why_they_wait(on_slurm):
    target(on_slurm, partition="closed", poll_interval=3600)
    wrap(on_slurm, "sbatch", '[ "$calls" = 2 ] && set -- --partition=absent "$@"; "$real" "$@"')
    cancelled = wrap(on_slurm, "scancel")
    sweep = ["--sweep", f"x={','.join(map(str, range(25)))}", "--", "echo", "{x}"]
    said = on_slurm("run", "--on", "slurm", "--detach", *sweep, code=1).stderr
    assert "Invalid partition name specified" in said and "10 runs not submitted: 11, 12," in said
    wait_until(lambda: set(slurm(on_slurm, "squeue", "-h", "-o%r").split()) == {"PartitionDown"})

    polls = wrap(on_slurm, "squeue")
    assert "pending (PartitionDown)" in on_slurm("show", 25).stdout
    listed = on_slurm.json("ls")
    assert [run["status"] for run in listed] == ["queued"] * 10 + ["failed"] * 10 + ["queued"] * 5
    assert all(run["reason"].startswith("not submitted: sbatch: error: ") for run in listed[10:20])
    assert "still queued" in on_slurm.refuses("resume", 1)
    on_slurm("wait", "s1", "--timeout", 0.5, code=124)
    assert len(polls()) == 1

    on_slurm("cancel", 3)
    assert len(slurm(on_slurm, "squeue", "-h", "--array").splitlines()) == 14
    slurm(on_slurm, "scancel", f"{job_of(on_slurm, 3)}_[0-4]")
    os.utime(on_slurm.home / f"tickets/polled-{os.getuid()}", (0, 0))
    assert on_slurm.statuses("21-25") == ["cancelled"] * 5
    on_slurm("cancel", "s1")
    assert slurm(on_slurm, "squeue", "-h") == ""
    assert len(cancelled()) == 2
    assert set(on_slurm.statuses()) == {"cancelled", "failed"}


def test_an_sbatch_that_submits_and_then_fails_runs_nothing_twice(on_slurm):
    notes = noting(on_slurm)
    failing = '"$real" --hold "$@" > /dev/null; echo "sbatch: error: Socket timed out" >&2; exit 1'
    wrap(on_slurm, "sbatch", failing)
    found = on_slurm("run", "--on", "slurm", "--detach", "--", "python", "noting.py", 1)
    assert "Socket timed out. Slurm accepted the job nevertheless" in found.stderr

    wrap(on_slurm, "squeue", "exit 1")
    hidden = on_slurm("run", "--on", "slurm", "--", "python", "noting.py", 2, code=1)
    assert "not submitted: sbatch: error: Socket timed out" in hidden.stderr
    assert on_slurm.statuses() == ["queued", "failed"]

    wrap(on_slurm, "squeue")
    wrap(on_slurm, "sbatch", '"$real" --hold "$@"')
    on_slurm("resume", 2, "--detach")  # on Slurm, as before
    ghost, resumed = slurm(on_slurm, "squeue", "-h", "-o%i", "--sort=i").split()[1:]
    slurm(on_slurm, "scontrol", "release", ghost)
    wait_until(lambda: ghost not in slurm(on_slurm, "squeue", "-h", "-o%i").split(), interval=0.2)
    assert notes() == []
    slurm(on_slurm, "scontrol", "release", f"{job_of(on_slurm)},{resumed}")
    on_slurm("wait", 1, 2)
    assert sorted(note["value"] for note in notes("start")) == ["1", "2"]


def test_needs_become_dependencies_and_a_failed_set_up_is_reported(on_slurm):
    board = Board(on_slurm)
    gated = " ".join(board.command("first"))
    jobs = [
        {"name": "first", "command": f'{gated} && echo made > "$RUNYARD_OUTPUT/file"'},
        {"name": "second", "command": 'cat "$RUNYARD_NEED_FIRST/file"', "needs": "first"},
        {"name": "broken", "command": "exit 3", "needs": "second"},
        {"name": "orphan", "command": "true", "needs": "broken"},
    ]
    on_slurm.write("jobs.yaml", json.dumps({"jobs": jobs}))
    on_slurm("run", "jobs.yaml", "--on", "slurm", "--detach")
    assert f"afterok:{job_of(on_slurm)}" in slurm(on_slurm, "squeue", "-h", "-j", job_of(on_slurm, 2), "-o%E")
    board.release()
    on_slurm("wait", "1-4", code=1)
    assert on_slurm("logs", 2).stdout == "made\n"
    assert [(run["status"], run["reason"]) for run in on_slurm.json("ls")[2:]] == [
        ("failed", "exit code 3"),
        ("failed", "it needs broken, and run 3 is failed"),
    ]

    target(on_slurm, setup=["module-that-is-absent load cuda"])
    said = on_slurm("fork", 1, code=1).stderr
    assert "did not start it" in said and "module-that-is-absent: command not found" in said
    on_slurm("resume", 5, "--on", "local")


def test_trials_share_jobs_and_gpus_and_a_bayesian_sweep_needs_no_controller(on_slurm):
    notes = noting(on_slurm)
    target(on_slurm, runs_per_job=4, runs_at_once=2)
    sweep = {"method": "bayes", "parameters": {"x": {"low": 0.0, "high": 1.0}}, "metric": "loss"}
    job = {"command": "python noting.py {x}", "sweep": {**sweep, "max_trials": 6, "parallel": 2}}
    on_slurm.write("job.yaml", json.dumps({**job, "resources": {"gpus": 1}}))
    on_slurm("run", "job.yaml", "--on", "slurm", "--detach")
    wait_for_an_empty_queue(on_slurm)
    runs = on_slurm.json("ls")
    assert [run["status"] for run in runs] == ["done"] * 6
    assert len({run["config"]["x"] for run in runs}) == 6
    assert all(run["metrics"]["loss"] == run["config"]["x"] for run in runs)
    assert len({note["job"] for note in notes()}) == 2
    assert {note["gpus"] for note in notes()} == {"0", "1"}
    assert most_at_once(notes()) <= 2


def test_a_cancel_from_either_side_leaves_no_process_and_causes_no_requeue(on_slurm):
    board, asked = Board(on_slurm), wrap(on_slurm, "scontrol")
    for name in ("ours", "slurms"):
        line = f"trap 'exit 0' TERM; setsid {' '.join(board.command(name))} & wait"
        on_slurm.write(f"{name}.yaml", json.dumps({"command": line, "resume": True}))
    on_slurm("run", "ours.yaml", "--on", "slurm", "--detach")
    watching = on_slurm.start("run", "slurms.yaml", "--on", "slurm")
    starts = board.wait_for_starts(2)
    while "(slurms) in" not in watching.stdout.readline():
        assert watching.poll() is None
    watching.send_signal(signal.SIGINT)
    assert "The work continues on the cluster" in watching.communicate()[0] and watching.returncode == 130
    assert on_slurm.statuses() == ["running", "running"]

    on_slurm("cancel", 1)
    slurm(on_slurm, "scancel", job_of(on_slurm, 2))
    on_slurm("wait", 2, code=1)
    wait_for_an_empty_queue(on_slurm)
    assert not any(is_alive(start[key]) for start in starts for key in ("pid", "supervisor"))
    assert attempts(on_slurm, 1) == [("cancelled", "")]
    assert attempts(on_slurm, 2) == [("cancelled", f"Slurm job {job_of(on_slurm, 2)} was cancelled")]
    assert not [call for call in asked() if call.startswith("requeue")]


def test_at_its_time_limit_a_command_goes_on_only_if_it_can_and_gets_somewhere(on_slurm):
    counting = 'echo >> "$RUNYARD_OUTPUT/count"; [ "$(wc -l < "$RUNYARD_OUTPUT/count")" = 4 ] || sleep 1000'
    jobs = [
        {"name": "advancing", "command": counting, "resume": True, "resources": {"time": "1h"}},
        {"name": "stuck", "command": "sleep 1000", "resume": True},
        {"name": "one-shot", "command": "sleep 1000"},
    ]
    on_slurm.write("jobs.yaml", json.dumps({"jobs": jobs, "resources": {"time": 2}}))
    on_slurm("run", "jobs.yaml", "--on", "slurm", "--detach")
    count = on_slurm.home / "1/output/count"
    for starts in (1, 2, 3):
        wait_until(lambda starts=starts: count.exists() and count.stat().st_size == starts, interval=0.1)
        slurm(on_slurm, "scancel", "--batch", "--signal=USR1", job_of(on_slurm))
    on_slurm("wait", "1-3", code=1)
    again = ("interrupted", "it reached its time limit on Slurm")
    assert attempts(on_slurm, 1) == [again] * 3 + [("done", "")]
    assert attempts(on_slurm, 2) == [again] * 2 + [
        ("failed", f"{again[1]}; 3 attempts in a row made no progress")
    ]
    assert attempts(on_slurm, 3) == [("failed", "it reached its time limit of 2.0s")]


def test_a_controller_that_does_not_answer_loses_no_run(on_slurm):
    board = Board(on_slurm)
    on_slurm("run", "--on", "slurm", "--detach", "--", *board.command("running"))
    target(on_slurm, sbatch=["--hold"], poll_interval=30)
    on_slurm("run", "--on", "slurm", "--detach", "--", *board.command("held"))
    board.wait_for_starts(1)
    (controller,) = [one for one in on_slurm.cluster.processes("login") if one.name() == "slurmctld"]
    controller.suspend()
    try:
        (on_slurm.home / f"tickets/polled-{os.getuid()}").unlink(missing_ok=True)
        held = on_slurm.json("show", 2)
        assert held["status"] == "queued" and "when Slurm last answered" in held["reason"]
        board.release()
        wait_until((on_slurm.home / "1/attempt-1/outcome.json").exists)
    finally:
        controller.resume()
    slurm(on_slurm, "scancel", job_of(on_slurm, 2))
    os.utime(on_slurm.home / f"tickets/polled-{os.getuid()}", (0, 0))
    on_slurm("wait", 2, code=1)
    assert on_slurm.statuses() == ["done", "cancelled"]
