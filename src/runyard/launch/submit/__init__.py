"""From a plan, or a recorded run, to queued runs: `run`, `resume` and `fork`."""
