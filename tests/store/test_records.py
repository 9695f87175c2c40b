"""Records as 0.1.0 stored them, and what readers take from a state's typed fields."""

import json

import msgspec
import pytest

from runyard.spec.job import Job
from runyard.spec.target import RaySettings, SlurmSettings, Target
from runyard.store import records
from runyard.store.query.describe import remark
from runyard.store.records import DamagedRecord, Outcome, Request
from runyard.store.status import JobNews, State
from runyard.store.tickets import Sighting, TicketRecord

JOB = msgspec.to_builtins(Job(name="job", directory="/project", command="true"))
REST = {
    Request: {"job": JOB, "submitted": 1.0, "launcher": "a"},
    TicketRecord: {"launcher": "a", "slots": [[1]], "user": 0, "created": 1.0},
}


def reread(folder, kind, **fields):
    (path := folder / "record.json").write_text(json.dumps(fields))
    return records.read(path, kind)


@pytest.mark.parametrize("kind", REST)
@pytest.mark.parametrize(
    ("flat", "target"),
    [
        (
            {"backend": "slurm", "setup": ["ml cuda"], "partition": "a100", "save_time": 5.0},
            Target(backend="slurm", setup=["ml cuda"], slurm=SlurmSettings(partition="a100", save_time=5)),
        ),
        (
            {"backend": "ray", "address": "head:6379", "ray_resources": {"disk": 1.0}},
            Target(backend="ray", ray=RaySettings(address="head:6379", ray_resources={"disk": 1})),
        ),
    ],
)
def test_a_target_stored_without_sections_keeps_every_setting(tmp_path, kind, flat, target):
    record = reread(tmp_path, kind, target=flat, **REST[kind])
    assert record.target == target
    assert reread(tmp_path, kind, **msgspec.to_builtins(record)) == record


def test_a_wrong_value_in_a_flat_target_is_damage(tmp_path):
    with pytest.raises(DamagedRecord, match="cpus"):
        reread(tmp_path, Request, target={"backend": "slurm", "cpus": "many"}, **REST[Request])


@pytest.mark.parametrize(
    ("reason", "exit_code", "cause"),
    [
        ("not submitted: sbatch: error", None, "unsubmitted"),
        ("before it started", None, "unstarted"),
        ("not submitted: a recipe's own words", 1, ""),
    ],
)
def test_an_outcome_stored_with_words_alone_has_its_cause(tmp_path, reason, exit_code, cause):
    outcome = reread(tmp_path, Outcome, status="failed", reason=reason, exit_code=exit_code, time=0)
    assert outcome.cause == cause


def test_a_remark_does_not_depend_on_how_the_reason_is_worded():
    news = JobNews("Slurm", "7", Sighting(phase="pending", detail="Priority"), silence="")
    assert remark(State("queued", "any words", news=news)) == "Priority"
    silent = news._replace(silence="squeue failed (timeout)")
    assert remark(State("queued", str(silent), news=silent)) == (
        "Slurm job 7 is pending (Priority), when Slurm last answered. Now: squeue failed (timeout)"
    )
    refused = Outcome(status="failed", reason="any words", cause="unsubmitted", time=0)
    assert remark(State("failed", refused.reason, outcome=refused)) == "not submitted"
