"""The secret here is made up."""

import pytest
from store.remote.fake_training import new_attempt, save

from runyard.base.errors import RunyardError
from runyard.launch.trackers import feed
from runyard.store import checkpoints
from runyard.store.remote import Mirror
from runyard.store.samples import write_samples

TOKEN = "made-up-token-1"


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return new_attempt(tmp_path / "home")


def test_a_checkpoint_with_a_secret_is_not_uploaded(tmp_path, attempt):
    save(attempt, 1)
    with checkpoints.publishing(attempt, 2, None) as draft:
        (draft / "settings.bin").write_bytes(b"\0" + TOKEN.encode())
    mirror = Mirror(attempt, str(tmp_path / "bucket"), keep=2)
    mirror.upload(checkpoints.newest_whole(attempt.run))
    with pytest.raises(RunyardError, match=r"secret in step-0*2/settings\.bin"):
        mirror.finish()
    assert not list((tmp_path / "bucket").rglob("settings.bin"))


def test_a_private_runs_copy_in_a_local_folder_is_private(tmp_path, attempt):
    save(attempt, 1)
    attempt.run.path.chmod(0o700)
    mirror = Mirror(attempt, str(tmp_path / "bucket"), keep=2)
    mirror.upload(checkpoints.newest_whole(attempt.run))
    mirror.finish()
    (copy,) = (tmp_path / "bucket").glob("writer-*")
    assert (copy / "run.json").exists() and not copy.stat().st_mode & 0o077


def test_a_sample_with_a_secret_does_not_reach_a_tracker(attempt, monkeypatch):
    class Tracker:
        def show(self, sample):
            shown.append(sample.name)

        def flush(self):
            pass

    shown = []
    monkeypatch.setattr(feed, "open_tracker", lambda name, run: Tracker())
    write_samples(attempt, 1, {"first": "harmless", "second": f"it is {TOKEN}"})
    mirrors = feed.Mirrors(attempt.run, ["wandb"])
    mirrors.send([])
    assert shown == ["first"] and "second.txt" in mirrors.problems["wandb"]
