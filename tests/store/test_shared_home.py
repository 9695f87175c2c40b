"""Two real users of one group, and one who is outside it."""

import hashlib
import os
import shutil
import tempfile
import traceback
from pathlib import Path

import pytest

from runyard.base.errors import UserError
from runyard.base.readers import readers_of
from runyard.store.privacy import why_closed
from runyard.store.run import Run
from runyard.store.snapshots import SnapshotFile, Snapshots

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="only root can become other users")

GROUP, ANN, BEN, STRANGER = 61000, 61001, 61002, 61003


@pytest.fixture
def top():
    path = Path(tempfile.mkdtemp(dir="/tmp"))
    os.chown(path, 0, GROUP)
    path.chmod(0o2775)
    yield path
    shutil.rmtree(path)


def as_user(user, action):
    if (child := os.fork()) == 0:
        try:
            os.setgroups([] if user == STRANGER else [GROUP])
            os.setgid(user)
            os.setuid(user)
            os.umask(0o002)
            os._exit(0 if action() else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 1)
    return code == 0


def can_read(user, store, content):
    def read():
        entry = SnapshotFile(sha256=hashlib.sha256(content).hexdigest())
        try:
            return store.content(entry, store.home / "gone") == content
        except UserError:
            return False

    return as_user(user, read)


def test_content_that_two_users_store_is_read_by_each_and_by_those_whom_an_original_allows(top):
    store = Snapshots(top)

    def readers():
        return [user for user in (ANN, BEN, STRANGER) if can_read(user, store, b"same")]

    assert as_user(ANN, lambda: store.add_content(b"same", "owner"))
    assert readers() == [ANN]
    assert as_user(BEN, lambda: store.add_content(b"same", "owner"))
    assert readers() == [ANN, BEN]
    assert as_user(BEN, lambda: store.add_content(b"same", "all"))
    assert as_user(ANN, lambda: store.add_content(b"same", "owner"))
    assert readers() == [ANN, BEN, STRANGER]


def test_a_file_that_is_the_groups_through_a_folder_above_it_is_stored_for_that_group(top):
    (original := top / "lab/project/t.py").parent.mkdir(parents=True)
    original.write_bytes(b"ours")
    original.chmod(0o644)
    (top / "lab").chmod(0o750)
    store = Snapshots(top / "runs")
    assert as_user(ANN, lambda: store.add_content(b"ours", readers_of(original, store.path)))
    assert can_read(BEN, store, b"ours") and not can_read(STRANGER, store, b"ours")


def test_a_colleague_is_told_that_a_jobs_folders_are_closed(top):
    (run := Run(top / "1")).output_dir.mkdir(0o700, parents=True)
    run.path.chmod(0o755)
    os.chown(run.output_dir, ANN, GROUP)
    assert as_user(BEN, lambda: "only its owner" in why_closed(run))
    assert as_user(ANN, lambda: why_closed(run) is None)
