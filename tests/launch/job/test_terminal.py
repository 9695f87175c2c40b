import os
import select

import pytest


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        assert select.select([terminal], [], [], 120)[0], seen
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.slow
def test_an_interactive_job_gets_the_debuggers_prompt_and_is_logged(runyard):
    runyard.write(
        "t.py", "import sys\nx = 6\nbreakpoint()\nprint('tty', sys.stdin.isatty(), sys.stdout.isatty())"
    )
    ours, theirs = os.openpty()
    words = ["run", "--interactive", "--", "python", "t.py"]
    process = runyard.start(*words, stdin=theirs, stdout=theirs, stderr=theirs)
    read_until(ours, b"(Pdb) ")
    os.write(ours, b"p x * 7\n")
    read_until(ours, b"42")
    os.write(ours, b"c\n")
    assert read_until(ours, b"done in").count(b"tty True True") == 1
    assert process.wait() == 0
    assert "42\n" in runyard("logs", 1).stdout
    assert "needs a terminal" in runyard.refuses(*words)
    assert "one job" in runyard.refuses("run", "-i", "--sweep", "x=1,2", "--", "echo", "x=1")
