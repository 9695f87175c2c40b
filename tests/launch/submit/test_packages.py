"""The record names the Python, the packages and the libraries that really ran, and reuse compares them."""

import json
import subprocess
import sys
import venv

import pytest

from runyard.launch.host.python_env import python_of

from support import wait_until


class Environment:
    """A virtual environment with one package, `tool`."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "tool-1.0.dist-info").mkdir()

    def install(self, version):
        (old,) = self.packages.glob("tool-*")
        old.rename(self.packages / f"tool-{version}.dist-info")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "envs/lab")


@pytest.fixture
def library(runyard, tmp_path):
    runyard.write("t.py", "import mylib.model; print(f'loss={mylib.model.LOSS}')")
    runyard.write("../lib/mylib/__init__.py", "")
    runyard.env["PYTHONDONTWRITEBYTECODE"] = "1"
    return runyard.write("../lib/mylib/model.py", "LOSS = 1\n").resolve()


def sweep(runyard, command, seed=1, **options):
    """Returns how many runs it made."""
    job = {"command": f"{command} --seed {{seed}}", "inputs": [], "sweep": {"parameters": {"seed": [seed]}}}
    runyard.write("job.yaml", json.dumps(job))
    before = len(runyard.run_folders())
    runyard("run", "job.yaml", **options)
    return len(runyard.run_folders()) - before


@pytest.mark.slow
@pytest.mark.parametrize("way", ["an editable install", "site-packages", "a relative sys.path"])
def test_an_edit_to_a_library_outside_the_project_makes_another_experiment(
    runyard, environment, library, way
):
    if way == "an editable install":
        (environment.packages / "mylib.pth").write_text(str(library.parents[1]))
    elif way == "site-packages":
        library = library.parent.rename(environment.packages / "mylib") / library.name
        (environment.packages / "mylib-1.0.dist-info").mkdir()
    else:
        script = (runyard.project / "t.py").read_text()
        runyard.write("t.py", f"import sys; sys.path.append('../lib')\n{script}")
    command = f"{environment.python} t.py"
    assert [sweep(runyard, command), sweep(runyard, command)] == [1, 0]
    library.write_text("LOSS = 9\n")
    assert sweep(runyard, command) == 1
    assert "library mylib" in runyard.json("diff", "1", "2")["environment"]
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1], [2]]


@pytest.mark.slow
def test_only_what_a_job_loads_counts_and_is_recorded_with_its_commit(runyard, library):
    git = ["git", "-C", library.parents[1], "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    sweep(runyard, "python t.py", env={"PYTHONPATH": str(library.parents[1])})
    runyard.write("../lib/unused.py", "")
    runyard("fork", "1", "seed=2")  # from a shell without that variable
    (found,) = runyard.json("show", "2")["environment"]["libraries"]
    assert (found["place"], found["commit"]) == (str(library.parent), commit)
    assert [row["runs"] for row in runyard.json("table")] == [[1, 2]]


@pytest.mark.slow
def test_ignored_code_in_the_project_counts_as_a_library(runyard):
    runyard.write(".gitignore", "vendor/")
    runyard.write("t.py", "import vendor.big")
    runyard.write("vendor/big.py", "#" * (2 << 20))
    assert sweep(runyard, "python t.py") == 1
    runyard.write("vendor/big.py", "#" * (2 << 20) + "\nLOSS = 9")
    assert sweep(runyard, "python t.py") == 1


@pytest.mark.slow
def test_a_library_that_changes_between_a_jobs_imports_is_not_known(runyard, library):
    edit = f"open(mylib.__file__, 'w').write('#'); open({str(library)!r}, 'a').write('#')"
    runyard.write("t.py", f"import mylib; {edit}; import mylib.model")
    runyard("run", "--", "python", "t.py", env={"PYTHONPATH": str(library.parents[1])})
    assert "mylib changed while the job was loading it" in runyard("show", "1").stdout


@pytest.mark.slow
def test_the_environment_that_a_command_activates_is_recorded_and_compared(runyard, environment):
    runyard.write("t.py", "")
    runyard.write("t.sh", f". {environment.folder}/bin/activate\npython t.py\n{sys.executable} -c pass")
    assert [sweep(runyard, "bash t.sh"), sweep(runyard, "bash t.sh")] == [1, 0]
    recorded = runyard.json("show", "1")["environment"]
    assert (recorded["interpreter"], recorded["packages"]) == (str(environment.python), {"tool": "1.0"})
    environment.install("2.0")
    assert sweep(runyard, "bash t.sh") == 1
    assert runyard.json("diff", "1", "2")["environment"] == {"tool": ["1.0", "2.0"]}


@pytest.mark.slow
def test_a_python_that_skips_the_hook_is_not_taken_for_known(runyard, environment, library):
    command = f"PYTHONPATH={library.parents[1]} {environment.python} t.py"
    assert [sweep(runyard, command), sweep(runyard, command)] == [1, 1]
    assert "what it imported is not known" in runyard("show", "1").stdout


@pytest.mark.slow
def test_a_queued_job_records_the_packages_that_it_found_at_its_start(runyard, environment, tmp_path):
    runyard.write("t.py", "")
    runyard("run", "-d", "--", "sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    words = ["needs=1", "inputs=[]", "--sweep", "x=1", "--", environment.python, "t.py", "x=0"]
    runyard("run", "-d", *words)
    environment.install("2.0")
    (tmp_path / "go").touch()
    wait_until((runyard.home / "2/attempt-1/outcome.json").exists)
    assert "tool 1.0 to 2.0, after submission" in runyard("show", "2").stdout
    environment.install("1.0")
    runyard("run", *words)
    assert runyard.json("diff", "2", "3")["environment"] == {"tool": ["2.0", "1.0"]}


@pytest.mark.slow
def test_a_run_that_continued_on_other_packages_names_both(runyard, environment):
    runyard("run", "resume=true", "--", environment.python, "-c", "pass", "epochs=1")
    environment.install("2.0")
    runyard("resume", "1", "epochs=2")
    runyard("fork", "1")
    assert "tool 1.0 to 2.0, between attempts" in runyard("show", "1").stdout
    assert runyard.json("diff", "1", "2")["environment"] == {"tool": ["1.0, then 2.0", "2.0"]}


@pytest.mark.parametrize(
    ("direct", "record"),
    [
        ('{"url": "https://example.org/a", "vcs_info": {"commit_id": "N"}}', ""),
        ('{"url": "file:///libs/N", "dir_info": {"editable": true}}', ""),
        ('{"url": "file:///libs/a", "dir_info": {}}', "tool/a.py,sha256=N,1"),
    ],
    ids=["git", "editable", "folder"],
)
def test_a_package_from_no_index_differs_though_its_version_does_not(tmp_path, direct, record):
    (info := tmp_path / "tool-1.0.dist-info").mkdir()

    def origins(number):
        (info / "direct_url.json").write_text(direct.replace("N", number))
        (info / "RECORD").write_text(record.replace("N", number))
        return python_of("3", "python", (0, 0), [(str(tmp_path), [info.name])]).origins

    assert origins("1") == origins("1") != origins("2")
