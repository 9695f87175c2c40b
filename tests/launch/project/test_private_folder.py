"""Whatever a job writes through a relative path is its run's, by each means and for root and other users."""

import hashlib
import json
import os
import pwd
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import runyard as package
from runyard.launch.job.sandbox import has_landlock
from runyard.store.run import Run
from runyard.store.run_files import written_files

from support import Runyard, wait_until

pytestmark = pytest.mark.slow

MEANS = ["overlay", "links", "landlock", "copies"]
SYSTEM_PYTHON = "/usr/bin/python3"  # root's own may lie in a folder that no one else can enter


class AsNobody(Runyard):
    def __init__(self, folder):
        super().__init__(folder, folder / "cache")
        libraries = [Path(package.__file__).parents[1], Path(pytest.__file__).parents[1]]
        self.env |= {"PYTHONPATH": os.pathsep.join(map(str, libraries)), "HOME": str(folder)}
        self.env["XDG_CACHE_HOME"] = str(folder / "cache")  # for the compiled rules that find secrets
        self.env["PATH"] = "/usr/bin:/bin"

    @staticmethod
    def command(*arguments):
        return [SYSTEM_PYTHON, "-P", "-m", "runyard", *map(str, arguments)]

    def __call__(self, *arguments, group=None, **options):
        """The project's files get that `group`, which is not the user's first."""
        nobody = pwd.getpwnam("nobody")
        owner = f"{nobody.pw_uid}:{group or nobody.pw_gid}"
        subprocess.run(["chown", "-hR", owner, self.project.parent], check=True)
        ids = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [group] if group else []}
        return super().__call__(*arguments, **ids, **options)


@pytest.fixture
def as_nobody():
    same_python = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    if os.geteuid() or subprocess.run(["env", SYSTEM_PYTHON, "-c", same_python]).returncode:
        pytest.skip("needs root, and a system Python of this version")
    with tempfile.TemporaryDirectory() as folder:
        driver = AsNobody(Path(folder))
        yield driver
        driver.close()


def use(runyard, means):
    if means in ("overlay", "links") and subprocess.run(["env", "unshare", "-Urm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    if means == "landlock" and not has_landlock():
        pytest.skip("needs Landlock")
    runyard.env["RUNYARD_ISOLATION"] = means


def means_of(runyard, number=1):
    return json.loads((runyard.home / f"{number}/work.json").read_text())["isolation"]


def written(runyard, number, attempt=None):
    run = Run(runyard.home / str(number))
    files = written_files(run, attempt and run.attempts()[attempt - 1])
    assert all(file.size == file.location.stat().st_size for file in files)
    return {file.path: file.location.read_bytes() for file in files}


def originals(runyard):
    """All that is around the project, but for runyard's own folders."""
    top = runyard.project.parent
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        for path in top.rglob("*")
        if path.relative_to(top).parts[0] not in ("home", "cache", "queue")
    }


ACTOR = """
import json, os, subprocess, sys, time

trial = sys.argv[1].partition("=")[2]
meeting, steps = os.environ["MEETING"], json.load(open("steps.json"))[trial]
open(f"{meeting}/{trial}", "w").close()
while len(os.listdir(meeting)) < 2:
    time.sleep(0.02)
for number, (tool, action, path, other) in enumerate(steps):
    text = f"{trial}.{number};"
    lines = {"write": 'printf %s "$1" > "$2"', "append": 'printf %s "$1" >> "$2"'}
    lines |= {"rename": 'mv "$2" "$3"', "delete": 'rm "$2"'}
    try:
        if tool == "shell":
            subprocess.run(["sh", "-c", lines[action], "sh", text, path, other], check=True)
        elif tool == "torch":
            import torch

            torch.save(text, path)
            assert torch.load(path) == text
            print("saved", number, open(path, "rb").read().hex())
        elif action == "rename":
            os.replace(path, other)
        elif action == "delete":
            os.remove(path)
        else:
            with open(path, action[0]) as file:
                file.write(text)
    except subprocess.CalledProcessError:
        print("refused", number)
"""
SIZES = {
    "notes.txt": 10,
    "src/table.csv": 6 << 20,
    "small.pt": 100,
    "model.pt": 2 << 20,
    "out/config.json": 0,
    "out/deep/model.pkl": 40 << 20,
    "../results/model.pt": 3 << 20,
    "../beside.txt": 5,
    "scratch/far.bin": 2 << 20,
}
NEW = ["new.txt", "out/new.txt", "../results/new.txt", "../new.txt", "../../new.txt", "scratch/new.txt"]


def random_steps(rng, tools):
    present, steps = set(SIZES), []
    for _ in range(30):
        tool = rng.choice(tools)
        action = "write" if tool == "torch" else rng.choice(["write", "append", "rename", "delete"])
        path = rng.choice(sorted(present) if action in ("rename", "delete") else [*SIZES, *NEW])
        other = rng.choice([name for name in (*SIZES, *NEW) if name != path])
        present = present - {path} | {"rename": {other}, "delete": set()}.get(action, {path})
        steps.append((tool, action, path, other))
    return steps


def expected_writes(trial, steps, log, before):
    files, own = dict(before), set()
    said = {int(words[1]): words for line in log if (words := line.split())[0] in ("saved", "refused")}
    for number, (tool, action, path, other) in enumerate(steps):
        text = f"{trial}.{number};".encode()
        if tool == "torch":
            files[path] = bytes.fromhex(said[number][2])
        elif number in said:
            continue
        elif action == "rename":
            files[other] = files.pop(path)
        elif action == "delete":
            del files[path]
        else:
            files[path] = (files.get(path, b"") if action == "append" else b"") + text
        own.add(other if action == "rename" else path)
    return {path: files[path] for path in own & files.keys()}, files, "refused" in str(said)


@pytest.mark.parametrize("user", ["runyard", "as_nobody"])
@pytest.mark.parametrize("means", MEANS)
def test_two_jobs_at_once_keep_their_writes_and_change_no_original(request, means, user):
    runyard = request.getfixturevalue(user)
    use(runyard, means)
    rng = random.Random(f"{means} {user}")
    tools = ["python", "shell", "torch"][: 3 if user == "runyard" and means in MEANS[:2] else 2]
    steps = {trial: random_steps(rng, tools) for trial in "ab"}
    runyard.write(".gitignore", "*.pt\nout/")
    runyard.write("actor.py", ACTOR)
    runyard.write("steps.json", json.dumps(steps))
    runyard.write("../elsewhere/disk/far.bin", "")
    (runyard.project / "scratch").symlink_to(runyard.project.parent / "elsewhere/disk")
    before = {name: rng.randbytes(size) for name, size in SIZES.items()}
    for name, content in before.items():
        runyard.write(name, "").write_bytes(content)
    untouched = originals(runyard)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as meeting:
        os.chmod(meeting, 0o777)
        command = ["python3", "actor.py", "trial=a", "../results", "../beside.txt"]
        options = ["--sweep", "trial=a,b", "resources.cpus=0.5", f"env.MEETING={meeting}"]
        runyard("run", *options, "--", *command)
    assert originals(runyard) == untouched
    for number, trial in enumerate("ab", 1):
        assert means_of(runyard, number) == means
        log = (runyard.home / f"{number}/attempt-1/log.txt").read_text().splitlines()
        expected, seen, was_refused = expected_writes(trial, steps[trial], log, before)
        found = {
            path.replace("../elsewhere/disk", "scratch"): content
            for path, content in written(runyard, number).items()
        }
        assert digests(found) == digests({path: seen[path] for path in (*expected, *found)})
        assert not was_refused or means in ("links", "landlock")


def digests(files):
    return {path: (len(content), hashlib.sha256(content).hexdigest()) for path, content in files.items()}


@pytest.mark.parametrize("means", ["links", "landlock"])
def test_a_write_that_cannot_be_private_fails_and_why_names_the_file(runyard, means):
    use(runyard, means)
    runyard.write(".gitignore", "out/")
    runyard.write("out/model.pkl", "mine" * 500_000)
    untouched = originals(runyard)
    runyard("run", "--", "sh", "-c", "echo new > out/model.pkl", code=1)
    assert originals(runyard) == untouched
    why = runyard("why", "1").stdout
    assert "tried to change out/model.pkl" in why and "shared: [out]" in why


def test_a_machine_without_any_means_refuses_to_copy_much_data(runyard):
    use(runyard, "copies")
    with (runyard.project / "big.bin").open("wb") as file:
        file.truncate(300 << 20)
    if subprocess.run(["cp", "--reflink", "big.bin", "../clone"], cwd=runyard.project).returncode == 0:
        pytest.skip("this file system has reflinks")
    assert "`shared: [big.bin]`" in runyard("run", "--", "true", code=1).stdout
    runyard("run", "shared=big.bin", "--", "test", "-s", "big.bin")


@pytest.mark.parametrize("means", MEANS)
def test_shared_folders_and_absolute_paths_are_written_in_place(runyard, tmp_path, means):
    use(runyard, means)
    runyard.write("data/cache/old.txt", "old\n")
    (tmp_path / "everyones").mkdir()
    line = f"echo new >> data/cache/old.txt; touch fresh/a data/own {tmp_path}/everyones/b; mktemp"
    runyard.write("job.yaml", f"command: {line}\nshared: [data/cache, fresh/]")
    Path(runyard("run", "job.yaml").stdout.strip()).unlink(missing_ok=True)
    assert (runyard.project / "data/cache/old.txt").read_text() == "old\nnew\n"
    assert (runyard.project / "fresh/a").exists() and (tmp_path / "everyones/b").exists()
    assert list(written(runyard, 1)) == ["data/own"]


@pytest.mark.parametrize("means", MEANS)
def test_no_link_leads_a_write_back_to_an_original(runyard, means):
    use(runyard, means)
    runyard.write(".gitignore", "out/")
    model = runyard.write("out/1/model.pt", "mine" * 500_000)
    (runyard.project / "out/1/latest.pt").symlink_to(model)
    (runyard.project / "out/project").symlink_to(runyard.project)
    (runyard.project.parent / "alias").symlink_to(model.parent)
    runyard.write(
        "t.sh", "for f in out/1/latest.pt out/project/t.txt ../alias/model.pt; do echo > $f; done; :"
    )
    untouched = originals(runyard)
    runyard("run", "--", "sh", "-c", "head -c4 out/1/latest.pt; sh t.sh")
    assert runyard("logs", "1").stdout.startswith("mine")
    assert originals(runyard) == untouched


def test_an_ordinary_user_keeps_their_id_and_writes_in_folders_of_another_group(as_nobody):
    use(as_nobody, "overlay")
    as_nobody.write(".gitignore", "out/")
    as_nobody.write("out/deep/model.pt", "mine" * 500_000)
    line = "id -u; echo new > out/deep/new.pt; rm out/deep/model.pt"
    result = as_nobody("run", "--", "sh", "-c", line, group=100, env={"RUNYARD_HOME": None})
    assert result.stdout == f"{pwd.getpwnam('nobody').pw_uid}\n"
    as_nobody.home = as_nobody.project / "runs"
    assert means_of(as_nobody) == "overlay" and written(as_nobody, 1) == {"out/deep/new.pt": b"new\n"}
    assert not [path for path in as_nobody.home.rglob("*") if path.is_char_device() or path.name == "overlay"]


def test_data_on_another_file_system_inside_the_project_is_private_too(runyard):
    use(runyard, "overlay")
    if os.geteuid():
        pytest.skip("needs root")
    runyard.write(".gitignore", "data/")
    (runyard.project / "data").mkdir()
    run = " ".join(runyard.command("run", "--", "sh -c 'wc -c < data/a; echo new > data/a'"))
    script = f"mount -t tmpfs none data; head -c 2000000 /dev/zero > data/a; {run}; wc -c < data/a"
    result = subprocess.run(
        ["unshare", "-m", "sh", "-ec", script], cwd=runyard.project, env=runyard.env, capture_output=True
    )
    assert result.stdout.split() == [b"2000000"] * 2, result.stderr
    assert written(runyard, 1) == {"data/a": b"new\n"}


def test_the_ranks_of_a_node_see_each_others_files(runyard):
    line = "touch ready-$RANK; until test -e ready-$((1 - RANK)); do sleep 0.05; done"
    runyard("run", "resources.processes=2", "resources.cpus=1", "--", "sh", "-c", line, timeout=120)
    assert list(written(runyard, 1)) == ["ready-0", "ready-1"]


def test_a_queued_job_reads_a_small_ignored_file_as_submitted_and_sees_no_newer_code(runyard, tmp_path):
    runyard.write(".gitignore", "local.json\nprivate/")
    for name in ("local.json", "private/more.json"):
        runyard.write(name, "submitted\n")
    gate = tmp_path / "gate"
    line = f"until test -e {gate}; do sleep 0.05; done; cat local.json private/more.json"
    runyard("run", "-d", "--", "sh", "-c", f"{line}; ! ls | grep newer")
    for name in ("local.json", "private/more.json"):
        runyard.write(name, "edited\n")
    gate.touch()
    wait_until((runyard.home / "1/attempt-1/outcome.json").exists)
    assert runyard("logs", "1").stdout == "submitted\n" * 2
    runyard.write("newer.py", "")
    assert runyard("fork", "1").stdout == "submitted\n" * 2


@pytest.mark.parametrize("means", MEANS[:3])
def test_data_is_not_copied(runyard, means):
    use(runyard, means)
    runyard.write(".gitignore", "*.pt")
    with (runyard.project / "weights.pt").open("wb") as file:
        file.truncate(2 << 30)
    (runyard.project / "data").mkdir()
    for number in range(3000):
        (runyard.project / f"data/{number}.txt").write_text("x")
    line = 'cat data/2999.txt; find "$RUNYARD_HOME" -xdev -type f -size +1M; wc -c < weights.pt'
    assert runyard("run", "--", "sh", "-c", line).stdout == f"x{2 << 30}\n"
    assert len(list(runyard.home.rglob("*"))) < 100 and written(runyard, 1) == {}


def test_a_retry_and_a_resume_start_clean_and_keep_the_earlier_files_and_metrics(runyard):
    runyard.write(
        "t.sh",
        """
        n=${RUNYARD_ATTEMPT##*-}
        echo $n | tee best.pt "$RUNYARD_OUTPUT/best.pt" >> history.txt
        echo step=100 loss=$n
        test $n = 3
        """,
    )
    runyard("run", "retries=1", "--", "sh", "t.sh", code=1)
    runyard("resume", "1")
    for attempt in (1, 2, 3):
        names = ["$RUNYARD_OUTPUT/best.pt", "best.pt", "history.txt"]
        assert written(runyard, 1, attempt) == dict.fromkeys(names, b"%d\n" % attempt)
        assert runyard.json("metrics", "1", "--attempt", attempt) == [{"step": 100, "loss": attempt}]
    assert written(runyard, 1) == written(runyard, 1, 3)


@pytest.mark.parametrize("means", MEANS)
def test_a_command_that_continues_finds_its_folder_as_it_left_it(runyard, means):
    use(runyard, means)
    runyard.write(".gitignore", "*.pt")
    runyard.write("old.pt", "mine" * 500_000)
    for name in ("notes.txt", "gone.txt"):
        runyard.write(name, "mine\n")
    runyard.write("t.sh", 'test "$RUNYARD_RESUMING" || { rm old.pt gone.txt; echo 1 >> notes.txt; exit 1; }')
    runyard("run", "resume=true", "--", "sh", "-c", "sh t.sh && ls && cat notes.txt", code=1)
    assert runyard("resume", "1").stdout == "notes.txt\nt.sh\nmine\n1\n"


@pytest.mark.parametrize("means", MEANS[:2])
def test_a_killed_attempt_leaves_nothing_on_loan_once_the_run_is_resumed(runyard, means):
    use(runyard, means)
    runyard.write(".gitignore", "out/")
    for name in ("out/a.pt", "out/b.pt"):
        runyard.write(name, "mine" * 500_000)
    line = 'test "$RUNYARD_RESUMING" || { mv out/a.pt c.pt; kill -9 $RUNYARD_SUPERVISOR; sleep 600; }'
    runyard("run", "resume=true", "--", "sh", "-c", line, code=1)
    runyard("resume", "1")
    assert written(runyard, 1) == {"c.pt": b"mine" * 500_000}
    odd = [path for path in runyard.home.rglob("*") if path.is_char_device() or path.is_symlink()]
    assert odd == [runyard.home / "1/work"] and not list(runyard.home.glob("1/*/overlay"))


@pytest.mark.parametrize("resume", ["true", "false"])
def test_an_edit_of_the_runs_copy_never_runs_as_the_recorded_code(runyard, resume):
    script = runyard.write("t.py", "raise ValueError('broken')")
    runyard("run", f"resume={resume}", "--", "python", "t.py", code=1)
    why = runyard("why", "1").stdout
    assert f"{script}:1" in why and "runyard resume 1 --code current" in why
    (runyard.home / "1/work/project/t.py").write_text("print('mended')")
    assert "broken" in runyard("resume", "1", code=1).stdout
    assert "print('mended')" in [path.read_text() for path in runyard.home.rglob("t.py")]
    shutil.copy(runyard.write("mended.py", "print('mended')"), script)
    assert runyard("resume", "1", "--code", "current").stdout.endswith("mended\n")


def test_an_ordinary_user_imports_a_pack_with_the_systems_python(as_nobody):
    as_nobody("run", "--", "sh", "-c", "echo w > w.pt")
    as_nobody("pack", 1, "-o", "run.tar")
    as_nobody("import", "run.tar")
    assert written(as_nobody, 2) == {"w.pt": b"w\n"}
    as_nobody.write("cut.tar", "not an archive")
    assert "is not a whole runyard pack" in as_nobody("import", "cut.tar", code=2).stderr
