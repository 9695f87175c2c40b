"""CPU, memory and GPU use over time."""

import pytest

from runyard.store.run import Attempt, Run
from runyard.store.usage import MOST_SAMPLES, Usage, UsageWriter, joined, run_usage


def test_a_long_run_keeps_a_bounded_record_with_its_mean_and_peak(tmp_path):
    attempt = Attempt(Run(tmp_path / "1"), 1)
    attempt.path.mkdir(parents=True)
    writer = UsageWriter(attempt)
    for second in range(1, 5002):
        writer.add(Usage(second, 1, cpus=second % 2 * 4, memory=900 if second == 77 else 5, gpu_percent=30))
    writer.flush()
    with (attempt.path / "usage.jsonl").open("a") as file:
        file.write('{"time": 5002, "sec')
    samples = run_usage(attempt.run)
    assert MOST_SAMPLES / 2 <= len(samples) < MOST_SAMPLES
    assert joined(samples) == Usage(5001, 5001, pytest.approx(2, abs=0.01), 900, 30)


@pytest.mark.slow
def test_a_command_and_its_children_are_measured_apart_from_metrics(runyard):
    runyard.write(
        "work.py",
        """
        import os, time
        held = b"x" * (100 << 20)
        if os.fork():
            os.wait()
            ended, record = time.time(), os.environ["RUNYARD_ATTEMPT"] + "/usage.jsonl"
            while not os.path.exists(record) or os.path.getmtime(record) < ended + 0.1:
                time.sleep(0.1)
        else:
            while time.process_time() < 0.5:
                pass
            time.sleep(1.2)
        """,
    )
    assert runyard.json("run", "--", "python", "work.py")[0]["metrics"] == {}
    whole = joined(run_usage(Run(runyard.home / "1")))
    assert 0.5 <= whole.cpus * whole.seconds < 2
    assert 100 << 20 < whole.memory < 180 << 20  # what the two processes share counts once
    assert "MiB of memory at most" in runyard("show", "1").stdout
