"""How a rank's process ends. Loads without torch."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable


def exit_with(work: Callable[[], int]) -> None:
    """Exit with the code that `work` returns. A rank runs its exit handlers, but skips Python's teardown.

    A thread of Gloo's that frees a tensor during the teardown aborts the process, after a job that succeeded.
    """
    code = 1

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        atexit.register(leave)  # before `work` registers any, so that it runs after them
    try:
        code = work()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    if "triton" in sys.modules:
        gc.unfreeze()  # or it reports its uncollected objects as leaks, at the end of the log
    else:
        gc.freeze()  # collecting torch's objects on the way out takes a third of a second
    sys.exit(code)
