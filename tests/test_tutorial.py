"""The tutorial's commands, as the page has them, on a real Slurm."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_tutorial_goes_from_a_script_to_a_table(on_slurm):
    runyard, page = on_slurm, (ROOT / "docs/tutorial.md").read_text()
    shutil.copy(ROOT / "examples/tutorial/train.py", runyard.project)
    runyard.write("job.yaml", re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    printed = {line: runyard(*shlex.split(line)[1:]).stdout for line in lines}
    assert runyard.statuses() == ["done"] * 11
    assert (runyard.home / "tickets/1/script.sh").exists()
    assert not (runyard.project / "weights.json").exists() and "weights.json" in printed["runyard files last"]
    rows = runyard.json("metrics", 1)
    log = printed[lines[0]]
    assert [f"epoch {row['step']}: val loss {row['valid/loss']:.4f}" in log for row in rows] == [True] * 10
    (latex,) = [text for line, text in printed.items() if "--latex" in line]
    assert "\\textbf" in latex and len(re.findall(r"\\pm", latex)) == 3
    assert (runyard.project / "loss.pdf").read_bytes().startswith(b"%PDF")
    path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    assert subprocess.check_output([runyard.project / "for-a-colleague/run.sh"], env=path, text=True) == log
