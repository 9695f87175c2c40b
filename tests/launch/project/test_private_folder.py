"""Whatever a job writes through a relative path is its run's, by each means and for root and other users."""

import contextlib
import hashlib
import json
import os
import pwd
import random
import re
import shutil
import sqlite3
import subprocess
import tempfile
import venv
from pathlib import Path

import pytest

from runyard.base.files import file_digest
from runyard.store.run import Run
from runyard.store.run_files import written_files

from support import Runyard, wait_until
from support.isolation import MEANS, use

pytestmark = pytest.mark.slow


@pytest.fixture
def runyard(tmp_path):
    """The folder above the project's parent is the test's too, and so is never crowded."""
    driver = Runyard(tmp_path / "own", tmp_path / "own/cache")
    yield driver
    driver.close()


def means_of(runyard, number=1):
    return json.loads((runyard.home / f"{number}/work.json").read_text())["isolation"]


def written(runyard, number, attempt=None):
    run = Run(runyard.home / str(number))
    files = written_files(run, attempt and run.attempts()[attempt - 1])
    assert all(file.size == file.location.stat().st_size for file in files)
    return {file.path: file.location.read_bytes() for file in files}


def originals(runyard):
    """All that is around the project, but for runyard's own folders."""
    top = runyard.project.parents[1]
    return {
        path: (file_digest(path), path.stat().st_mtime_ns, path.stat().st_mode) if path.is_file() else None
        for path in top.rglob("*")
        if not str(path.relative_to(top)).startswith(("own/home", "own/cache", "own/queue"))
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


@pytest.mark.parametrize("user", ["runyard", "as_nobody"])
def test_under_landlock_a_job_changes_modes_and_times_of_its_own_files_only(request, user):
    runyard = request.getfixturevalue(user)
    use(runyard, "landlock")
    runyard.write(".gitignore", "*.pt")
    for name in ("model.pt", ".git/deep/file"):
        runyard.write(name, "mine" * 500_000)
    refused = ["chmod 600 model.pt", "touch model.pt", "chmod -R go= .git/", "cd .git && touch -h deep/file"]
    allowed = ["touch own && chmod 700 own && touch -d @5 own", "touch -h model.pt", "cp -p own copy"]
    runyard.write("t.sh", "\n".join(f"({line}) 2>/dev/null; echo $?" for line in refused + allowed))
    untouched = originals(runyard)
    assert runyard("run", "--", "sh", "t.sh").stdout.split() == ["1"] * 4 + ["0"] * 3
    assert originals(runyard) == untouched
    copy = (runyard.home / "1/work/project/copy").stat()
    assert (copy.st_mode & 0o777, copy.st_mtime) == (0o700, 5)


def test_a_machine_without_any_means_refuses_to_copy_much_data(runyard):
    use(runyard, "copies")
    with (runyard.project / "big.bin").open("wb") as file:
        file.truncate(300 << 20)
    if subprocess.run(["cp", "--reflink", "big.bin", "../clone"], cwd=runyard.project).returncode == 0:
        pytest.skip("this file system has reflinks")
    assert "`shared: [big.bin]`" in runyard("run", "--", "true", code=1).stdout
    runyard("run", "shared=big.bin", "--", "test", "-s", "big.bin")


@pytest.mark.parametrize("means", MEANS)
def test_shared_folders_and_absolute_paths_are_written_in_place(runyard, means):
    use(runyard, means)
    runyard.write("data/cache/old.txt", "old\n")
    (everyones := runyard.project.parent / "everyones").mkdir()
    (in_code := runyard.project.parent / "in-code").mkdir()
    runyard.write("t.sh", f"touch {in_code}/c")
    line = f"echo new >> data/cache/old.txt; touch fresh/a data/own {everyones}/b; sh t.sh; mktemp"
    runyard.write("job.yaml", f"command: {line}\nshared: [data/cache, fresh/]")
    Path(runyard("run", "job.yaml").stdout.strip()).unlink(missing_ok=True)
    assert (runyard.project / "data/cache/old.txt").read_text() == "old\nnew\n"
    assert (runyard.project / "fresh/a").exists() and (everyones / "b").exists() and (in_code / "c").exists()
    assert list(written(runyard, 1)) == ["data/own"]


def crowd(folder):
    """More than is searched, unless the job is known to use it."""
    for number in range(350):
        (folder / f"crowd/{number}").mkdir(parents=True)


@pytest.mark.parametrize(
    ("means", "user"), [*((means, "as_nobody") for means in MEANS), ("overlay", "runyard")]
)
def test_no_link_leads_a_write_back_to_an_original(request, means, user):
    runyard = request.getfixturevalue(user)
    use(runyard, means)
    runyard.write(".gitignore", "out/")
    model = runyard.write("out/1/model.pt", "mine" * 500_000)
    far = runyard.write("../../disk/far.txt", "mine")
    for name in (".cache/CACHEDIR.TAG", os.fsdecode(b"out/caf\xe9.txt")):
        runyard.write(name, "")
    links = {
        "out/1/latest.pt": model,
        "out/project": runyard.project,
        "scratch": far.parent,
        "../alias": model.parent,
        "../used/crowd/349/link": far,
        "../used/crowd/0/inner": "../349/link",
        "../huge/crowd/349/link": far,
        "../../far/link": far,
        "../../link": far,
        ".cache/deep/link": far,
        ".git/link": far,
    }
    for name in ("used", "huge"):
        crowd(runyard.project.parent / name)
    for name, target in links.items():
        (runyard.project / name).parent.mkdir(parents=True, exist_ok=True)
        (runyard.project / name).symlink_to(target)
    through = ["out/project/t.txt", "../alias/model.pt", "scratch/new", ".git/../scratch/newer", *links]
    runyard.write("paths.txt", "\n".join(through))
    reads = (
        "out/1/latest.pt" if means == "copies" else "out/1/latest.pt ../used/crowd/0/inner .cache/deep/link"
    )
    runyard.write(
        "t.sh", f"head -qc4 {reads} || exit; for f in $(cat paths.txt); do echo > $f; done; : ../used"
    )
    untouched = originals(runyard)
    assert runyard("run", "--", "sh", "t.sh").stdout.startswith("mine" * len(reads.split()))
    assert originals(runyard) == untouched and means_of(runyard) == means


DETOURS = r"""
ln out/model.pt hard; echo >> hard
ln -L out/model.pt followed; echo >> followed
ln -L whole/model.pt inner; echo >> inner
truncate -s 1 out/model.pt whole/model.pt
python3 -c 'import mmap; file = open("out/array", "r+b"); mmap.mmap(file.fileno(), 0)[0] = 0'
python3 -c 'import ctypes, mmap; mmap.mmap(ctypes.CDLL(None).open(b"out/raw", 2), 0)[0] = 0'
python3 -c 'import sqlite3; sqlite3.connect("out/db").executescript("create table more (a); vacuum")'
ln -s "$(realpath whole)" a; echo > a/model.pt; echo > a/new
ln -sr out/raw b; echo > b
ln -s "$(readlink -f out/latest)" c; echo > c
echo > "$(realpath whole/../out/latest)"
echo > "$(realpath whole/../scratch)/far.txt"
echo > "$(dirname "$(realpath out/raw)")/latest"
echo > whole/../../huge/labels.txt
echo > scratch/../sibling/labels.txt
python3 -c 'import pathlib; (pathlib.Path("out/raw").resolve().parent / "latest").resolve().write_text("")'
python3 -c 'import os; open(os.path.abspath("out/latest"), "w")'
cp -a out d; echo > d/latest
cp -r out e; echo > e/latest
cp -a "$(realpath whole)/../out/." f; echo > f/latest
mkdir g; tar c out | tar xC g; echo > g/out/latest
staged=$(mktemp -d); cp -a out "$staged"; head -c4 "$staged/out/latest" > staged; rm -r "$staged"
mv out/moved h; echo >> h
mv out/deep i; echo >> i/model.pt; echo > i/new
mv whole j; echo >> j/model.pt; echo > j/new
true
"""


@pytest.mark.parametrize(
    ("means", "user"), [*((means, "as_nobody") for means in MEANS), *((one, "runyard") for one in MEANS[:3])]
)
def test_no_detour_by_a_hard_link_a_move_a_map_or_a_resolved_path_changes_an_original(request, means, user):
    runyard = request.getfixturevalue(user)
    use(runyard, means)
    runyard.write(".gitignore", "out/\nwhole/")
    for name in ("out/model.pt", "out/array", "out/raw", "out/moved", "out/deep/model.pt", "whole/model.pt"):
        runyard.write(name, "mine" * 300_000)
    with contextlib.closing(sqlite3.connect(runyard.project / "out/db")) as database:
        database.executescript("create table t as select zeroblob(2000000)")
    far = runyard.write("../../disk/data/far.txt", "mine")
    for folder in (runyard.project / "whole", far.parent):  # tools' folders are linked whole
        (folder / ("conda-meta" if means != "copies" else "plain")).mkdir()
    for name in ("../huge/labels.txt", "../../disk/sibling/labels.txt"):
        runyard.write(name, "mine")
    for name in ("huge", "other"):
        crowd(runyard.project.parent / name)
    crowd(runyard.project.parent / "huge/more")
    (runyard.project / "out/latest").symlink_to(far)
    (runyard.project / "scratch").symlink_to(far.parent)
    runyard.write("t.sh", DETOURS)
    untouched = originals(runyard)
    runyard("run", "--", "sh", "t.sh")
    assert originals(runyard) == untouched and means_of(runyard) == means
    assert (runyard.home / "1/work/project/staged").read_text() in ("mine", "\n")


def test_before_linux_5_10_no_path_leaves_a_linked_folder_for_the_originals_links(as_nobody):
    use(as_nobody, "links")
    as_nobody.write(".cache/CACHEDIR.TAG", "")
    (as_nobody.project / "latest").symlink_to(far := as_nobody.write("../../far.txt", "mine"))
    as_nobody.command = lambda *words: ["setarch", "--uname-2.6", *type(as_nobody).command(*words)]
    printed = as_nobody("run", "--", "sh", "-c", "cat .cache/../latest; ! echo > .cache/../latest").stdout
    assert printed.startswith("mine") and far.read_text() == "mine" and means_of(as_nobody) == "links"


@pytest.mark.parametrize("means", MEANS[:3])
def test_why_says_how_to_reach_a_link_in_a_folder_that_was_not_searched(runyard, means):
    use(runyard, means)
    runyard.write("../huge/v1/labels.txt", "cat")
    (runyard.project.parent / "huge/latest").symlink_to("v1")
    for number in range(2001):
        (runyard.project.parent / f"huge/{number}").mkdir()
    command = ["sh", "-c", "up=..; cat $up/huge/latest/labels.txt"]
    runyard("run", "--", *command, code=1)
    remedy = re.search(r"`(env.DATA=.*)`", runyard("why", "1").stdout)[1]
    assert runyard("run", remedy, "--", *command).stdout == "cat"


def test_without_any_means_a_virtual_environment_is_the_runs_own_and_has_the_originals_packages(runyard):
    use(runyard, "copies")
    venv.create(runyard.project / ".venv", symlinks=True)
    packages = next(runyard.project.glob(".venv/lib/*/site-packages")).relative_to(runyard.project)
    runyard.write(f"{packages}/installed.py", "print('found')")
    untouched = originals(runyard)
    line = f".venv/bin/python -Bc 'import installed'; echo > {packages}/installed.py; echo > .venv/pyvenv.cfg"
    assert runyard("run", "--", "sh", "-c", line).stdout == "found\n"
    assert originals(runyard) == untouched
    assert list(written(runyard, 1)) == [f"{packages}/installed.py", ".venv/pyvenv.cfg"]


def test_without_any_means_git_knows_the_commit_and_changes_only_the_runs_repository(runyard):
    use(runyard, "copies")
    runyard.write("t.txt", "text")
    commit = "git -c user.name=T -c user.email=t@example.org commit -q --allow-empty -m"
    start = f"git init -q && git add . && {commit} Start && git tag v1"
    subprocess.run(start, shell=True, cwd=runyard.project, check=True)
    untouched = originals(runyard)
    line = f'echo "$(git describe --tags) $(git show HEAD:t.txt)"; {commit} More; git tag -d v1 > /dev/null'
    assert runyard("run", "--", "sh", "-c", line).stdout == "v1 text\n"
    assert originals(runyard) == untouched


@pytest.mark.parametrize("means", MEANS)
def test_a_job_cannot_change_the_output_of_its_need(as_nobody, means):
    use(as_nobody, means)
    as_nobody.write(
        "t.sh", 'cd "$RUNYARD_NEED_MAKE" && cat x && { echo new > x; touch y; rm x; :; } 2>/dev/null'
    )
    jobs = [
        {"name": "make", "command": 'echo made > "$RUNYARD_OUTPUT/x"'},
        {"name": "use", "command": "sh t.sh", "needs": "make"},
    ]
    as_nobody("run", as_nobody.write("job.yaml", json.dumps({"jobs": jobs})))
    assert (as_nobody.home / "2/attempt-1/log.txt").read_text() == "made\n"
    assert written(as_nobody, 1) == {"$RUNYARD_OUTPUT/x": b"made\n"} and means_of(as_nobody, 2) == means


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
