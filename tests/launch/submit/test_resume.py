import pytest

from runyard.base.errors import UserError
from runyard.launch.submit.resume import _check_changes
from runyard.spec.job import Job
from runyard.spec.values import assign
from runyard.store.run import Run

CONFIG = {
    "train": {"micro_batch_size": 1, "batch_size": 1, "keep_checkpoints": 1},
    "parallel": {"data": 1},
    "parallel_heads": 1,
}


@pytest.fixture(params=["gpt2", "own:Recipe"])
def change(request, tmp_path):
    job = Job(name="job", directory=".", recipe=request.param, config=CONFIG)
    return lambda key: _check_changes(Run(tmp_path / "1"), job, job.but(config=assign(CONFIG, key, 2)), [])


@pytest.mark.parametrize("key", ["train.micro_batch_size", "train.keep_checkpoints", "parallel.data"])
def test_a_marked_setting_or_section_may_change_and_makes_the_run_no_longer(change, key):
    assert change(key) is False


@pytest.mark.parametrize("key", ["train.batch_size", "parallel_heads"])
def test_any_other_setting_calls_for_a_fork(change, key):
    with pytest.raises(UserError, match=f"cannot change {key}"):
        change(key)
