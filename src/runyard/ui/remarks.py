"""What a listing says beside a status."""

import re

from runyard.launch.control import NOT_SUBMITTED
from runyard.store.status import State


def remark(state: State) -> str | None:
    """In a few words: why a run waits, or that its cluster refused it. `show` has the whole reason."""
    if state.status != "queued":
        return NOT_SUBMITTED if state.reason.startswith(NOT_SUBMITTED) else None
    pending = re.fullmatch(r"Slurm job \S+ is pending \((.+)\)", state.reason)
    return pending[1] if pending else state.reason or None
