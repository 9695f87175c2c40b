"""0.1.0 stored source code with markers in place of its secrets. Those here are made up."""

import json

import pytest

from runyard.store.snapshots import Snapshots

KEY, TOKEN = "madeup0123456789", "hf_" + "madeup" * 5
SCRIPT = 'API_KEY = "{}"\nlogin = ["{}"]\nprint((API_KEY + login[0] + "{}")[::-1])\n'


@pytest.mark.slow
def test_a_snapshot_with_markers_runs_with_todays_secrets_or_is_refused(runyard):
    runyard.write("t.py", "")
    runyard("run", "--", "python", "t.py")
    store = Snapshots(runyard.home)
    stored = SCRIPT.format("<secret:FILE_API_KEY>", "<secret:FILE_CREDENTIAL>", "<secret:MODEL>")
    files = {"t.py": {"sha256": store.add_content(stored.encode())}}
    name = store.add_manifest(json.dumps({"format": 1, "files": files, "redacted": ["t.py"]}).encode())
    record = json.loads((runyard.home / "1/run.json").read_text())
    record["code"]["snapshot"] = name
    (runyard.home / "1/run.json").write_text(json.dumps(record))

    runyard.write("t.py", "exit('newer code')\n" + SCRIPT.format(KEY, TOKEN, "efficientnetb0"))
    assert runyard("fork", "1").stdout.strip()[::-1] == f"{KEY}{TOKEN}efficientnetb0"
    runyard.write("t.py", "")
    assert "FILE_API_KEY and FILE_CREDENTIAL and MODEL" in runyard.refuses("fork", "1")
