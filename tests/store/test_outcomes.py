import json

import pytest

from runyard.store import records


def stored(tmp_path, **fields):
    (path := tmp_path / "outcome.json").write_text(json.dumps({"status": "failed", "time": 0, **fields}))
    outcome = records.require(path, records.Outcome)
    return outcome.failure, outcome.signal, outcome.needed


@pytest.mark.parametrize(
    ("reason", "facts"),
    [
        ("it reached its time limit on Slurm", ("time", "", None)),
        ("rank 1 on node2: out of memory. Lower it.", ("memory", "", None)),
        ("training diverged: the loss is NaN at step 3. Fork it.", ("diverged", "", None)),
        ("it needs prepare, and run 12 is failed", ("need", "", 12)),
        ("could not start pyhton: No such file or directory", ("program", "", None)),
        ("could not write log.txt: No space left on device", ("disk", "", None)),
        ("killed by SIGKILL, perhaps for want of memory. Lower it.", ("signal", "SIGKILL", None)),
        ("exit code 7", ("code", "", None)),
        ("it lost node 0", ("", "", None)),
    ],
)
def test_an_outcome_of_the_first_release_gets_typed_fields(tmp_path, reason, facts):
    assert stored(tmp_path, reason=reason) == facts


def test_the_words_of_a_typed_outcome_decide_nothing(tmp_path):
    assert stored(tmp_path, reason="no column 'time limit'", failure="") == ("", "", None)
