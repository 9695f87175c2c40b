"""Checkpoints are written while training goes on, and are the same as if it had waited."""

import errno
import os
import shlex
import subprocess
import threading

import pytest
import torch
from train.rank_pool import OnRanks, RankPool
from train.test_recipe_interface import Numbers
from train.training import GPT2, TINY, changed, contents, prose, steps_saved, tiny_job

from runyard.base.errors import RunyardError
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train import memory
from runyard.train.engine import staging
from runyard.train.engine.staging import Staging

EVERY_THIRD = {"train.steps": 8, "train.checkpoint_every": 3, "train.eval_every": None}


def calling(hook):
    """A recipe that calls `hook` with the number of finished steps, before each further one."""

    class Hooked(Numbers):
        def objectives(self, step):
            hook(step)
            return super().objectives(step)

    return Hooked


def before_each_write(monkeypatch, hook):
    write_file = checkpoints.write_file

    def hooked(path, pieces):
        hook(path)
        return write_file(path, pieces)

    monkeypatch.setattr(checkpoints, "write_file", hooked)


def let_the_save_end():
    for thread in threading.enumerate():
        if thread.name == "saver":
            thread.join()


def at_step(run, step):
    return contents(checkpoints.choose(run.run, str(step)).path)


def test_steps_pass_during_a_save_which_replaces_nothing_until_it_is_whole(new_run, monkeypatch, tmp_path):
    expected = at_step(new_run(EVERY_THIRD, Numbers).train(stop_at=6), 6)
    may_write, seen = threading.Event(), {}
    before_each_write(monkeypatch, lambda path: "step-00000006" not in str(path) or may_write.wait(60))

    def look(step):
        if step == 7:
            seen["during"] = steps_saved(run.run), list(copy.rglob("*00006*"))
            may_write.set()
            let_the_save_end()
            seen["after"] = steps_saved(run.run), at_step(run, 6)

    copy = tmp_path / "copy"
    run = new_run({**EVERY_THIRD, "train.keep_checkpoints": 1, "train.model_dir": str(copy)}, calling(look))
    run.train()
    assert seen == {"during": ([3], []), "after": ([6], expected)}
    assert list(copy.rglob("*00008*"))


def test_a_stop_waits_for_the_save_that_is_under_way(new_run):
    run = new_run(EVERY_THIRD, Numbers).train(stop_at=3)
    assert steps_saved(run.run) == [3]
    assert steps_saved(run.train(stop_at=7).run) == [6, 7]


def test_a_failed_save_ends_the_run_at_the_next_step(new_run, monkeypatch):
    has_gone_on = threading.Event()

    def fail(path):
        if "step-00000006" in str(path):
            has_gone_on.wait(60)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def release(step):
        if step == 6:
            has_gone_on.set()
            let_the_save_end()

    before_each_write(monkeypatch, fail)
    run = new_run({**EVERY_THIRD, "train.keep_checkpoints": 1}, calling(release))
    with pytest.raises(RunyardError, match="step-00000006: No space left on device"):
        run.train()
    assert run.training.progress.step == 7
    assert [path.name for path in checkpoints.folders(run.run)] == ["step-00000003"]


def test_a_run_that_crashes_completes_the_save_that_it_had_begun(new_run, monkeypatch):
    has_crashed = threading.Event()
    before_each_write(monkeypatch, lambda _: has_crashed.wait(60))

    def crash(step):
        if step == 4:
            has_crashed.set()
            raise ZeroDivisionError

    run = new_run(EVERY_THIRD, calling(crash))
    with pytest.raises(ZeroDivisionError):
        run.train()
    assert checkpoints.choose(run.run, "last").step == 3


def test_without_memory_for_a_copy_training_waits_for_the_same_files(new_run, monkeypatch):
    expected = at_step(new_run(EVERY_THIRD, Numbers).train(), 6)
    writers = set()
    before_each_write(monkeypatch, lambda _: writers.add(threading.current_thread()))
    monkeypatch.setattr(memory, "free_memory", lambda _: 1000)
    assert at_step(new_run(EVERY_THIRD, Numbers).train(), 6) == expected
    assert writers == {threading.current_thread()}


def test_a_users_output_is_written_with_the_model_at_the_checkpoints_step(new_run):
    class Exporting(Numbers):
        def write_output(self, run):
            written.append((self.seen[-1][0] + 1, steps_saved(run)[-1]))

    written = []
    new_run(EVERY_THIRD, Exporting).train()
    assert written == [(3, 3), (6, 6), (8, 8), (8, 8)]


def test_a_copy_must_fit_in_what_the_job_reserved():
    assert not Staging("cpu", 2**20, is_alone=True).reserve(1000)
    assert Staging("cpu", None, is_alone=True).reserve(1000)


def test_a_copy_is_given_up_if_another_run_takes_the_memory_meanwhile(monkeypatch):
    monkeypatch.setattr(staging, "_BLOCK", 4096)
    monkeypatch.setattr(memory, "below_peak", lambda: 0)
    for rooms, fits in (([16384, 12288], True), ([16384, 8192], False)):
        monkeypatch.setattr(memory, "free_memory", lambda _, rooms=rooms: rooms.pop(0))
        assert Staging("cpu", None, is_alone=True).reserve(8192) == fits


def test_copies_span_blocks_which_are_reused(monkeypatch):
    monkeypatch.setattr(staging, "_BLOCK", 4096)
    room, places = Staging("cpu", None, is_alone=True), set()
    for sizes in ([1, 4095, 4096, 9000, 7], [12289, 5]):
        pieces = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
        assert room.reserve(sum(sizes))
        first, second = room.copy(pieces[:1]), room.copy(pieces[1:])
        assert torch.equal(torch.cat(first), pieces[0])
        assert torch.equal(torch.cat(second), torch.cat(pieces[1:]))
        places.add(first[0].data_ptr())
        room.rest()
    assert len(places) == 1


class ShortOnOneRank(GPT2):
    pure_batches = True

    def use_hardware(self, device, precision):
        if torch.distributed.get_rank() == 1:
            memory.free_memory = lambda _: 0


@pytest.mark.slow
def test_replicas_shards_and_stages_save_the_same_files_in_the_background_and_with_workers(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    (book := tmp_path / "book.txt").write_text(prose())
    base = changed(TINY, {**EVERY_THIRD, "train.steps": 4, "data.train": str(book), "model.layers": 2})
    sharded = {"parallel.data": 2, "parallel.shard": True}
    cases = [(GPT2, each) for each in ({"parallel.data": 2}, {"parallel.stages": [1, 1]}, sharded)]
    pool = RankPool()
    try:
        for recipe, layout in [*cases, (ShortOnOneRank, sharded)]:
            going_on, waiting = (
                OnRanks(pool, tmp_path / "runs", recipe, changed(base, layout)) for _ in "12"
            )
            waiting.train({"train.checkpoint_every": None}, stop_at=3)
            assert at_step(going_on.train({"train.data_workers": 1}), 3) == at_step(waiting, 3)
    finally:
        pool.close()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
def test_a_disk_that_fills_during_a_save_fails_the_run_and_keeps_the_earlier_checkpoint(runyard, tmp_path):
    sizes = {"model.width": 256, "train.steps": 1000}  # a checkpoint of 9.5 MB
    job = tiny_job(runyard, {**sizes, "train.checkpoint_every": 5, "train.keep_checkpoints": 1})
    runyard.home.mkdir(exist_ok=True)
    run = shlex.join(runyard.command("run", job))
    script = f'mount -t tmpfs -o size=16m none "$0" && {run}; code=$?; cp -a "$0/1" "$1"; exit $code'
    failed = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, runyard.home, tmp_path / "1"],
        cwd=runyard.project,
        env=runyard.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "step-00000010: No space left on device" in failed.stderr
    kept = Run(tmp_path / "1")
    assert kept.latest().outcome().status == "failed"
    assert checkpoints.folders(kept) == [checkpoints.choose(kept, "5").path]
