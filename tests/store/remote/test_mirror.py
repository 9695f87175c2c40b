"""The mirror's rules, on a local folder. test_buckets.py repeats the main ones against the emulators."""

import shutil
import threading
from pathlib import Path

import pytest
from store.remote.fake_training import JOB, log, new_attempt, resume, save, send, until, weights

from runyard.base import storage
from runyard.base.errors import RunyardError, UserError
from runyard.store import checkpoints, metrics, status
from runyard.store.home import Home
from runyard.store.remote import Mirror, download_checkpoint, download_run, ensure_unused, holds_run
from runyard.store.remote.folder import RemoteFolder, finished
from runyard.store.run import Superseded


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "model dir")


@pytest.fixture
def attempt(tmp_path):
    return new_attempt(tmp_path / "first")


def steps_in(url):
    return [found.step for found in finished(RemoteFolder(url).listing())]


def train(attempt, url, steps, keep=2, scores=None):
    mirror = Mirror(attempt, url, keep)
    for step in steps:
        send(mirror, save(attempt, step, score=(scores or {}).get(step)))
    mirror.finish()


@pytest.fixture
def gate(monkeypatch):
    """Holds the first upload of weights until `opened` is set."""
    reached, opened, upload = threading.Event(), threading.Event(), storage.upload

    def held(source, url):
        if source.name == "model.safetensors" and not reached.is_set():
            reached.set()
            opened.wait()
        upload(source, url)

    def close():
        monkeypatch.setattr(storage, "upload", held)
        return reached, opened

    yield close
    opened.set()


def test_a_new_home_continues_from_the_folder_alone(tmp_path, url, attempt):
    mirror = Mirror(attempt, url, keep=2)
    for step in (10, 20, 30):
        send(mirror, save(attempt, step))
    log(attempt, 31)
    mirror.finish()
    assert steps_in(url) == [20, 30]
    assert len(list(Path(url).glob("*/step-*"))) == 2
    assert not list(attempt.path.glob("uploading/*"))
    shutil.rmtree(tmp_path / "first")

    new_attempt(tmp_path / "second")
    run = download_run(url + "/", Home(tmp_path / "second"))
    assert (run.id, run.record().id, run.record().job) == (2, 2, JOB)
    assert status.state_of(run).status == "interrupted"
    assert run.latest().training().choices == {"threads": 3}
    assert (checkpoints.newest_whole(run).path / "model.safetensors").read_bytes() == weights(30)
    assert [row["step"] for row in metrics.history(run)] == [10, 20, 30, 31]

    train(resume(run), url, [40])
    assert steps_in(url) == [30, 40]
    third = download_run(url, Home(tmp_path / "third"))
    assert metrics.history(third) == [{"step": step, "train/loss": 1 / step} for step in (10, 20, 30, 40)]


def test_the_best_checkpoint_is_kept(url, attempt):
    train(attempt, url, [1, 2, 3, 4], keep=1, scores={1: 0.5, 2: 0.1, 3: 0.3})
    assert steps_in(url) == [2, 4]


def test_a_used_folder_is_refused_but_its_own_run_may_return(tmp_path, url, attempt):
    ensure_unused(url)
    assert not holds_run(url)
    train(attempt, url, [1])
    assert holds_run(url)
    before = storage.sizes(url)
    for start in (lambda: ensure_unused(url), lambda: Mirror(new_attempt(tmp_path / "other"), url, 1)):
        with pytest.raises(UserError, match=f"belongs to another run.*runyard resume {url}"):
            start()
    assert storage.sizes(url) == before
    train(resume(attempt.run), url, [2])
    assert steps_in(url) == [1, 2]


def test_folders_that_cannot_keep_a_run(url):
    storage.write(f"{url}/checkpoint", b"")
    with pytest.raises(UserError, match="holds a TensorFlow run"):
        ensure_unused(url)
    with pytest.raises(UserError, match="not at http://127"):
        ensure_unused("http://127.0.0.1:1/run")


def test_of_two_runs_that_both_found_the_folder_empty_only_one_gets_it(tmp_path, url, attempt, monkeypatch):
    write, winners = storage.write, []

    def overtaken(*arguments):
        monkeypatch.setattr(storage, "write", write)
        winners.append(Mirror(new_attempt(tmp_path / "other"), url, 1))
        write(*arguments)

    monkeypatch.setattr(storage, "write", overtaken)
    with pytest.raises(UserError, match="at the same moment"):
        Mirror(attempt, url, 1)
    winners[0].finish()
    with pytest.raises(UserError, match="belongs to another run"):
        Mirror(attempt, url, 1)


def test_a_superseded_writer_damages_nothing(tmp_path, url, attempt, gate):
    old = Mirror(attempt, url, keep=1)
    send(old, save(attempt, 10))
    reached, opened = gate()
    old.upload(save(attempt, 90))
    reached.wait()
    train(resume(download_run(url, Home(tmp_path / "second"))), url, [20], keep=1)
    before = {name: storage.read(f"{url}/{name}") for name in storage.sizes(url)}
    opened.set()
    with pytest.raises(Superseded, match="continued elsewhere"):
        old.finish()
    assert {name: storage.read(f"{url}/{name}") for name in before} == before
    assert steps_in(url) == [20]
    with pytest.raises(UserError, match="continued elsewhere"):
        Mirror(resume(attempt.run), url, 1)


def test_a_later_writer_outranks_a_higher_step(tmp_path, url, attempt):
    old = Mirror(attempt, url, keep=5)
    send(old, save(attempt, 10))
    run = download_run(url, Home(tmp_path / "second"))
    send(old, save(attempt, 90))
    old.finish()
    train(resume(run), url, [20], keep=5)
    assert steps_in(url) == [10, 20]


def test_an_idle_writer_learns_that_it_was_superseded(tmp_path, url, attempt):
    old = Mirror(attempt, url, keep=1, poll_seconds=0.01)
    send(old, save(attempt, 10))
    Mirror(resume(download_run(url, Home(tmp_path / "second"))), url, 1).finish()
    with pytest.raises(Superseded):
        until(old.check)
    assert steps_in(url) == [10]


def test_training_and_pruning_go_on_during_an_upload(tmp_path, url, attempt, gate):
    reached, opened = gate()
    mirror = Mirror(attempt, url, keep=5)
    for step in (1, 2, 3):
        mirror.upload(save(attempt, step))
        reached.wait()
        checkpoints.prune(attempt, keep=1)
    assert steps_in(url) == []
    with pytest.raises(RunyardError, match=r"step 3 did not reach .* the time ran out"):
        mirror.finish(timeout=0)
    opened.set()
    mirror.finish()
    assert steps_in(url) == [1, 3]
    assert next(Path(url).glob("*/step-*1/model.safetensors")).read_bytes() == weights(1)


@pytest.mark.parametrize("failing", range(12))
def test_a_whole_checkpoint_remains_wherever_the_storage_fails(tmp_path, url, attempt, monkeypatch, failing):
    train(attempt, url, [1], keep=1)
    later = resume(attempt.run)
    mirror, calls = Mirror(later, url, keep=1), []

    def breaking(real):
        def call(*arguments):
            calls.append(real)
            if len(calls) > failing:
                raise storage.StorageError("it broke.")
            real(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("upload", "write", "remove"):
            patch.setattr(storage, name, breaking(getattr(storage, name)))
        mirror.upload(save(later, 2))
        with pytest.raises(RunyardError, match=r"did not reach .* it broke") as failure:
            mirror.finish(patience=0)
    step = checkpoints.newest_whole(download_run(url, Home(tmp_path / "second"))).step
    assert step == (1 if "checkpoint at step 2" in str(failure.value) else 2)


def test_a_failure_is_retried(url, attempt, monkeypatch, capsys):
    upload = storage.upload

    def once_cut_short(source, target):
        monkeypatch.setattr(storage, "upload", upload)
        storage.write(target, b"cut")

    monkeypatch.setattr(storage, "upload", once_cut_short)
    train(attempt, url, [1])
    assert "did not arrive whole" in capsys.readouterr().err
    assert next(Path(url).glob("*/step-*/model.safetensors")).read_bytes() == weights(1)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("model.safetensors", lambda data: data[::-1]),
        ("model.safetensors", None),
        ("manifest.json", lambda data: data[:20]),
        ("manifest.json", lambda data: data.replace(b"tokenizer/", b"../../")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, url, attempt, capsys, name, spoil):
    train(attempt, url, [1, 2])
    older, newer = sorted(Path(url).glob(f"*/step-*/{name}"))
    newer.write_bytes(spoil(newer.read_bytes())) if spoil else newer.unlink()
    checkpoint = download_checkpoint(url, tmp_path / "cache")
    assert (checkpoint.step, checkpoint.damage()) == (1, None)
    assert str(newer) in capsys.readouterr().err
    assert list((tmp_path / "cache").iterdir()) == [checkpoint.path]
    older.write_bytes(b"")
    assert download_checkpoint(url, tmp_path / "cache") == checkpoint
    with pytest.raises(UserError, match="no undamaged checkpoint"):
        download_checkpoint(url, tmp_path / "elsewhere")


def test_an_empty_folder_makes_no_run(tmp_path, url):
    with pytest.raises(UserError, match=f"{url} holds no finished checkpoint"):
        download_run(url, Home(tmp_path / "home"))
    assert Home(tmp_path / "home").runs() == []
