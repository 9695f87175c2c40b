import os

import pytest

from runyard.data import digests
from runyard.launch.project.fingerprints import Fingerprints
from runyard.spec.job import Job


@pytest.fixture
def fingerprints(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/[a].txt").write_text("old")

    def of(inputs, **config):
        job = Job(name="job", directory=str(tmp_path), command=["cat", "data"], inputs=inputs, config=config)
        return Fingerprints(tmp_path / "runs").of_inputs(job)

    return of


def test_data_that_is_not_declared_is_not_looked_at(fingerprints, monkeypatch):
    with monkeypatch.context() as patched:
        for name in ("listdir", "scandir", "stat"):
            patched.delattr(os, name)
        assert fingerprints(None) == {}


@pytest.mark.parametrize("entry", ["data", "data/", "**/*.txt", "data/deep/[a].txt", "{split}", "$ROOT/deep"])
def test_a_fingerprint_follows_contents_and_not_sizes_or_times(fingerprints, tmp_path, monkeypatch, entry):
    monkeypatch.setenv("ROOT", str(tmp_path / "data"))
    file = tmp_path / "data/deep/[a].txt"
    before = fingerprints([entry], split="data")
    os.utime(file, (1, 1))
    assert fingerprints([entry], split="data") == before
    status = file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # within one tick of the clock
        file.write_text("new")
        os.utime(file, (1, 1))
    assert fingerprints([entry], split="data") != before


def test_unchanged_files_are_read_once(fingerprints, monkeypatch):
    before = fingerprints(["data"])
    monkeypatch.delattr(digests, "file_digest")
    assert fingerprints(["data"]) == before


def test_links_are_followed_but_not_round_a_circle(fingerprints, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    before = fingerprints(["data"])
    (tmp_path / "elsewhere/more.txt").write_text("more")
    assert fingerprints(["data"]) != before
