"""python -m bench.watchdog [SECONDS]: the share of a core that a supervisor and its watchdog use."""

import sys

from bench.pairs import run_runyard, show

# Each rank pulses 100 times a second and prints 10 lines. Rank 0 reads the CPU time of its parent.
_RANK = """
import os, sys, time, psutil
from runyard.base.pulse import pulse

def work(seconds):
    for step in range(int(100 * seconds)):
        pulse("step", step)
        time.sleep(0.01)
        if step % 10 == 0:
            print(f"step={step} loss=1.5")

def used():
    return sum(psutil.Process(os.getppid()).cpu_times()[:4])

work(2)
before, began = used(), time.monotonic()
work(float(sys.argv[1]))
print(f"percent={100 * (used() - before) / (time.monotonic() - began):.3f}")
"""


def report(seconds: float, repeats: int = 3) -> None:
    print("Supervisor and watchdog", flush=True)
    for ranks in (1, 8):
        job = [f"resources.processes={ranks}", "hang_timeout=60", "--", sys.executable, "-c", _RANK]
        runs = [run_runyard(*job, str(seconds)) for _ in range(repeats)]
        shares = [next(row["percent"] for row in run.rows if "percent" in row) for run in runs]
        show(f"{ranks} ranks, percent of a core", shares, note="under 1")


if __name__ == "__main__":
    report(float(sys.argv[1]) if sys.argv[1:] else 15)
