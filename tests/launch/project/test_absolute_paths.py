"""A job that reaches its project by the absolute path still runs the recorded code, or is refused."""

import shutil
import subprocess
import venv
from pathlib import Path

import pytest

import runyard as package

from support import wait_until
from support.isolation import MEANS, use

pytestmark = pytest.mark.slow

WITHOUT_THE_HOOK = [
    "{python} -I t.py",
    "{python} -E t.py",
    "PYTHONPATH=. {python} t.py",
    "env -i {python} t.py",
    "{python} starts.py",
]
STARTS = "import os, sys; os.environ['PYTHONPATH'] = '.'; os.execv(sys.executable, [sys.executable, 't.py'])"


def installed(runyard, *, with_runyard=False):
    """The Python of an environment that has the project as `pip install -e` leaves it."""
    folder = runyard.project.parent / "environments/lab"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "__editable__.mine-1.pth").write_text(f"{runyard.project}/src\n")
    if with_runyard:
        shutil.copy(Path(package.__file__).parents[1] / "runyard.pth", packages)
    runyard.write("src/mine.py", "WORD = 'old'")
    runyard.write("t.py", "import mine; print(mine.WORD)")
    runyard.write("starts.py", STARTS)
    return folder / "bin/python"


def edit(runyard):
    """To the same size, which with the same second is all that Python checks a compiled file by."""
    runyard.write("src/draft", "WORD = 'new'").rename(runyard.project / "src/mine.py")


@pytest.mark.parametrize("user", ["runyard", "as_nobody"])
@pytest.mark.parametrize("means", ["overlay", "links"])
def test_a_python_without_the_hook_imports_the_recorded_code(request, user, means):
    runyard = request.getfixturevalue(user)
    use(runyard, means)
    python = installed(runyard)
    if user == "as_nobody":
        python.unlink()
        python.symlink_to("/usr/bin/python3")
        (python.parents[1] / "pyvenv.cfg").write_text("home = /usr/bin\n")
    runyard.write("run.sh", "\n".join(WITHOUT_THE_HOOK).format(python=python))
    runyard("run", "--", "bash", "run.sh")
    edit(runyard)
    assert runyard("fork", "1").stdout == "old\n" * len(WITHOUT_THE_HOOK)
    assert subprocess.check_output([python, "t.py"], cwd=runyard.project) == b"new\n"


@pytest.mark.parametrize("means", ["landlock", "copies"])
def test_without_mounts_runyards_own_environment_keeps_the_hook(runyard, means):
    use(runyard, means)
    lines = [line for line in WITHOUT_THE_HOOK if "env -i" not in line]
    runyard.write("run.sh", "\n".join(lines).format(python=installed(runyard, with_runyard=True)))
    runyard("run", "--", "bash", "run.sh")
    edit(runyard)
    assert runyard("fork", "1").stdout == "old\n" * len(lines)


@pytest.mark.parametrize(
    "line",
    [
        *WITHOUT_THE_HOOK,
        "bash {project}/other.sh",
        'P={project}\nbash "$P"/other.sh',
        "bash {project}.link/other.sh",
    ],
)
def test_without_mounts_a_job_that_would_run_an_edit_is_refused(runyard, line):
    use(runyard, "copies")
    runyard.write("run.sh", line.format(python=installed(runyard), project=runyard.project))
    runyard.write("other.sh", "echo old")
    runyard.project.with_suffix(".link").symlink_to(runyard.project)
    assert runyard("run", "--", "bash", "run.sh").stdout == "old\n"
    edit(runyard)
    runyard.write("other.sh", "echo new")
    refused = runyard("fork", "1", code=1)
    assert "new" not in refused.stdout.split()
    assert "edits of other.sh, src/mine.py" in refused.stdout and "--code current" in refused.stdout


@pytest.mark.parametrize(
    "line", ["PYTHONPATH=src python -c 'import mine'", "python -u {project}/src/mine.py"]
)
def test_without_mounts_a_job_that_runs_the_recorded_code_is_not_refused(runyard, line):
    use(runyard, "copies")
    runyard.write("src/mine.py", "print('old')")
    runyard.write("run.sh", line.format(project=runyard.project))
    runyard("run", "--", "bash", "run.sh")
    edit(runyard)
    assert runyard("fork", "1").stdout == "old\n"


def test_a_module_that_has_become_a_package_is_not_imported_in_its_place(runyard):
    use(runyard, "links")
    runyard("run", "--", installed(runyard), "-I", "t.py")
    (runyard.project / "src/mine.py").unlink()
    runyard.write("src/mine/__init__.py", "WORD = 'new'")
    assert "newer than the code that runyard recorded" in runyard("fork", "1", code=1).stdout


WAITS = """
touch "$GATE.started"; until [ -e "$GATE" ]; do sleep 0.05; done
until [ "$(cat "$WATCHED".p?)" = "$EXPECTED" ]; do sleep 0.05; done
"""


@pytest.mark.parametrize(
    ("means", "mounts"), [("overlay", "{}"), ("links", "{/sets: lib}"), ("copies", "{}")]
)
def test_an_edit_while_the_job_runs_is_hidden_or_else_recorded(runyard, means, mounts):
    """A job with mounts is in bubblewrap's namespace, within runyard's."""
    use(runyard, means)
    runyard.write("lib/data", "")
    runyard.write("job.yaml", f"command: bash run.sh\nmounts: {mounts}")
    runyard.write("run.sh", f"{WAITS}{installed(runyard)} -I t.py")
    word = "new" if means == "copies" else "old"
    env = {"GATE": f"{runyard.home}/gate", "WATCHED": f"{runyard.project}/src/mine"}
    job = runyard.start("run", "job.yaml", env={**env, "EXPECTED": f"WORD = '{word}'"})
    wait_until((runyard.home / "gate.started").exists)
    edit(runyard)
    (runyard.home / "gate").touch()
    assert word in job.communicate()[0].split()
    edited = runyard.json("show", "1")["attempts"][0]["edited_code"]
    assert edited == ([] if word == "old" else ["src/mine.py"])
    runyard("fork", "1", env={**env, "EXPECTED": f"WORD = '{word}'"}, code=int(bool(edited)))
    assert ("edited during run 1" in runyard("diff", "1", "2").stdout) == bool(edited)


ENTERS = """
set -eu
(cd {project} && python t.py cd)
(cd {project}/lib/.. && echo shell > ckpt && cd - > /dev/null)
(pushd {project}/lib > /dev/null && python ../t.py pushd)
python {project}/t.py script
(cd {project}/.. && python project/t.py "$OLDPWD/beside")
python -c "import os; os.chdir('{project}'); open('chdir', 'w')"
python -c "import subprocess; subprocess.run(['bash', '-c', 'touch cwd'], cwd='{project}')"
sh -c 'cd {project}; python t.py sh'
python -c "import os; os.system('cd {project} && touch system')"
python -c "import subprocess; subprocess.run('touch shell', shell=True, cwd='{project}')"
(cd {project}/results && touch absolute)
"""


@pytest.mark.parametrize("means", MEANS)
def test_a_job_that_changes_to_the_project_is_in_its_own_copy(runyard, means):
    use(runyard, means)
    runyard.write("lib/helper.py", "")
    runyard.write("results/.keep", "")
    runyard.write("ckpt", "mine")
    runyard.write("t.py", "import sys; open(sys.argv[1], 'w'); print('tree' in __file__.split('/'))")
    text = ENTERS.format(project=runyard.project)
    runyard.write("run.sh", text.replace("touch absolute", "true") if means == "landlock" else text)
    before = set(runyard.project.rglob("*"))
    assert runyard("run", "--", "bash", "run.sh").stdout == "True\n" * 5
    wrote = {file["path"] for file in runyard.json("files", "1")}
    assert wrote == {"cd", "ckpt", "lib/pushd", "script", "beside", "chdir", "cwd", "sh", "system", "shell"}
    added = set() if means == "landlock" else {runyard.project / "results/absolute"}
    assert set(runyard.project.rglob("*")) == before | added
    assert (runyard.project / "ckpt").read_text() == "mine"


def test_a_script_that_another_names_by_its_absolute_path_is_the_recorded_one(runyard):
    use(runyard, "overlay")
    runyard.write("t.py", "print('old')")
    runyard.write("env.sh", "echo old")
    runyard.write("config.json", "old\n")
    runyard.write("run.sh", f"P={runyard.project}\n. $P/env.sh\npython $P/t.py\ncat $P/config.json")
    runyard("run", "--", "sh", "run.sh")
    for name in ("t.py", "env.sh", "config.json"):
        runyard.write(name, "edited")
    assert runyard("fork", "1").stdout == "old\n" * 3


@pytest.mark.parametrize("name", ["best.yaml", "config.json"])
def test_why_names_an_edited_file_that_the_job_could_not_write(runyard, name):
    use(runyard, "overlay")
    best = runyard.write(name, "")
    runyard.write("t.py", f"open('{best}', 'a').write('1')")
    runyard("run", "--", "python", "t.py")
    runyard("fork", "1", code=1)
    assert f"shared: [{name}]" in " ".join(runyard("why", "2").stdout.split())
    runyard("fork", "1", f"shared=[{name}]")
    assert best.read_text() == "11"


def test_sh_is_led_back_from_a_cd_in_its_text_and_refused_one_in_a_script(runyard):
    ckpt = runyard.write("ckpt", "mine")
    runyard("run", "--", "sh", "-c", f"cd {runyard.project} && echo > ckpt")
    runyard.write("run.sh", '#!/bin/sh\nP=~/project\ncd "$P"\nrm ckpt').chmod(0o755)
    home = {"HOME": str(runyard.project.parent)}
    for command in (["./run.sh"], ["bash", "-c", "sh run.sh"]):
        assert (
            f"run.sh changes to {runyard.project}" in runyard("run", "--", *command, env=home, code=1).stdout
        )
    runyard("run", "--", "bash", "run.sh", env=home)
    assert ckpt.read_text() == "mine"


@pytest.mark.parametrize("means", MEANS[:2])
def test_a_home_inside_the_project_is_not_taken_for_its_code(runyard, means):
    use(runyard, means)
    runyard.write("t.py", "import os; os.chdir(os.environ['RUNYARD_OUTPUT']); open('result', 'w')")
    runyard("run", "--", "python", "t.py", "--logdir", "runs", env={"RUNYARD_HOME": None}, timeout=300)
    assert (runyard.project / "runs/1/output/result").exists()


def test_a_job_that_reads_the_original_of_a_file_that_it_wrote_is_not_done(runyard):
    runyard.write(".gitignore", "out/")
    best = runyard.write("out/best.pt", "old" * 10**6)
    runyard.write(
        "run.sh", f"P={runyard.project}\ncd $P\nrm out/best.pt; echo new > out/best.pt\nwc $P/out/*"
    )
    assert "the job wrote its own out/best.pt" in runyard("run", "--", "bash", "run.sh", code=1).stdout
    runyard.write("run.sh", f"P={runyard.project}\ncd $P\nwc $P/out/best.pt > out/size")
    assert "its own" not in runyard("run", "--", "bash", "run.sh").stdout
    tunes = runyard("run", "--", "bash", "-c", f"wc {best} > size; mv size out/best.pt")
    assert "warning: the job wrote its own out/best.pt" in tunes.stdout
    assert best.read_text() == "old" * 10**6


def test_what_a_job_writes_to_a_file_that_it_names_is_not_undone(runyard):
    use(runyard, "overlay")
    config, other = runyard.write("config.py", "1"), runyard.write("other.py", "1")
    results = runyard.write("results.csv", "")
    results.chmod(0o755)
    lines = [f"echo 2 | tee {config} {results} {other.parent}/o*.py"]
    lines += [f'until [ "$(cat {other.parent}/o*.py)" = 1 ]; do sleep 0.05; done']
    runyard.write("run.sh", "\n".join([*lines, f"cat {config} >> {results}"]))
    runyard("run", "--", "bash", "run.sh")
    assert results.read_text() == "2\n2\n"
    assert "config.py" in runyard.json("show", "1")["attempts"][0]["edited_code"]


def test_a_job_that_installs_the_project_leaves_no_later_job_its_code(runyard):
    python = installed(runyard)
    runyard.write("pyproject.toml", '[project]\nname = "mine"\nversion = "1"')
    (path_file,) = python.parents[1].glob("lib/*/site-packages/*.pth")
    options = f"--no-build-isolation --no-deps --no-index --prefix {python.parents[1]}"
    install = f"python -m pip install -q {options} -e"
    runyard("run", "--", "bash", "-c", f"{install} {runyard.project}")
    assert path_file.read_text().strip() == f"{runyard.project}/src"
    runyard("run", "--", "bash", "-c", f"{install} .")
    assert path_file.read_text().startswith(f"{runyard.home}/2/")
    edit(runyard)
    assert runyard("run", "--", python, "t.py").stdout == "new\n"


@pytest.mark.parametrize("means", MEANS[:2])
def test_a_library_that_is_reached_through_a_view_is_recorded_by_its_own_path(runyard, means):
    use(runyard, means)
    runyard.project = runyard.project / "lab/project"
    runyard.project.mkdir(parents=True)
    library = runyard.write("../../far/helper.py", "").resolve()
    finds = "import os, sys; sys.path.append(os.path.realpath(os.path.join(os.pardir, os.pardir, 'far')))"
    runyard.write("t.py", f"{finds}; import helper")
    runyard("run", "--", "python", "t.py")
    libraries = runyard.json("show", "1")["environment"]["libraries"]
    assert [one["place"] for one in libraries] == [str(library)]


def test_a_trap_can_change_folder_after_a_failure(runyard):
    runyard.write("run.sh", f"set -e; trap 'cd /; cd {runyard.project}; echo tidy' EXIT; false")
    assert runyard("run", "--", "bash", "run.sh", code=1).stdout.startswith("tidy")


def test_only_a_script_that_is_called_is_refused_for_its_cd(runyard):
    runyard.write("submit.sh", f"#!/bin/sh\ncd {runyard.project}")
    runyard.write("t.py", '"""Start me with sbatch submit.sh."""\nmake = 1')
    runyard.write("Makefile", f"all:\n\tcd {runyard.project} && touch result")
    runyard("run", "--", "python", "t.py")
    assert "Makefile changes to" in runyard("run", "--", "make", code=1).stdout


def test_a_cd_that_fails_names_the_scripts_own_line(runyard):
    runyard.write("run.sh", "set -eu\ncd nowhere\necho went on")
    lines = runyard("run", "--", "bash", "run.sh", code=1).stdout.splitlines()
    assert lines[0] == "run.sh: line 2: cd: nowhere: No such file or directory" and "went on" not in lines


def test_the_users_own_bash_env_is_still_read(runyard):
    env = {"BASH_ENV": str(runyard.write("init.sh", "greet() { echo hello; }"))}
    assert runyard("run", "--", "bash", "-c", "greet", env=env).stdout == "hello\n"


def test_the_path_file_does_nothing_outside_a_job(runyard):
    python = installed(runyard, with_runyard=True)
    asks = [python, "-c", "import sys; print(hasattr(sys.modules.get('runyard_pipes'), 'install'))"]
    assert subprocess.check_output(asks, env=runyard.env) == b"False\n"
    assert runyard("run", "--", python, "-I", *asks[1:]).stdout == "True\n"
