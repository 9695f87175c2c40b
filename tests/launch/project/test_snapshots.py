"""A job runs its code as it was at submission, in a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from runyard.base.processes import usable_cpus


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def stored_text(runyard):
    return b"".join(path.read_bytes() for path in runyard.home.glob("snapshots/files/*/*"))


@pytest.mark.slow
def test_queued_resumed_and_forked_jobs_run_the_code_of_submission(runyard, board):
    runyard("run", "-d", f"resources.cpus={usable_cpus()}", "--", *board.command("blocker"))
    board.wait_for_starts(1)
    runyard.write("train.py", "import helper; print(helper.WORD); exit(1)")
    runyard.write("helper.py", "WORD = 'old'")
    runyard("run", "-d", "--", "python", runyard.project / "train.py")
    runyard.write("helper.py", "WORD = 'new'")
    board.release()
    runyard("wait", "2", code=1)
    assert runyard("logs", "2").stdout.startswith("old\n")
    for command in ("resume", "fork"):
        assert "old" in runyard(command, "2", code=1).stdout.split()
    for command in ("fork", "resume"):
        assert "new" in runyard(command, "2", "--code", "current", code=1).stdout.split()
    first, second, third = (attempt["snapshot"] for attempt in runyard.json("show", "2")["attempts"])
    assert first == second != third


@pytest.mark.slow
def test_trials_do_not_collide_or_touch_the_project(runyard):
    runyard.write(".gitignore", "*.pt\nout/")
    for name in ("best.pt", "out/last.pt", "tracked.txt"):
        runyard.write(name, "mine")
    runyard(
        "run",
        "--sweep",
        "x=1,2",
        "--",
        "sh",
        "-c",
        "echo $1 | tee best.pt out/last.pt out/new tracked.txt",
        "sh",
        "x=0",
    )
    for number in (1, 2):
        work = runyard.home / f"{number}/work/project"
        assert {
            (work / name).read_text() for name in ("best.pt", "out/last.pt", "out/new", "tracked.txt")
        } == {f"x={number}\n"}
    assert {(runyard.project / name).read_text() for name in ("best.pt", "out/last.pt", "tracked.txt")} == {
        "mine"
    }
    assert not (runyard.project / "out/new").exists()
    assert b"x=" not in stored_text(runyard)


def test_ignored_large_and_neighbouring_data_are_found_but_not_stored(runyard):
    runyard.write(".gitignore", "data/\n*.log\n!keep.log")
    runyard.write("src/.gitignore", "local.txt")
    for name in ("data/a.txt", "src/local.txt"):
        runyard.write(name, "left-out\n" * 200_000)
    for name in ("x.log", "../data/b.txt"):
        runyard.write(name, "left-out\n")
    runyard.write("keep.log", "kept-in\n")
    (runyard.project / "big.bin").write_bytes(b"left-out\n" * 4_000_000)
    result = runyard(
        "run", "--", "sh", "-c", "head -qn1 data/a.txt x.log src/local.txt ../data/b.txt big.bin"
    )
    assert result.stdout == "left-out\n" * 5
    assert "leaves out large data" in result.stderr and "big.bin" in result.stderr
    assert b"left-out" not in stored_text(runyard) and b"kept-in" in stored_text(runyard)
    lent = [path for path in runyard.home.rglob("*") if path.is_symlink() or path.name == "a.txt"]
    assert lent == [runyard.home / "1/work"]


@pytest.mark.slow
def test_gc_mends_a_snapshot_from_the_runs_copy_before_it_removes_that(runyard):
    runyard.write("t.sh", "echo old")
    runyard("run", "--", "sh", "t.sh")
    runyard.write("t.sh", "echo new")
    next(runyard.home.glob("snapshots/files/*/*")).unlink()
    runyard("gc")
    assert stored_text(runyard) == b"echo old" and not (runyard.home / "1/work/project/t.sh").exists()


@pytest.mark.slow
def test_snapshots_are_shared(runyard):
    runyard.write("a.py", "a = 1")
    runyard.write("b.py", "b = 1")
    runyard("run", "--", "true")
    runyard("run", "--", "true")
    runyard.write("b.py", "b = 2")
    runyard("run", "--", "true")
    assert len(list(runyard.home.glob("snapshots/*.json"))) == 2
    assert len(list(runyard.home.glob("snapshots/files/*/*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["src/", ""])
def test_a_project_installed_as_editable_imports_from_the_snapshot(runyard, layout):
    """setuptools installs the first layout with a path file, and the second with an import hook."""
    runyard.write("pyproject.toml", '[project]\nname = "mine"\nversion = "1"')
    runyard.write(f"{layout}mine/__init__.py", "WORD = 'old'")
    runyard.write("scripts/train.py", "import mine; print(mine.WORD)")
    venv = runyard.project / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = [
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "--prefix",
        venv,
        "-e",
        runyard.project,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    runyard("run", "--", ".venv/bin/python", "scripts/train.py")
    runyard.write(f"{layout}mine/__init__.py", "WORD = 'newer'")
    assert runyard("fork", "1").stdout == "old\n"
    assert runyard("run", "--in-place", "--", ".venv/bin/python", "scripts/train.py").stdout == "newer\n"
    assert runyard.json("show", "1")["environment"]["packages"] == {"mine": "1"}


@pytest.mark.slow
def test_a_script_that_adds_the_projects_absolute_path_imports_the_recorded_code(runyard):
    module = runyard.write("lib/helper.py", "print('old')")
    edit = "open(sys.path[-1] + '/helper.py', 'w').write('print(0)')"
    runyard.write("t.py", f"import sys; sys.path.append('{module.parent}'); {edit}; import helper")
    assert runyard("run", "env.RUNYARD_ISOLATION=copies", "--", "python", "t.py").stdout == "old\n"


def test_the_users_own_start_up_hook_still_runs(runyard):
    runyard.write("hooks/sitecustomize.py", "print('hooked')")
    assert runyard("run", "env.PYTHONPATH=hooks", "--", "python", "-c", "pass").stdout == "hooked\n"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["lib", ":{project}/lib", "/opt/lib:lib"])
def test_a_fork_and_a_restored_copy_keep_the_shells_python_path_into_the_project(runyard, tmp_path, path):
    runyard.write("lib/helper.py", "print('recorded')")
    env = {"PYTHONPATH": path.format(project=runyard.project)}
    runyard("run", "--", "python", "-c", "import helper", env=env)
    runyard.write("lib/helper.py", "print('edited')")
    assert runyard("fork", "1").stdout == "recorded\n"
    runyard("restore", "1", tmp_path / "copy")
    assert subprocess.check_output([tmp_path / "copy/run.sh"], env=runyard.env, text=True) == "recorded\n"


@pytest.mark.slow
def test_the_shells_python_path_is_recorded_unless_the_job_has_its_own(runyard):
    runyard.write("job.yaml", "command: echo\nenv: {PYTHONPATH: own}")
    assert "PYTHONPATH=own" in runyard("plan", "job.yaml", env={"PYTHONPATH": "lib"}).stdout
    assert "=/opt/lib" in runyard("plan", "--", "echo", env={"PYTHONPATH": "/opt/lib"}).stdout
    assert "=lib:/opt/lib" in runyard("plan", "--", "echo", env={"PYTHONPATH": "lib:/opt/lib"}).stdout


def test_in_place_writes_to_the_project(runyard):
    runyard("run", "--in-place", "--", "touch", "here")
    assert (runyard.project / "here").exists()
    assert not (runyard.home / "1/work").exists()


@pytest.mark.slow
def test_the_record_holds_commit_changes_packages_hardware_and_times(runyard):
    runyard.write("sub/train.py", "print('one')\n")
    runyard.write("sub/job.yaml", "command: python train.py")
    git(runyard.project, "init", "-q")
    git(runyard.project, "add", ".")
    git(runyard.project, "commit", "-qm", "Start")
    runyard.write("sub/train.py", "print('two')\n")
    assert runyard("run", "sub/job.yaml", env={"RUNYARD_HOME": None}).stdout == "two\n"
    run = runyard.json("show", "last", env={"RUNYARD_HOME": None}, cwd=runyard.project / "sub")
    assert run["path"] == str(runyard.project / "runs/1")
    assert (run["code"]["commit"], run["code"]["dirty"]) == (
        git(runyard.project, "rev-parse", "HEAD").strip(),
        True,
    )
    assert "+print('two')" in Path(run["uncommitted_changes"]).read_text()
    assert "torch" in run["environment"]["packages"]
    (attempt,) = run["attempts"]
    assert attempt["hardware"]["cpus"] == usable_cpus() and attempt["host"] == os.uname().nodename
    assert attempt["submitted"] <= attempt["started"] <= attempt["ended"]
    assert git(runyard.project, "status", "--porcelain") == " M sub/train.py\n"


@pytest.mark.slow
def test_a_key_that_cannot_reach_the_program_is_refused(runyard):
    runyard("run", "--", "echo", "--lr", "1")
    assert "Did you mean 'lr'?" in runyard.refuses("fork", "1", "lrr=2")
    refusal = runyard.refuses("run", "--sweep", "seed=1,2", "--", "echo", "--lr", "1")
    assert "cannot reach" in refusal and "add `--seed VALUE` to the command" in refusal
    runyard.write("job.yaml", "command: python train.py\nconfig: {seed: 1}")
    runyard.write("train.py", "print('no settings')")
    assert "cannot reach" in runyard.refuses("run", "job.yaml", "seed=2")
    runyard.write("train.py", "import runyard; print(runyard.config()['seed'])")
    assert runyard("run", "job.yaml", "seed=2").stdout == "2\n"


@pytest.mark.slow
def test_fork_changes_one_setting_and_outlives_its_parent(runyard):
    runyard("run", "--", "echo", "--lr", "3e-4", "--seed=1")
    before = {path: path.read_bytes() for path in runyard.home.glob("1/**/*") if path.is_file()}
    assert runyard("fork", "001", "lr=1e-4").stdout == "--lr 1e-4 --seed=1\n"
    assert before == {path: path.read_bytes() for path in runyard.home.glob("1/**/*") if path.is_file()}
    assert runyard.json("show", "2")["parent"] == 1
    assert "--at does not apply" in runyard.refuses("fork", "1", "--at", "5")
    runyard("rm", "1")
    runyard("gc")
    assert runyard("fork", "2", "seed=2").stdout == "--lr 1e-4 --seed=2\n"


@pytest.mark.slow
def test_current_code_leaves_the_runs_own_files_alone(runyard):
    runyard.write("t.sh", "echo run > last.pt; exit 1")
    runyard("run", "resume=true", "--", "sh", "t.sh", code=1)
    runyard.write("t.sh", "cat last.pt")
    runyard.write("last.pt", "from a try by hand")
    assert runyard("resume", "1", "--code", "current").stdout == "run\n"


@pytest.mark.slow
def test_a_crowded_ignored_folder_and_a_link_that_the_job_made_stay_private(runyard):
    runyard.write(".gitignore", "out/\nlast.pt")
    for name in ["last.pt", "out/best.pt", *(f"out/old/{number}" for number in range(600))]:
        runyard.write(name, "mine")
    runyard("run", "--", "sh", "-c", "echo new > out/best.pt; ln -sf out/best.pt last.pt; cat out/old/7")
    assert (runyard.project / "out/best.pt").read_text() == "mine"
    assert (runyard.home / "1/work/project/last.pt").read_text() == "new\n"


@pytest.mark.slow
def test_an_absolute_path_in_a_shell_line_leads_to_the_copy_whatever_the_folder_is_called(runyard):
    script = runyard.write('a "new" dir/t.sh', "echo old")
    runyard.write('a "new" dir/job.yaml', f"command: sh '{script}'")
    runyard("run", "job.yaml", cwd=script.parent)
    script.write_text("echo new")
    assert runyard("fork", "1").stdout == "old\n"


@pytest.mark.slow
def test_a_fork_can_add_words_and_warns_of_changed_inputs(runyard):
    runyard.write("t.py", "import os, sys; print(os.environ['SIZE'], *sys.argv[1:])")
    runyard("run", "inputs=$SIZE", "--", "python", "t.py", "--layers", "1", env={"SIZE": "1"})
    forked = runyard("fork", "1", "layers=[1,2]", "--", "--dropout", "0.1", "+a=b c", env={"SIZE": "2"})
    assert forked.stdout == "2 --layers 1 2 --dropout 0.1 +a=b c\n"
    assert "$SIZE changed" in forked.stderr
    assert runyard.json("diff", "2")["settings"]["dropout"] == [None, 0.1]
