"""Who may read a run, and what is made of it."""

import os

import pytest

from runyard.data.files import new_folder
from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store import tickets
from runyard.store.privacy import readers_of_run
from runyard.store.records import RunRecord


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readers(tmp_path, config, **more):
    job = Job(name="a", directory=str(tmp_path), recipe="gpt2", config=config)
    return readers_of_run(RunRecord(id=2, created=0, job=job, **more), tmp_path / "runs")


@pytest.mark.parametrize("named", ["data", "data/*.txt"])
def test_a_run_is_as_private_as_a_file_among_its_data(tmp_path, named):
    (text := tmp_path / "data/notes.txt").parent.mkdir()
    text.touch()
    config = {"data": {"train": [str(tmp_path / named)]}}
    assert readers(tmp_path, config) == "all"
    text.chmod(0o600)
    assert readers(tmp_path, config) == "owner"


@pytest.mark.parametrize("at", ["", "@best"])
def test_a_run_is_as_private_as_its_starting_weights(tmp_path, at):
    (first := tmp_path / "runs/1").mkdir(parents=True)
    config, weights = {"train": {"init_from": f"{first}{at}"}}, {"train.init_from": "0"}
    assert readers(tmp_path, config, weights=weights) == "all"
    first.chmod(0o700)
    assert readers(tmp_path, config, weights=weights) == "owner"


@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_a_ticket_is_as_private_as_its_runs(tmp_path, mode):
    (tmp_path / "1").mkdir(mode)
    (tmp_path / "tickets").mkdir()
    record = tickets.TicketRecord(launcher="a", target=Target(), slots=[[1]], user=0, created=0)
    (ticket,) = tickets.publish(tmp_path, {1: record})
    assert ticket.path.stat().st_mode & 0o777 == mode


def test_a_new_folder_is_closed_before_it_is_filled(tmp_path):
    with new_folder(tmp_path / "model", "owner") as draft:
        assert not draft.stat().st_mode & 0o077
