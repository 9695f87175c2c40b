"""Paths between the two machines, and the settings of a target behind ssh."""

import shlex

import pytest

from runyard.base.errors import UserError
from runyard.launch.ssh import installation
from runyard.launch.ssh.paths import Paths
from runyard.spec.job import Job
from runyard.spec.target_file import find_target

BASE = """/far/it's "$here\""""
PATHS = Paths(BASE, "/me/project/runs", ["/me/project", "/sets/a"])


@pytest.mark.parametrize("word", ["/sets/a/x", "'/sets/a/x'", '"/sets/a/x"'])
def test_a_moved_path_stays_one_word_of_a_shell_line_and_comes_back_as_it_was(word):
    job = Job(name="job", directory="/me/project", command=f"cat {word} /sets/ab /other/sets/a")
    there = PATHS.outward(job)
    assert shlex.split(there.command) == ["cat", f"{BASE}/files/sets/a/x", "/sets/ab", "/other/sets/a"]
    assert PATHS.homeward(there) == job


def test_a_moved_path_stays_one_word_of_a_notice():
    job = Job(name="job", directory="/me/project", command="true", notify=["/me/project/tell.sh now"])
    assert shlex.split(PATHS.outward(job).notify[0]) == [f"{BASE}/files/me/project/tell.sh", "now"]


def test_a_setting_is_moved_for_its_value_and_never_for_its_name():
    config = {"root": "/cluster/own", "from": "/me/project/runs/3", "files": ["/sets/a"], "target": "/sets/a"}
    job = Job(name="job", directory="/elsewhere", command=["train"], config=config)
    there = PATHS.outward(job)
    moved = f"{BASE}/files/sets/a"
    assert there.config == {
        "root": "/cluster/own",
        "from": f"{BASE}/runs/3",
        "files": [moved],
        "target": moved,
    }
    assert there.directory == f"{BASE}/files/elsewhere"
    assert PATHS.homeward(there) == job


def test_only_work_that_computes_needs_torch_there():
    assert not any(need.startswith("torch") for need in installation.requirements())
    assert any(need.startswith("torch") for need in installation.requirements(computes=True))


def target_with(settings, folder, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "none"))
    (folder / "runyard.yaml").write_text(f"targets:\n  big: {{{settings}}}\n")
    return find_target("big", folder)


def test_the_other_machines_paths_are_left_as_written(tmp_path, monkeypatch):
    settings = "ssh: big, backend: local, python: ~/env/bin/python, paths: {data: ~/sets}"
    target = target_with(settings, tmp_path, monkeypatch)
    assert (target.python, target.ssh.paths) == ("~/env/bin/python", {str(tmp_path / "data"): "~/sets"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("backend: slurm, folder: /scratch", "folder has no meaning without `ssh:`"),
        ("backend: slurm, ssh: big, paths: {data: sets}", "must start with / or ~/"),
        ("backend: slurm, ssh: big 'open", "No closing quotation"),
        ("backend: local, ssh: big, partition: gpu", "no meaning on the local backend"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line(settings, message, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=rf"runyard.yaml:2: .*{message}"):
        target_with(settings, tmp_path, monkeypatch)
