import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, os, sys
from runyard.worker.exit import exit_with

class AbortsInTeardown:
    def __del__(self, abort=os.abort):
        abort()

def work():
    global held
    held = AbortsInTeardown()
    atexit.register(print, "handler")
    {ending}

exit_with(work)
"""


@pytest.mark.parametrize(
    ("ending", "code"), [("return 0", 0), ("return 143", 143), ("sys.exit(7)", 7), ("raise KeyError", 1)]
)
def test_a_rank_runs_its_exit_handlers_and_keeps_its_code_whatever_the_teardown_would_do(ending, code):
    command = [sys.executable, "-c", SCRIPT.format(ending=ending)]
    ran = subprocess.run(command, env={**os.environ, "WORLD_SIZE": "2"}, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (code, "handler\n")


@pytest.mark.parametrize(("loaded", "is_frozen"), [("triton", False), ("another", True)])
def test_objects_are_left_uncollected_unless_triton_would_report_them(loaded, is_frozen):
    script = f"""
import atexit, gc, sys
from runyard.worker.exit import exit_with
sys.modules["{loaded}"] = sys
gc.unfreeze() if {is_frozen} else gc.freeze()
atexit.register(lambda: print(gc.get_freeze_count() > 0))
exit_with(lambda: 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{is_frozen}\n"
