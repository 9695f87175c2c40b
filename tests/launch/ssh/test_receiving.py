"""What the other machine keeps of data, and when it builds an environment anew."""

import pytest

from runyard.launch.ssh.environments import environment_for
from runyard.launch.ssh.messages import Prepare, Survey
from runyard.launch.ssh.receiving import Receiver
from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store.home import Home
from runyard.store.records import Code
from runyard.store.snapshots import Snapshot, SnapshotFile, Snapshots

NAME = "/me/out/last.pt"


@pytest.mark.parametrize("later", [{NAME: (3, 2)}, {}], ids=["edited", "deleted"])
def test_what_a_job_wrote_to_a_sent_file_is_never_overwritten(tmp_path, later):
    receiver, there = Receiver(tmp_path, Home(tmp_path / "runs")), tmp_path / f"files{NAME}"

    def submit(files):
        if due := receiver.survey(Survey([], {"/me/out": files}, {})).data:
            there.write_text("old")
        receiver.lay_out(Prepare({}, {}, [], None))
        return due

    assert submit({NAME: (3, 1)}) == [NAME]
    there.unlink()
    assert submit({NAME: (3, 1)}) == [NAME]
    there.write_text("trained")
    assert submit({NAME: (3, 1)}) == [] and there.read_text() == "trained"
    assert submit(later) == list(later) and there.exists() == bool(later)
    assert [path.read_text() for path in tmp_path.glob(f"replaced/*{NAME}")] == ["trained"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("requirements.txt", "-e .\n-e libs/core[fast]  # ours\nhttps://example.org/a.whl\n"),
        ("requirements.txt", "numpy\n./libs/core/\n"),
        ("uv.lock", 'source = { editable = "." }\nsource = { editable = "libs/core" }\n'),
        ("pyproject.toml", '[project]\n[tool.uv.sources]\ncore = { path = "libs/core", editable = true }\n'),
    ],
)
def test_an_edit_to_a_package_in_the_projects_folders_reaches_the_environment(tmp_path, file, text):
    store, job = Snapshots(tmp_path), Job(name="job", directory="/me", command="true")

    def name(core, script):
        texts = {file: text, "libs/core/core.py": core, "train.py": script}
        files = {path: SnapshotFile(sha256=store.add_content(one.encode())) for path, one in texts.items()}
        code = Code(root="/me", snapshot=store.add(Snapshot(files=files)))
        return environment_for([job], code, job.directory, store, Target()).name

    assert name("1", "1") == name("1", "2") != name("2", "2")
