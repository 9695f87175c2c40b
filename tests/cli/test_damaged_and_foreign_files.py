"""`gc`, `rm` and `resume` in a home and a cache that hold more, or less, than runyard put there."""

import os

import pytest

pytestmark = pytest.mark.slow

TINY = ["gpt2-tiny", "data.train=book.txt", "model.layers=1", "model.width=16", "train.batch_size=2"]


def test_gc_and_rm_delete_only_what_runyard_made(runyard, tmp_path):
    runyard("run", "--", "true")
    cache, home, key = tmp_path / "cache", runyard.home, "0123456789abcdef" * 2
    own = [
        *(cache / name for name in ("images/cat.png", f"images/{key}/cat.png", "images/.notes.tmp")),
        *(
            cache / name
            for name in ("downloads/set.zip", "downloads/set/a.txt", f"downloads/{key[:16]}.json")
        ),
        *(cache / name for name in ("huggingface/token", "huggingface/models--a--b/blobs/etag")),
        *(home / name for name in ("snapshots/monday.json", "snapshots/files/me/a.py", "launchers/a.json")),
        *(home / name for name in (".draft.tmp", "7/run.json", "8/attempt-1/checkpoints/step-00000001/w")),
        home / "1/attempt-1/checkpoints/my-best.pt",
        tmp_path / "linked/step-00000001/w",
    ]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"status": "COMPLETED"}')
        os.utime(path, (0, 0))
    (cache / "tokens").symlink_to(tmp_path / "linked")
    (home / "1/attempt-0").mkdir()
    (home / "1/attempt-0/checkpoints").symlink_to(tmp_path / "linked")
    runyard("gc")
    runyard("gc", "1-8", "--all-checkpoints")
    for number in ("7", "8"):
        assert "is not a run" in runyard.refuses("rm", number, "--force")
    assert [path for path in own if not path.exists()] == []


def test_no_single_damaged_record_stops_gc_or_resume(runyard):
    runyard.write("t.sh", '[ -n "$MENDED" ]')
    names = ["run", "work", "labels", *(f"attempt-1/{name}" for name in ("request", "start", "outcome"))]
    names += ["attempt-1/environment", "attempt-1/incident"]
    runyard("run", "--sweep", f"x={','.join(map(str, range(len(names))))}", "--", "sh", "t.sh", "x=0", code=1)
    for number, name in enumerate(names, 1):
        (runyard.home / f"{number}/{name}.json").write_bytes(bytes(64))
    (runyard.home / f"launchers/{'a' * 16}.json").write_bytes(bytes(64))
    runyard("gc")
    assert "1/run.json is damaged" in runyard("resume", "s1", env={"MENDED": "1"}).stderr
    trials = runyard.json("show", "s1")
    assert sorted((run["config"]["x"], run["status"]) for run in trials) == [(x, "done") for x in range(8)]


def test_a_trial_is_resumed_though_its_sweeps_record_is_damaged(runyard):
    runyard("run", "--sweep", "x=1", "--", "sh", "-c", '[ -n "$MENDED" ]', "x=0", code=1)
    (runyard.home / "sweeps/1/sweep-1.json").write_text("{")
    runyard("gc")
    runyard("resume", "1", env={"MENDED": "1"})


def test_a_recipe_goes_on_from_its_checkpoint_though_training_json_is_damaged(runyard):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", *TINY, "train.steps=2", "optim.schedule=constant")
    (runyard.home / "1/attempt-1/training.json").write_text("{")
    runyard("gc")
    runyard("resume", "1", "train.steps=3")
    assert '"start_step": 2' in (runyard.home / "1/attempt-2/training.json").read_text()


def test_gc_spares_the_cache_while_a_recipe_of_another_home_is_live(runyard, tmp_path):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", "-d", *TINY, "train.steps=1000000")
    elsewhere = {"RUNYARD_HOME": str(tmp_path / "other")}
    assert runyard.json("gc", env=elsewhere) == []
    runyard("cancel", "1")
    assert {item["kind"] for item in runyard.json("gc", env=elsewhere)} == {"caches"}
