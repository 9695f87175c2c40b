"""`plot`, `report` and `ls --watch`."""

import os
import pty
from xml.etree import ElementTree

import pytest
from PIL import Image

from support import wait_until


@pytest.mark.slow
def test_plot_draws_in_the_terminal(runyard):
    drawn = runyard("plot", "1", "3", "--log", env={"COLUMNS": "60"}).stdout.splitlines()
    assert drawn[0] == "loss by step, log scale" and max(map(len, drawn[:-2])) == 60
    assert [(line.split()[:2], line.split()[-1]) for line in drawn[-2:]] == [
        (["••", "1"], "8"),
        (["oo", "3"], "11"),
    ]
    assert "┤o" in drawn[2] or "│o" in drawn[2]  # the highest point is run 3's first
    assert drawn[-5].endswith("•│")  # and the lowest is run 1's last
    assert "(NaN or infinite from 2)" in runyard("plot", "9", "-m", "loss").stdout


@pytest.mark.slow
def test_plot_writes_pictures(runyard, tmp_path, script):
    runyard("plot", "s1", "--seeds", "--log", "--smooth", "0.1", "-o", tmp_path / "a.PNG")
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "a.PNG").getcolors(1 << 20)}
    assert {(0x25, 0x63, 0xEB), (0xD6, 0x33, 0x6C)} <= colours and (
        0x7C,
        0x4D,
        0xFF,
    ) not in colours  # four lines
    runyard("plot", "9", "-o", tmp_path / "a.svg")
    assert script in [element.text for element in ElementTree.parse(tmp_path / "a.svg").iter()]


@pytest.mark.slow
def test_wrong_requests_write_nothing(runyard):
    for words, reason in [
        ("plot 1 -m los", "Did you mean 'loss'?"),
        ("plot 10", "nothing to draw"),
        ("plot 1 -x tokens", "no metric 'tokens'"),
        ("plot 1 -o a.jpg", "must end in .pdf or .svg or .png"),
        ("report 1 -o gone/a.html", "no folder gone"),
        ("report 1 -m los", "Did you mean 'loss'?"),
        ("ls --watch --json", "cannot be used with"),
    ]:
        assert reason in runyard.refuses(*words.split())
    assert list(runyard.project.iterdir()) == []


@pytest.mark.slow
def test_watch_follows_a_sweep_to_its_end(runyard, tmp_path):
    def job(name):
        return f"until [ -e {tmp_path}/{name} ]; do sleep 0.02; done"

    runyard.write("t.sh", f"{job('a')}; echo score=$2; {job('b')}")
    runyard("run", "-d", "sweep.parallel=1", "--sweep", "x=77,33", "--", "sh", "t.sh", "--x", "0")
    terminal, side = pty.openpty()
    words = ["ls", "s2", "--watch", "--sort", "score"]  # which no run has reported yet
    redrawn = runyard.start(*words, stdout=side, env={"TERM": "xterm", "COLUMNS": "150"})
    piped = runyard.start(*words)
    os.close(side)
    wait_until(lambda: piped.stdout.readline() == "1 running, 1 queued\n")
    (tmp_path / "a").touch()
    screen = bytearray()
    wait_until(lambda: screen.extend(os.read(terminal, 4096)) or b"score" in screen)
    assert b"done" not in screen
    (tmp_path / "b").touch()
    last = [line.split() for line in piped.communicate()[0].splitlines()[-2:]]
    assert [(row[0], row[2], row[-1]) for row in last] == [("12", "done", "33"), ("11", "done", "77")]
    wait_until(lambda: screen.extend(os.read(terminal, 4096)) or screen.count(b"done") >= 2)
    assert (redrawn.wait(), piped.returncode, b"\x1b[2K" in screen) == (0, 0, True)
    os.close(terminal)
